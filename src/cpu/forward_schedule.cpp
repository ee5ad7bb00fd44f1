#include "cpu/forward_schedule.h"

#include <algorithm>

namespace treadle::cpu {
namespace {

constexpr int64_t kMinSplitKeys = 512;  // 256 would give more items, but costs up to 10% on two cores
constexpr int64_t kMaxSplits = 64;
constexpr int64_t kGemvSplitAlignment = 16;  // keys; a multiple of the GEMV's read streams
constexpr int64_t kSplitKeysPerRow = 16;     // keeps a split's softmax state small relative to its K and V
constexpr int64_t kItemsPerThread = 4;
constexpr int64_t kMaxItemQueryTiles = 8;  // amortizes packing a KV tile
constexpr int64_t kCompressedItems = 64;
constexpr int64_t kMaxGemvAccumulatorFloats = 8 << 10;  // fits the L1 cache
constexpr int64_t kItemChannels = 1024;                 // key channels per token, over an item's heads
constexpr int64_t kItemFloats = 128 << 10;              // queries and outputs; fits the L2 cache
constexpr int64_t kMaxBufferedProbabilities = 1 << 20;  // floats per item of compressed attention

SequencePlan plan_splits(const AttentionProblem& problem, const Sequence& sequence) {
  SequencePlan plan{sequence, VisibleKeys(problem, sequence)};
  plan.rows = sequence.queries.length * problem.get_group_size();
  plan.tile_rows = count_tile_rows(problem, sequence);
  // A GEMV over a single head needs more keys per tile to make its read streams long.
  if (plan.is_gemv() && !has_adjacent_heads(problem) && !problem.compression)
    plan.tile_keys = kMaxGemvTileRows;
  plan.keys = plan.visible.get_key_range();
  if (problem.block_indices) {
    plan.keys.end = std::min(plan.keys.end, problem.block_indices.get_width() * problem.block_size);
  }
  // Groups also provide parallelism, except in a GEMV, where one item takes them all.
  const int64_t groups = plan.is_gemv() ? 1 : problem.get_head_count() / problem.get_group_size();
  const int64_t keys =
      std::max({kMinSplitKeys, kSplitKeysPerRow * plan.rows, groups * plan.keys.size() / kMaxSplits});
  plan.splits = std::max<int64_t>(1, plan.keys.size() / keys);
  // In decoding at batch 1, the splits are all of the work items, so they are equal and even in number.
  // Compressed attention buffers whole tiles.
  const bool is_balanced = plan.is_gemv() && !problem.compression && plan.splits > 1;
  if (is_balanced) plan.splits = round_up(plan.splits, 2);
  plan.split_keys =
      round_up(ceil_div(plan.keys.size(), plan.splits), is_balanced ? kGemvSplitAlignment : kTileKeys);
  return plan;
}

int64_t count_cached_rows(const AttentionProblem& problem, const SequencePlan& plan) {
  const int64_t rows = kItemFloats / (problem.q.get_width() + problem.v.get_width());
  return problem.compression
             ? std::min(rows, kMaxBufferedProbabilities / std::max<int64_t>(1, plan.keys.size()))
             : rows;
}

// `tile_budget` is the most query tiles per item that still leaves kItemsPerThread items for each thread.
void plan_rows(const AttentionProblem& problem, int64_t tile_budget, SequencePlan& plan) {
  const int64_t group_size = problem.get_group_size();
  if (problem.block_indices) {  // each token of each group has its own keys
    plan.item_rows = group_size;
    return;
  }
  // Items of compressed attention hold whole tokens, so they determine the query tiles' boundaries. Their
  // size must therefore depend on this sequence alone.
  if (problem.compression && plan.rows > kQueryTileRows)
    tile_budget = ceil_div(plan.rows, kQueryTileRows) / kCompressedItems;
  const int64_t query_tiles = std::max<int64_t>(
      1, std::min({tile_budget, kMaxItemQueryTiles, count_cached_rows(problem, plan) / kQueryTileRows}));
  plan.item_rows = query_tiles * kQueryTileRows;
  if (problem.compression) plan.item_rows = std::max(group_size, round_down(plan.item_rows, group_size));
}

// In decoding and short sequences an item takes several groups, because heads are adjacent in memory.
void plan_groups(const AttentionProblem& problem, int64_t tile_budget, SequencePlan& plan) {
  if (problem.block_indices || plan.rows > plan.item_rows) return;
  int64_t max_groups =
      std::min({tile_budget / ceil_div(plan.rows, kQueryTileRows),
                count_cached_rows(problem, plan) / plan.rows, kItemChannels / problem.k.get_width()});
  // Reading all heads of a token contiguously gains more than finer load balance would.
  if (plan.is_gemv() && has_adjacent_heads(problem))
    max_groups = std::min(kItemsPerThread * tile_budget,
                          kMaxGemvAccumulatorFloats / (plan.rows * problem.v.get_width()));
  const int64_t groups = problem.get_kv_head_count();
  plan.item_groups = ceil_div(groups, ceil_div(groups, std::max<int64_t>(1, max_groups)));
}

// An item's first KV tile is not prefetched, so it takes as many splits as `tile_budget` allows.
void plan_item_splits(int64_t tile_budget, SequencePlan& plan) {
  const int64_t query_tiles =
      plan.item_groups * ceil_div(std::min(plan.rows, plan.item_rows), kQueryTileRows);
  plan.item_splits =
      ceil_div(plan.splits, ceil_div(plan.splits, std::max<int64_t>(1, tile_budget / query_tiles)));
}

auto get_priority(const SequencePlan& plan) {
  return std::pair(plan.count_items_per_block() > 1, std::min(plan.rows, plan.item_rows) * plan.item_groups *
                                                         plan.item_splits * plan.split_keys);
}

}  // namespace

int64_t count_tile_rows(const AttentionProblem& problem, const Sequence& sequence) {
  return problem.get_group_size() * (problem.block_indices ? 1 : sequence.queries.length);
}

bool has_adjacent_heads(const AttentionProblem& problem) {
  const TokenView& k = problem.k;
  const bool has_one_token = k.shape[1] == 1;  // pages of one token
  return problem.get_kv_head_count() > 1 &&
         (has_one_token || std::abs(k.strides[2]) <= std::abs(k.strides[1]));
}

ForwardSchedule::ForwardSchedule(const AttentionProblem& problem, int threads)
    : groups_(problem.get_head_count() / problem.get_group_size()) {
  plans_.reserve(problem.queries.count);
  int64_t query_tiles = 0;
  for (int64_t batch = 0; batch < problem.queries.count; ++batch) {
    const Sequence sequence = problem.get_sequence(batch);
    if (sequence.queries.length == 0 || groups_ == 0) continue;
    const SequencePlan& plan = plans_.emplace_back(plan_splits(problem, sequence));
    query_tiles += groups_ * ceil_div(plan.rows, kQueryTileRows) * plan.splits;
    multiply_adds_ +=
        groups_ * plan.rows * (plan.keys.size() + 1) * (problem.q.get_width() + problem.v.get_width());
  }
  const int64_t tile_budget = query_tiles / (threads * kItemsPerThread);
  for (SequencePlan& plan : plans_) {
    plan_rows(problem, tile_budget, plan);
    plan_groups(problem, tile_budget, plan);
    plan_item_splits(tile_budget, plan);
  }
  std::ranges::sort(plans_, std::greater{}, get_priority);
  for (SequencePlan& plan : plans_) {
    plan.first_item = size_;
    size_ += ceil_div(groups_, plan.item_groups) * ceil_div(plan.rows, plan.item_rows) *
             plan.count_items_per_block();
    if (plan.count_items_per_block() > 1) split_items_ = size_;
  }
}

ForwardItem ForwardSchedule::operator[](int64_t index) const {
  const SequencePlan& plan = *(std::ranges::upper_bound(plans_, index, {}, &SequencePlan::first_item) - 1);
  const int64_t part = (index - plan.first_item) % plan.count_items_per_block();
  const int64_t block = (index - plan.first_item) / plan.count_items_per_block();
  const int64_t row_blocks = ceil_div(plan.rows, plan.item_rows);
  // Head-major order keeps a head's keys cached. The last rows come first: under a causal mask they are the
  // longest.
  return {.plan = &plan,
          .groups = Interval{0, groups_}.get_tile(block / row_blocks, plan.item_groups),
          .rows = Interval{0, plan.rows}.get_tile(row_blocks - 1 - block % row_blocks, plan.item_rows),
          .keys = plan.keys.get_tile(part, plan.item_splits * plan.split_keys),
          .splits = Interval{0, plan.splits}.get_tile(part, plan.item_splits),
          .first_split_item = index - part};
}

}  // namespace treadle::cpu
