// Index tensors as kernels read them. The host cannot read their values, so each is asserted before it is
// used.
#pragma once

#include "core/attention_problem.h"
#include "core/block_scores.h"
#include "cuda/tile/warp.h"

namespace treadle::cuda {

TREADLE_DEVICE Extent get_checked_extent(const Sequences& sequences, int64_t batch) {
  const Extent extent = sequences[batch];
  require(extent.start >= 0 && extent.capacity >= 0 && extent.capacity <= sequences.tokens - extent.start &&
              (batch > 0 || extent.start == 0),
          "cu_seqlens must start with 0, not decrease, and end within the tokens");
  require(extent.length >= 0 && extent.length <= extent.capacity,
          "seqused must be from 0 to the stored tokens");
  return extent;
}

template <typename Index = int64_t>
TREADLE_DEVICE Slot get_checked_slot(const Sequences& sequences, int64_t batch, int64_t token) {
  const Slot slot = sequences.get_slot<Index>(batch, token);
  require(!sequences.block_table || (slot.page >= 0 && slot.page < sequences.pool_pages),
          "block_table and block_table_cmp must name pages of their pools");
  return slot;
}

// `token` counts from the start of the token axis.
template <typename Index = int64_t>
TREADLE_DEVICE Row get_checked_row(const TokenView& view, const Sequences& sequences, int64_t batch,
                                   int64_t token, int64_t head) {
  const Slot slot = get_checked_slot<Index>(sequences, batch, token);
  return view.get_row(slot.page, slot.index, head);
}

TREADLE_DEVICE Sequence get_checked_sequence(const AttentionProblem& problem, int64_t batch) {
  get_checked_extent(problem.keys, batch);
  if (problem.compression && problem.compression->lengths) {
    const int64_t length = problem.compression->lengths.get_row().get_integer(batch);
    require(length >= 0 && length <= kMaxPosition, "seqlens must be lengths below 2^31");
  }
  const Sequence sequence = problem.get_sequence(batch);
  require(sequence.keys.length <= sequence.keys.capacity, "k_cmp must store all entries of each sequence");
  if (problem.compression && problem.compression->scores && sequence.queries.length > 0) {
    const Compression& compression = *problem.compression;
    require(count_candidate_blocks(compression.config, sequence, sequence.queries.length - 1) <=
                compression.scores.get_width(),
            "max_seqlen must be at least every length");
  }
  return sequence;
}

struct VarlenTile {
  int64_t batch;
  Extent extent;
  int64_t ordinal;  // within its sequence
  Interval rows;    // may be empty
};

// Tiles the rows of every sequence, and numbers the tiles without knowing the lengths: a packed sequence's
// tiles begin at its first row / `rows` + its batch index, which leaves room for all and at least one each.
struct VarlenTileIndex {
  Sequences sequences;
  int64_t rows = 1;
  int64_t token_rows = 1;
  uint32_t dense_tiles = 1;  // of each sequence, unless they are packed

  VarlenTileIndex() = default;
  VarlenTileIndex(const Sequences& sequences, int64_t rows = 1, int64_t token_rows = 1)
      : sequences(sequences),
        rows(rows),
        token_rows(token_rows),
        dense_tiles(
            std::max<int64_t>(1, ceil_div(sequences.tokens * token_rows, std::max<int64_t>(1, rows)))) {}

  int64_t count() const {
    if (!sequences.offsets || sequences.count == 0) return sequences.count * dense_tiles;
    return sequences.tokens * token_rows / rows + sequences.count;
  }

  TREADLE_DEVICE int64_t get_first_tile(int64_t batch, const Extent& extent) const {
    return sequences.offsets ? extent.start * token_rows / rows + batch : batch * dense_tiles;
  }

  TREADLE_DEVICE VarlenTile operator[](int64_t index) const {
    const int64_t batch = sequences.offsets ? search(index) : static_cast<uint32_t>(index) / dense_tiles;
    const Extent extent = get_checked_extent(sequences, batch);
    const int64_t ordinal = index - get_first_tile(batch, extent);
    return {batch, extent, ordinal, Interval{0, extent.length * token_rows}.get_tile(ordinal, rows)};
  }

 private:
  TREADLE_DEVICE int64_t search(int64_t index) const {
    if (index < sequences.count)
      get_checked_extent(sequences, index);  // with decreasing offsets, the search could skip it
    int64_t low = 0;
    for (int64_t high = sequences.count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      const int64_t start =
          std::clamp<int64_t>(sequences.offsets.get_row().get_integer(middle), 0, +sequences.tokens);
      (start * token_rows < (index - middle + 1) * rows ? low : high) = middle;
    }
    return low;
  }
};

constexpr int kOffsetThreads = 1024;
constexpr int kOffsetSharedBytes = kWarpLanes * sizeof(int64_t);

// With a block of these: writes the sums of size(0) .. size(count - 1) from 0 on, and returns the last.
template <typename Size>
TREADLE_DEVICE int64_t write_offsets(Row offsets, int64_t count, Size size) {
  auto* warp_totals = reinterpret_cast<int64_t*>(get_shared_memory());
  int64_t total = 0;
  if (get_thread_index() == 0) offsets.set_integer(0, 0);
  for (int64_t first = 0; first < count; first += kOffsetThreads) {
    const int64_t index = first + get_thread_index();
    const auto in_warp = scan_lanes<int64_t>(index < count ? size(index) : 0);
    if (get_lane_index() == kWarpLanes - 1) warp_totals[get_warp_index()] = in_warp;
    sync_block();
    const int64_t warp_end = total + scan_lanes(warp_totals[get_lane_index()]);
    const int64_t warp_start = shuffle(warp_end - warp_totals[get_lane_index()], get_warp_index());
    if (index < count) offsets.set_integer(index + 1, warp_start + in_warp);
    total = shuffle(warp_end, kWarpLanes - 1);
    sync_block();
  }
  return total;
}

}  // namespace treadle::cuda
