// How one warp moves a tile between global and shared memory.
//
// TMA takes a tile whose rows to transfer come first and lie in boxes. Other tiles go row by row through
// cp.async. Either way the remaining rows are never accessed, and load as zeros.
#pragma once

#include <numeric>

#include "cuda/hopper/wgmma.h"
#include "cuda/tile/query_tile.h"

namespace treadle::cuda::hopper {

constexpr int kRowsAtOnce = kWarpLanes / kSlabChunks;

// A tensor of whole packs, with its descriptor if it has one.
struct TmaTensor {
  TmaDescriptor descriptor{};
  TokenView view;
  int box_tokens = 0;  // 0 without a descriptor

  TmaTensor() = default;
  TmaTensor(const TokenView& view, int64_t heads, int64_t tokens) : view(view) {
    constexpr int64_t kSwizzledRows = 8;
    if (!view || tokens == 0 || heads * tokens % kSwizzledRows != 0) return;
    if (const auto made = make_tma_descriptor(view, static_cast<int>(heads), static_cast<int>(tokens))) {
      descriptor = *made;
      box_tokens = static_cast<int>(tokens);
    }
  }

  // For boxes of `rows` query rows, which count token by token within groups of `group_size` heads.
  static TmaTensor for_query_rows(const TokenView& view, int rows, int64_t group_size) {
    if (group_size % rows == 0) return {view, rows, 1};
    return {view, group_size, rows % group_size == 0 ? rows / group_size : 0};
  }
  // For tiles of `rows` consecutive tokens of one head.
  static TmaTensor for_tokens(const TokenView& view, int rows, const Sequences& sequences = {}) {
    return {view, 1, sequences.block_table ? std::gcd(sequences.page_size, rows) : rows};
  }

  TREADLE_DEVICE int get_width() const { return static_cast<int>(view.get_width()); }

  // `token_count` is clamped to the box.
  TREADLE_DEVICE TmaBox make_box(int batch, int first_token, int head, int channel, int token_count) const {
    return {view.shape[0] == 1 ? 0 : batch,         first_token, head, channel, box_tokens,
            std::clamp(token_count, 0, +box_tokens)};
  }

  // With one thread: starts to load a box into each slab, from `row` on.
  template <typename Tile>
  TREADLE_DEVICE void load_boxes(TmaBox box, Tile& tile, int row, Barrier& full) const {
    TREADLE_UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab, box.channel += kSlabColumns)
      load_tma(tile.get_row(slab, row), descriptor, box, full);
  }
};

// One arrival for the whole warp.
TREADLE_DEVICE void arrive_warp(Barrier& barrier) {
  sync_warp();
  if (get_lane_index() == 0) barrier.arrive();
}

TREADLE_DEVICE void expect_bytes(Barrier& full, int bytes) {
  sync_warp();
  if (get_lane_index() == 0) full.arrive_expect_tx(bytes);
  sync_warp();
}

// All lanes call get_address(row) together, each with its row of every 32. The result may be null.
template <typename Tile, typename GetAddress>
TREADLE_DEVICE void gather_rows(Tile& tile, int width, Barrier& full, GetAddress get_address) {
  const int chunk = get_lane_index() % kSlabChunks;
  TREADLE_NO_UNROLL
  for (int run = 0; run < Tile::kRows; run += kWarpLanes) {
    const auto own = reinterpret_cast<uintptr_t>(get_address(run + get_lane_index()));
    TREADLE_NO_UNROLL
    for (int first = 0; first < std::min(+kWarpLanes, Tile::kRows - run); first += kRowsAtOnce) {
      const int row = first + get_lane_index() / kSlabChunks;
      const uintptr_t from = shuffle(own, row);
      TREADLE_UNROLL
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        const int column = slab * kSlabColumns + chunk * kPackFloats;
        copy_async(get_chunk(tile.get_row(slab, run), row, chunk),
                   std::bit_cast<const std::byte*>(from + 2 * column),
                   from != 0 && column < width ? kChunkBytes : 0);
      }
    }
  }
  wait_copies();
  fence_proxy_async();
  arrive_warp(full);
}

// The box of a query tile's rows from `first_row` on, of which `row_count` exist in the whole tile.
TREADLE_DEVICE TmaBox make_query_box(const TmaTensor& tensor, const QueryTile& query_tile, int first_row,
                                     int row_count, int channel) {
  const Sequence& sequence = query_tile.get_header().sequence;
  const QueryRow& row = query_tile.rows[first_row];
  return tensor.make_box(static_cast<int>(sequence.batch),
                         static_cast<int>(sequence.queries.start) + row.query, row.head, channel,
                         row.exists() ? query_tile.rows[row_count - 1].query + 1 - row.query : 0);
}

// Loads a query tile from `channel` on, and arrives once at `full`. A box of `source` has the tile's rows.
template <typename Tile>
TREADLE_DEVICE void load_query_tile(const TmaTensor& source, const QueryTile& query_tile, int row_count,
                                    Tile& tile, Barrier& full, int channel = 0) {
  if (source.box_tokens == 0) {
    return gather_rows(tile, source.get_width() - channel, full, [&](int row) {
      return row < row_count ? query_tile.get_tensor_row(source.view, row).data + 2 * channel : nullptr;
    });
  }
  expect_bytes(full, sizeof(Tile));
  if (get_lane_index() == 0)
    source.load_boxes(make_query_box(source, query_tile, 0, row_count, channel), tile, 0, full);
}

