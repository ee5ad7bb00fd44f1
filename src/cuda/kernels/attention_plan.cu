#include "cuda/kernels/attention_plan.h"

#include <string>

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"
#include "cuda/ptx/tuning.h"

namespace treadle::cuda {
namespace {

// A warp for each list. Marking blocks in a bitmap sorts them and removes duplicates.
struct SortSelections {
  static constexpr int kMaxThreads = kWarpLanes;
  static constexpr int kWords = 1024;  // of the bitmap; more blocks take several passes

  AttentionProblem problem;
  VarlenTileIndex tokens;
  Selections sorted;

  TREADLE_DEVICE void operator()() const {
    const int64_t list = get_block_index() % sorted.shape[2];
    const VarlenTile varlen_tile = tokens[get_block_index() / sorted.shape[2]];
    if (varlen_tile.rows.empty()) return;
    const int64_t token = varlen_tile.extent.start + varlen_tile.rows.begin;
    const Interval visible{
        0,
        problem.mask.get_key_range(get_checked_sequence(problem, varlen_tile.batch), varlen_tile.rows.begin)
            .end};
    const Interval candidates{0, ceil_div(visible.end, problem.block_size)};
    auto* to = reinterpret_cast<int32_t*>(sorted.get_row(varlen_tile.batch, token, list).data);
    int count = 0;
    for (int64_t pass = 0; pass == 0 || pass * kWords * 32 < candidates.end; ++pass)
      count += sort(problem.block_indices.get_row(varlen_tile.batch, token, list),
                    candidates.get_tile(pass, kWords * 32), to + 1 + count);
    // The Hopper kernels trap without a message, so pages are validated here.
    for (int i = get_lane_index(); problem.keys.block_table && i < count; i += kWarpLanes) {
      const Interval keys = visible.get_tile(to[1 + i], problem.block_size);
      for (int64_t key = keys.begin; key < keys.end;)
        key += get_checked_slot<uint32_t>(problem.keys, varlen_tile.batch, key).run;
    }
    if (get_lane_index() != 0) return;
    to[0] = count == 0 ? 0
                       : static_cast<int32_t>((count - 1) * problem.block_size +
                                              visible.get_tile(to[count], problem.block_size).size());
  }

  // Writes those of `blocks` that are listed, and returns how many they are.
  TREADLE_DEVICE int sort(Row list, Interval blocks, int32_t* to) const {
    const SharedArray<uint32_t> marks;
    const auto words = static_cast<int>(round_up(ceil_div(blocks.size(), 32), kWarpLanes));
    for (int word = get_lane_index(); word < words; word += kWarpLanes) marks[word] = 0;
    sync_warp();
    for (int64_t i = get_lane_index(); i < problem.block_indices.get_width(); i += kWarpLanes) {
      const int64_t block = list.get_integer(i);
      require(block >= -1, "block_indices must be blocks or -1");
      if (blocks.contains(block))
        atomic_or(&marks[static_cast<int>(block - blocks.begin) / 32], 1U << (block % 32));
    }
    sync_warp();
    int count = 0;
    for (int word = get_lane_index(); word < words; word += kWarpLanes)
      count += list_bits(marks[word], static_cast<int>(blocks.begin) + word * 32, to + count);
    sync_warp();
    return count;
  }
};

// A block for each sequence.
struct CheckIndices {
  static constexpr int kMaxThreads = 128;

  AttentionProblem problem;

  TREADLE_DEVICE void operator()() const {
    get_checked_extent(problem.queries, get_block_index());
    const Sequence sequence = get_checked_sequence(problem, get_block_index());
    const int64_t size = problem.keys.page_size;
    for (int64_t page = get_thread_index(); size != 0 && page * size < sequence.keys.length;
         page += kMaxThreads) {
      const Interval keys = Interval{0, sequence.keys.length}.get_tile(page, size);
      if (!problem.mask.get_query_range(sequence, keys).empty())
        get_checked_slot(problem.keys, sequence.batch, keys.begin);
    }
  }
};

struct FindNonFinite {
  TokenView view;
  int* flag;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    float zero_if_finite = 0;
    for (const float value : load_pack(coordinate.get_row(view), coordinate.first, view.get_width()))
      zero_if_finite += 0 * value;
    if (zero_if_finite != 0) *flag = 1;
  }
};

}  // namespace

