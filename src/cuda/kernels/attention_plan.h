// The tile scheduler and launch heuristics that the attention kernels share.
#pragma once

#include "cuda/kernels/copies.h"
#include "cuda/ptx/launch.h"
#include "cuda/tile/scores.h"

namespace treadle::cuda {

constexpr int64_t kMaxHeadDim = 576;
// Up to this many query rows for each KV head are memory-bound, and take the decoding kernel.
constexpr int64_t kMaxDecodeRows = 32;
// The widest accumulator. Wider results take a launch for each slice of their channels.
constexpr int64_t kMaxSliceChannels = 256;

// The channels from `first` on, up to one slice.
inline TokenView slice_channels(TokenView view, int64_t first) {
  if (!view) return view;
  view.data += first * view.strides[3];
  view.shape[3] = std::min(view.get_width() - first, kMaxSliceChannels);
  return view;
}

// The Selections of sparse attention; absent otherwise.
ScratchTensor sort_selections(const AttentionProblem& problem);

// Queues the assertions on lengths, offsets and pages, for a kernel that traps without a message.
// Pages are checked as if neither key_mask nor key_range masked any.
void check_indices(const AttentionProblem& problem);

// The host cannot read packed lengths, so it uses their mean.
inline int64_t get_mean_length(const Sequences& sequences) {
  return ceil_div(sequences.tokens, sequences.offsets ? std::max<int64_t>(1, sequences.count) : 1);
}

// How many query rows share a KV range: a sequence's, or for sparse attention one token's.
inline int64_t count_rows_sharing_keys(const AttentionProblem& problem) {
  return problem.get_group_size() * (problem.block_indices ? 1 : get_mean_length(problem.queries));
}

// An upper bound on the visible keys of one row.
int64_t get_max_visible_keys(const AttentionProblem& problem);

// Returns the split-KV count that fills the GPU, given `warps` warps of unsplit work.
int choose_key_splits(const AttentionProblem& problem, int64_t warps);

// Calls function<Element, Dim>() with the smallest bucket of head dimensions that holds `width`.
template <typename Function>
void dispatch_head_dim(DType dtype, int64_t width, Function function) {
  dispatch_dtype(dtype, [&]<typename Element>(Element) {
    if (width <= 64) return function.template operator()<Element, 64>();
    if (width <= 128) return function.template operator()<Element, 128>();
    function.template operator()<Element, 256>();
  });
}

// Calls lay_out(layout, warps) with the most warps that have rows and fit in shared memory. The last call
// gives the final layout.
struct BlockShape {
  int warps;
  int shared_bytes;
};
template <typename LayOut>
BlockShape fit_block(int64_t rows, int warp_rows, int max_threads, LayOut lay_out) {
  for (auto warps =
           static_cast<int>(std::clamp<int64_t>(ceil_div(rows, warp_rows), 1, max_threads / kWarpLanes));
       ; --warps) {
    SharedLayout layout;
    lay_out(layout, warps);
    if (warps == 1 || layout.bytes() <= get_device_limits().shared_bytes) return {warps, layout.bytes()};
  }
}

// One item for each tile, group and split. A unit is the tiles that read the same operand: a group's, and in
// a dense batch one sequence's. Units run in sections whose operands fit in L2, and within a section the
// tiles with the most work come first.
struct TileScheduler {
  VarlenTileIndex tile_index;
  uint32_t subtiles;  // of a VarlenTile, if one token has more rows than a tile
  uint32_t unit_tiles;
  uint32_t units;
  uint32_t groups;
  uint32_t section_units;
  uint32_t splits = 1;
  int tile_rows;
  bool is_last_first = true;

  TileScheduler() = default;
  // Query tiles of up to `rows` rows, which never cross a multiple of `varlen_rows`.
  TileScheduler(const AttentionProblem& problem, int rows, int64_t varlen_rows);
  // Tiles of the rows of `tile_index`, for each of `groups`. A unit reads `unit_bytes` more than once.
  TileScheduler(const VarlenTileIndex& tile_index, int rows, int64_t groups, int64_t unit_bytes);

  TREADLE_HOST_DEVICE int64_t count_items() const { return int64_t{unit_tiles} * splits * units; }

  TREADLE_DEVICE TileCoordinate operator[](uint32_t item) const {
    // The section that is not full comes first.
    const uint32_t unit_items = unit_tiles * splits;
    const uint32_t leading_units = units % section_units;
    const bool is_leading = item < leading_units * unit_items;
    const uint32_t size = is_leading ? leading_units : section_units;
    if (!is_leading) item -= leading_units * unit_items;
    const uint32_t unit = (is_leading ? 0 : leading_units) + item / size / unit_items * size + item % size;
    const uint32_t rank = item / size % unit_items;
    const uint32_t tile =
        unit / groups * unit_tiles + (is_last_first ? unit_tiles - 1 - rank / splits : rank / splits);
    const VarlenTile varlen_tile = tile_index[tile / subtiles];
    return {varlen_tile.batch,
            unit % groups,
            static_cast<uint32_t>(tile_index.token_rows),
            varlen_tile.rows.get_tile(tile % subtiles, tile_rows),
            tile / subtiles,
            static_cast<int>(rank % splits)};
  }
};

// A GEMM spreads a NaN or an infinity over a tile, whatever the mask. So where key_range separates documents,
// the results are scanned, and if one is not finite they are computed again in tiles of a single token.
class NonFiniteFlag {
 public:
  NonFiniteFlag() : flag_(allocate_zeros<int>(1)) {}

  // Queues a kernel that sets the flag if a token in use has such a value.
  void scan(const Sequences& sequences, const TokenView& view) const;
  const int* get() const { return flag_.get(); }

 private:
  Buffer<int> flag_;
};

// With the whole block: calls run(item) on the block's items, unless `only_if` is a flag that is not set.
template <typename Run>
TREADLE_DEVICE void for_each_item(int64_t item_count, const int* only_if, Run run) {
  if (only_if != nullptr && *only_if == 0) return;
  TREADLE_NO_UNROLL
  for (uint32_t item = get_block_index(); item < item_count; item += get_block_count()) {
    run(item);
    if (only_if != nullptr) sync_block();
  }
}

// The grid for for_each_item(). A kernel that depends on a flag seldom has any work.
inline int64_t count_blocks(int64_t item_count, const int* only_if) {
  return only_if == nullptr ? item_count
                            : std::min<int64_t>(item_count, 8 * get_device_limits().multiprocessors);
}

}  // namespace treadle::cuda