// Tokens of one head. `first` counts from the start of the token axis.
struct TokenRun {
  int batch;
  int head;
  int first;
  int channel = 0;
};

// A bit for each row of a tile: lane i holds those of rows 32i to 32i + 31.
struct RowMask {
  uint32_t word;

  static TREADLE_DEVICE RowMask from_range(int begin, int end) {
    return {make_bit_range(begin - kWarpLanes * get_lane_index(), end - kWarpLanes * get_lane_index())};
  }
};

// Loads the tokens that are in `mask`, and arrives once at `full`. `pages` is null if they cannot be paged.
template <typename Tile>
TREADLE_DEVICE void load_tokens(const TmaTensor& source, const Sequences* pages, TokenRun run, RowMask mask,
                                Tile& tile, Barrier& full) {
  const auto find_slot = [&](int row) {
    return pages != nullptr ? get_checked_slot<uint32_t>(*pages, run.batch, run.first + row)
                            : Slot{run.batch, run.first + row};
  };
  const int count = warp_sum(count_ones(mask.word));
  const int row = get_lane_index() * source.box_tokens;
  if (source.box_tokens == 0 || ballot(mask.word != RowMask::from_range(0, count).word) != 0) {
    return gather_rows(tile, source.get_width() - run.channel, full, [&](int own) {
      if ((shuffle(mask.word, own / kWarpLanes) >> get_lane_index() & 1) == 0)
        return static_cast<std::byte*>(nullptr);
      const Slot slot = find_slot(own);
      return source.view.get_row(slot.page, slot.index, run.head).data + 2 * run.channel;
    });
  }
  const Slot slot = row < count ? find_slot(row) : Slot{};
  expect_bytes(full, sizeof(Tile));
  if (row < Tile::kRows) {
    source.load_boxes(source.make_box(static_cast<int>(slot.page), static_cast<int>(slot.index), run.head,
                                      run.channel, count - row),
                      tile, row, full);
  }
}

// Shared memory through which one warp stores: `Buffers` buffers of 16 rows of a slab, `stride` bytes apart.
template <int Buffers>
struct StoreStaging {
  std::byte* data;
  int stride;
};

// Stores a warp's 16 rows, from box.channel on. They are the rows of `box`, or without a descriptor at
// get_address(row), which may be null. wait_staging() must come before any other use of `staging`.
template <typename Element, int Columns, int Buffers, typename GetAddress>
TREADLE_DEVICE void store_rows(const WarpgroupAccumulator<Columns>& accumulator,
                               StoreStaging<Buffers> staging, const TmaTensor& target, TmaBox box,
                               GetAddress get_address) {
  TREADLE_UNROLL
  for (int slab = 0; slab < Columns / kSlabColumns; ++slab, box.channel += kSlabColumns) {
    std::byte* buffer = staging.data + slab % Buffers * staging.stride;
    if (slab == 0) wait_bulk_reads<0>();
    if (slab >= Buffers) wait_bulk_reads<Buffers - 1>();
    if (slab == 0 || slab >= Buffers) sync_warp();
    TREADLE_UNROLL
    for (int column = 0; column < kSlabColumns; column += kTileSide) {
      store_matrices(get_chunk(buffer, get_lane_index() % kTileSide,
                               column / kPackFloats + get_lane_index() / kTileSide),
                     make_fragment<Element>(accumulator, 0, slab * kSlabColumns + column));
    }
    fence_proxy_async();  // for the store, and for a later load into the same memory
    sync_warp();
    if (target.box_tokens != 0) {
      if (get_lane_index() == 0 && box.valid_tokens > 0) store_tma(buffer, target.descriptor, box);
      continue;
    }
    const int chunk = get_lane_index() % kSlabChunks;
    const int column = box.channel + chunk * kPackFloats;
    TREADLE_NO_UNROLL
    for (int row = get_lane_index() / kSlabChunks; row < kTileSide; row += kRowsAtOnce) {
      std::byte* to = get_address(row);
      if (to != nullptr && column < target.get_width())
        write(to + 2 * column, read<Chunk>(get_chunk(buffer, row, chunk)));
    }
  }
}

// The same for `count` tokens, which is clamped to 0 to 16.
template <typename Element, int Columns, int Buffers>
TREADLE_DEVICE void store_tokens(const WarpgroupAccumulator<Columns>& accumulator,
                                 StoreStaging<Buffers> staging, const TmaTensor& target, TokenRun run,
                                 int count) {
  const TmaBox box = target.make_box(run.batch, run.first, run.head, run.channel, count);
  store_rows<Element>(accumulator, staging, target, box, [&](int row) {
    return row < count ? target.view.get_row(run.batch, run.first + row, run.head).data : nullptr;
  });
}

// The same for the rows of a query tile from `first_row` on.
template <typename Element, int Columns, int Buffers>
TREADLE_DEVICE void store_query_rows(const WarpgroupAccumulator<Columns>& accumulator,
                                     StoreStaging<Buffers> staging, const TmaTensor& target,
                                     const QueryTile& query_tile, int first_row, int row_count,
                                     int channel = 0) {
  store_rows<Element>(accumulator, staging, target,
                      make_query_box(target, query_tile, first_row, row_count, channel),
                      [&](int row) { return query_tile.get_tensor_row(target.view, first_row + row).data; });
}

TREADLE_DEVICE void wait_staging() {
  wait_bulk_reads<0>();
  sync_warp();
}

}  // namespace treadle::cuda::hopper