void NonFiniteFlag::scan(const Sequences& sequences, const TokenView& view) const {
  for_each_pack(sequences, view.shape[2], view.get_width(), FindNonFinite{view, flag_.get()});
}

void check_indices(const AttentionProblem& problem) {
  const auto has_indices = [](const Sequences& of) { return of.offsets || of.used || of.block_table; };
  if (has_indices(problem.queries) || has_indices(problem.keys) ||
      (problem.compression && problem.compression->lengths))
    launch(CheckIndices{problem}, problem.queries.count, CheckIndices::kMaxThreads);
}

void check_attention(const AttentionProblem& problem) {
  if (const int64_t dim = std::max(problem.q.get_width(), problem.v.get_width()); dim > kMaxHeadDim) {
    throw Unsupported("on CUDA, the head dimension must be at most " + std::to_string(kMaxHeadDim) +
                      ", but is " + std::to_string(dim));
  }
  const int64_t longest = std::max({problem.queries.tokens, problem.keys.tokens, problem.k.shape[0]}) +
                          std::abs(problem.query_offset);
  if (longest > kMaxPosition) {
    throw Unsupported("on CUDA, a call spans up to " + std::to_string(kMaxPosition) +
                      " positions, but this one spans " + std::to_string(longest));
  }
}

ScratchTensor sort_selections(const AttentionProblem& problem) {
  if (!problem.block_indices) return {};
  const auto [batch, tokens, lists, width] = problem.block_indices.shape;
  ScratchTensor sorted(DType::kInt32, {batch, tokens, lists, width + 1});
  const VarlenTileIndex tile_index{problem.queries};
  launch(SortSelections{problem, tile_index, sorted.view}, tile_index.count() * lists, kWarpLanes,
         SortSelections::kWords * sizeof(uint32_t));
  return sorted;
}

int64_t get_max_visible_keys(const AttentionProblem& problem) {
  const int64_t keys = std::min(problem.keys.tokens, problem.mask.left + problem.mask.right + 1);
  return problem.block_indices ? std::min(keys, problem.block_indices.get_width() * problem.block_size)
                               : keys;
}

int choose_key_splits(const AttentionProblem& problem, int64_t warps) {
  constexpr int64_t kMultiprocessorWarps = 8;
  constexpr int64_t kMinSplitKeys = 32;
  constexpr int64_t kMinTiles = 5;  // fewer take less time than a merge
  constexpr int64_t kMaxSplits = 128;
  const int64_t splits_to_fill =
      get_device_limits().multiprocessors * kMultiprocessorWarps / std::max<int64_t>(1, warps);
  const int64_t tiles = ceil_div(get_max_visible_keys(problem), kMinSplitKeys);
  if (tiles < kMinTiles) return 1;
  return static_cast<int>(
      ceil_div(tiles, ceil_div(tiles, std::clamp<int64_t>(splits_to_fill, 1, kMaxSplits))));
}

TileScheduler::TileScheduler(const AttentionProblem& problem, int rows, int64_t varlen_rows)
    : TileScheduler(
          {problem.queries, varlen_rows, problem.get_group_size()}, rows,
          problem.get_head_count() / problem.get_group_size(),
          problem.get_group_size() * get_mean_length(problem.queries) <= std::min<int64_t>(rows, varlen_rows)
              ? 0
              : get_mean_length(problem.keys) * (problem.k.get_width() + problem.v.get_width()) *
                    size_of(problem.k.dtype)) {}

TileScheduler::TileScheduler(const VarlenTileIndex& tile_index, int rows, int64_t groups, int64_t unit_bytes)
    : tile_index(tile_index), subtiles(ceil_div(tile_index.rows, rows)), groups(groups), tile_rows(rows) {
  const int64_t cached_bytes = int64_t{get_tuning("TREADLE_SECTION_MIB", 32)} << 20;
  const bool is_packed = static_cast<bool>(tile_index.sequences.offsets);
  unit_tiles = (is_packed ? tile_index.count() : tile_index.dense_tiles) * subtiles;
  units = groups * (is_packed ? 1 : tile_index.sequences.count);
  section_units =
      std::clamp<int64_t>(cached_bytes / std::max<int64_t>(1, unit_bytes), 1, std::max(1U, units));
}

}  // namespace treadle::cuda
