// A row's probabilities are known only after its last entry, so the scores are computed again
// here. Each tile is summed over the group's heads as it is made, and no probability reaches global memory.

#include "cuda/kernels/block_selection.h"

#include "cuda/kernels/attention_plan.h"
#include "cuda/kernels/hopper.h"
#include "cuda/tile/top_k.h"

namespace treadle::cuda {
namespace {

// An item is some whole tokens of one KV head. Its splits sum separate entries, and the last to finish takes
// the top k.
template <typename Element, bool IsQuantized>
struct SelectBlocks {
  static constexpr int kMaxThreads = 128;
  static constexpr int kKeys = 32;

  AttentionProblem problem;
  Scorer<Element, kTileSide, kKeys, IsQuantized> scorer;
  ScoreStaging<kKeys> probabilities;
  VarlenTileIndex tile_index;
  int64_t items;
  int splits;
  View<4> totals, ranks;  // of a TopKScratch. A slot belongs to a block, or to a split item.
  int* finished;          // splits of each item

  TREADLE_DEVICE void operator()() const {
    const int slot = get_block_index() / splits;
    for (int64_t item = slot; item < items; item += get_block_count() / splits) {
      const VarlenTile varlen_tile = tile_index[(items - 1 - item) / problem.get_kv_head_count()];
      if (varlen_tile.rows.empty()) continue;
      const int64_t kv_head = item % problem.get_kv_head_count();
      const Sequence sequence = get_checked_sequence(problem, varlen_tile.batch);
      const int64_t size = tile_index.token_rows;
      const int rows = scorer.query_tile.row_count;
      for (int64_t query_tile = 0; query_tile * rows < varlen_tile.rows.size(); ++query_tile) {
        scorer.query_tile.describe(problem, {}, sequence,
                                   {varlen_tile.batch, kv_head, static_cast<uint32_t>(size),
                                    varlen_tile.rows.get_tile(query_tile, rows)});
        sum_query_tile(slot, query_tile > 0);
      }
      if (!is_last_split(slot)) return;
      for (int token = get_warp_index(); token * size < varlen_tile.rows.size(); token += get_warp_count())
        select_top_k(problem, sequence, varlen_tile.rows.begin / size + token, kv_head,
                     totals.get_row(slot, token, 0), ranks.get_row(slot, token, 0));
    }
  }

  // Ends in a barrier.
  TREADLE_DEVICE void sum_query_tile(int slot, bool adds) const {
    const QueryTile& query_tile = scorer.query_tile;
    const KvTileIterator<kKeys> kv_tiles =
        scorer.make_kv_iterator().split(get_block_index() % splits, splits);
    const Span common_keys = query_tile.find_common_keys<kTileSide>();
    const std::array<SoftmaxStats, 2> rows = {
        SoftmaxStats::load(query_tile.get_tensor_row(problem.stats, scorer.get_row_index(0))),
        SoftmaxStats::load(query_tile.get_tensor_row(problem.stats, scorer.get_row_index(1)))};
    if (kv_tiles.size() > 0) scorer.start(problem, kv_tiles);
    for (int index = 0; index < kv_tiles.size(); ++index) {
      const bool has_next = index + 1 < kv_tiles.size();
      if (has_next) kv_tiles[index + 1].locate(problem, query_tile, kv_tiles.keys.end);
      wait_copies();
      scorer.convert_keys(problem);
      sync_block();
      scorer.compute(problem, kv_tiles[index], common_keys).for_each([&](int r, int c, float score) {
        probabilities(scorer.get_row_index(r), get_lane_column(c)) = rows[r].compute_probability(score);
      });
      sync_block();
      if (has_next) scorer.load_keys(problem, kv_tiles[index + 1]);
      sum_heads(slot, kv_tiles[index].first, adds);
    }
    sync_block();
  }

  TREADLE_DEVICE void sum_heads(int slot, int first_key, bool adds) const {
    static_assert(kKeys == kWarpLanes);
    const QueryTile& query_tile = scorer.query_tile;
    const auto size = static_cast<int>(std::min<int64_t>(problem.get_group_size(), query_tile.row_count));
    const int key = first_key + get_lane_index();
    for (int token = get_warp_index(); (token + 1) * size <= query_tile.row_count;
         token += get_warp_count()) {
      if (!query_tile.rows[token * size].visible.contains(key)) continue;
      auto* total = reinterpret_cast<float*>(totals.get_row(slot, token, 0).data) + key;
      float sum = adds ? *total : 0;
      for (int row = token * size; row < (token + 1) * size && query_tile.rows[row].exists(); ++row)
        sum += probabilities(row, get_lane_index());
      *total = sum;
    }
  }

  TREADLE_DEVICE bool is_last_split(int slot) const {
    if (splits == 1) return true;
    fence();
    sync_block();
    const bool is_last =
        sync_block_any(get_thread_index() == 0 && atomic_add(finished + slot, 1) == splits - 1);
    fence();
    return is_last;
  }
};

template <typename Element, bool IsQuantized>
void select_with(const AttentionProblem& problem) {
  constexpr int64_t kMultiprocessorBlocks = 4;
  using Kernel = SelectBlocks<Element, IsQuantized>;
  Kernel kernel{problem};
  const BlockShape block = fit_block(
      count_rows_sharing_keys(problem), kTileSide, Kernel::kMaxThreads, [&](SharedLayout& layout, int warps) {
        kernel.scorer = decltype(kernel.scorer)::allocate(layout, problem, warps, problem.q.get_width());
        kernel.probabilities = ScoreStaging<Kernel::kKeys>::allocate(layout, warps * kTileSide);
      });
  const int64_t size = problem.get_group_size();
  const int64_t tokens = std::clamp<int64_t>(block.warps * kTileSide / size, 1, problem.queries.tokens);
  kernel.tile_index = {problem.queries, tokens * size, size};
  kernel.items = kernel.tile_index.count() * problem.get_kv_head_count();
  const int64_t slots = std::min({kernel.items, get_device_limits().multiprocessors * kMultiprocessorBlocks,
                                  TopKScratch::get_max_slots(problem, tokens)});
  kernel.splits = slots == kernel.items ? choose_key_splits(problem, slots * block.warps) : 1;
  const TopKScratch scratch(problem, slots, tokens);
  const Buffer<int> finished = allocate_zeros<int>(kernel.splits > 1 ? slots : 0);
  kernel.totals = scratch.totals.view;
  kernel.ranks = scratch.ranks.view;
  kernel.finished = finished.get();
  launch(kernel, slots * kernel.splits, block.warps * kWarpLanes, block.shared_bytes);
}

}  // namespace

TopKScratch::TopKScratch(const AttentionProblem& problem, int64_t slots, int64_t tokens)
    : totals(DType::kFloat32, {slots, tokens, 1, problem.keys.tokens}),
      ranks(DType::kInt32, {slots, tokens, 1, get_max_blocks(problem)}) {}

int64_t TopKScratch::get_max_slots(const AttentionProblem& problem, int64_t tokens) {
  constexpr int64_t kScratchFloats = 32 << 20;
  return ceil_div(kScratchFloats, tokens * (problem.keys.tokens + get_max_blocks(problem)));
}

void select_blocks(const AttentionProblem& problem) {
  if (problem.queries.tokens == 0) return;
  if (!problem.k_scales && hopper::supports_selection(problem)) return hopper::select_blocks(problem);
  dispatch_dtype(problem.q.dtype, [&]<typename Element>(Element) {
    problem.k_scales ? select_with<Element, true>(problem) : select_with<Element, false>(problem);
  });
}

}  // namespace treadle::cuda
