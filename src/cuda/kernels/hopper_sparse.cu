// The forward pass of block-sparse attention on Hopper. Neighboring tokens form one query tile, which loads
// the union of their blocks once and masks each block for the tokens that did not select it.

#include "cuda/kernels/hopper.h"
#include "cuda/kernels/hopper_forward.h"

namespace treadle::cuda::hopper {
namespace {

// A warp for each query tile merges the sorted selections of its tokens, one token in each lane.
struct MergeSelections {
  static constexpr int kMaxThreads = kWarpLanes;
  static constexpr int kNoBlock = std::numeric_limits<int>::max();

  AttentionProblem problem;
  Selections selections;
  TileScheduler scheduler;
  SparseKvTiles merged;

  TREADLE_DEVICE void operator()() const {
    const TileCoordinate coordinate = scheduler[get_block_index()];
    const Sequence sequence = get_checked_sequence(problem, coordinate.batch);
    const int64_t query = coordinate.rows.begin / coordinate.group_size + get_lane_index();
    const auto block_size = static_cast<int>(problem.block_size);
    const int32_t* next = nullptr;
    int blocks_left = 0;
    int key_end = 0;
    if (query * coordinate.group_size < coordinate.rows.end) {
      next = get_selection(selections, sequence, query, coordinate.group);
      blocks_left = static_cast<int>(ceil_div(*next++, block_size));
      key_end = static_cast<int>(problem.mask.get_key_range(sequence, query).end);
    }
    SparseKvTile* tiles = merged.tiles + get_block_index() * merged.capacity;
    int count = 0;
    while (true) {
      const int own_block = blocks_left > 0 ? *next : kNoBlock;
      const int block = warp_min(own_block);
      if (block == kNoBlock) break;
      const bool selects = own_block == block;
      const uint32_t token_mask = ballot(selects);
      const int key_count = std::min(warp_max(selects ? key_end : 0) - block * block_size, block_size);
      for (int first = 0; first < key_count; first += kSparseTileKeys, ++count) {
        if (get_lane_index() == 0)
          tiles[count] = {block * block_size + first, std::min(key_count - first, +kSparseTileKeys),
                          token_mask};
      }
      if (selects) ++next, --blocks_left;
    }
    if (get_lane_index() == 0) merged.counts[get_block_index()] = count;
  }
};

template <typename Element, ForwardConfig Config>
void launch_sparse(const AttentionProblem& problem, const Selections& selections) {
  HopperForward<Element, ForwardKind::kSparse, Config> op(problem);
  const int64_t item_count = op.scheduler.count_items();
  const int64_t tokens = op.scheduler.tile_index.rows / problem.get_group_size();
  const int64_t capacity = std::min(ceil_div(problem.keys.tokens, kSparseTileKeys),
                                    tokens * ceil_div(get_max_visible_keys(problem), kSparseTileKeys));
  const Buffer<SparseKvTile> tiles = allocate<SparseKvTile>(item_count * capacity);
  const Buffer<int> counts = allocate<int>(item_count);
  op.sparse = {tiles.get(), counts.get(), capacity};
  launch(MergeSelections{problem, selections, op.scheduler, op.sparse}, item_count, kWarpLanes);
  launch_persistent(op, item_count, choose_assignment(problem, item_count));
}

}  // namespace

// The keys are not split, so the query tiles must fill the GPU.
bool supports_sparse_forward(const AttentionProblem& problem) {
  constexpr int kRows = 2 * kWarpgroupRows;
  const int64_t rows = problem.q.shape[0] * problem.q.shape[1] * problem.get_head_count();
  return problem.block_indices && problem.block_size % kSparseTileKeys == 0 &&
         problem.get_group_size() <= kRows && !has_score_options(problem) && problem.v.get_width() <= 128 &&
         problem.q.get_width() <= 192 && 2 * rows >= int64_t{kRows} * get_device_limits().multiprocessors &&
         fits_pipeline(problem, {problem.q, problem.k, problem.v, problem.out, problem.residual});
}

void run_sparse_forward(const AttentionProblem& problem, const Selections& selections) {
  const int64_t dim = std::max(problem.q.get_width(), problem.v.get_width());
  dispatch_half(problem.q.dtype, [&]<typename Element>(Element) {
    if (dim <= 64)
      return launch_sparse<Element, ForwardConfig{64, 64, kSparseTileKeys, 8, 2}>(problem, selections);
    if (dim <= 128)
      return launch_sparse<Element, ForwardConfig{128, 128, kSparseTileKeys, 4, 2}>(problem, selections);
    launch_sparse<Element, ForwardConfig{192, 128, kSparseTileKeys, 4, 1}>(problem, selections);
  });
}

}  // namespace treadle::cuda::hopper
