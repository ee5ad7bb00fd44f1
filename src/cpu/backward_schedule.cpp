#include "cpu/backward_schedule.h"

#include <functional>
#include <map>
#include <numeric>
#include <utility>

namespace treadle::cpu {
namespace {

// Above this sum of the key and value widths, the dK and dV of two KV tiles exceed the L2 cache.
constexpr int64_t kWideChannels = 320;
constexpr int64_t kTargetItemCount = 256;
constexpr int64_t kMinPartRows = 512;  // amortizes packing the KV tiles once per part
// Sparse attention needs parts for load balance: every query selects some blocks, such as the first.
constexpr int64_t kSparseParts = 16;

std::vector<Interval> partition_keys(const AttentionProblem& problem, int64_t length) {
  const bool is_wide = problem.k.get_width() + problem.v.get_width() > kWideChannels;
  const int64_t max_keys = (is_wide ? 1 : BackwardSchedule::kMaxItemTiles) * kTileKeys;
  const int64_t block_size = problem.block_indices ? problem.block_size : max_keys;
  std::vector<Interval> key_blocks;
  for (int64_t block = 0; block < ceil_div(length, block_size); ++block) {
    const Interval keys = Interval{0, length}.get_tile(block, block_size);
    for (int64_t i = 0; i < ceil_div(keys.size(), max_keys); ++i)
      key_blocks.push_back(keys.get_tile(i, max_keys));
  }
  return key_blocks;
}

// Returns the bounding interval of the keys visible to `rows`.
Interval get_key_range(const AttentionProblem& problem, const BackwardPlan& plan, Interval rows) {
  const int64_t group = problem.get_heads_per_kv();
  return problem.mask.get_key_range(plan.sequence, Interval{rows.begin / group, ceil_div(rows.end, group)});
}

int64_t count_parts(const AttentionProblem& problem, const BackwardPlan& plan) {
  const int64_t keys = std::max<int64_t>(1, plan.sequence.keys.length);
  const int64_t items = std::max<int64_t>(1, problem.get_kv_head_count() * std::ssize(plan.key_blocks));
  int64_t target_parts = kTargetItemCount / items;
  int64_t rows_per_key = plan.rows;  // on average
  if (problem.block_indices) {
    const int64_t blocks = ceil_div(keys, problem.block_size);
    target_parts = std::max(target_parts, kSparseParts / std::max<int64_t>(1, problem.get_kv_head_count()));
    rows_per_key = plan.rows * std::min(problem.block_indices.get_width(), blocks) / blocks;
  }
  return std::max<int64_t>(1, std::min(target_parts, rows_per_key / kMinPartRows));
}

BackwardPlan plan_sequence(const AttentionProblem& problem, const Sequence& sequence, bool has_dbias) {
  BackwardPlan plan{sequence, VisibleKeys(problem, sequence),
                    sequence.queries.length * problem.get_heads_per_kv()};
  plan.key_blocks = partition_keys(problem, sequence.keys.length);
  const int64_t parts = has_dbias ? 1 : count_parts(problem, plan);  // items that share dbias are serialized
  plan.part_rows = round_up(ceil_div(std::max<int64_t>(1, plan.rows), parts), kQueryTileRows);
  for (int64_t query_tile = 0; !problem.block_indices && query_tile < ceil_div(plan.rows, kQueryTileRows);
       ++query_tile) {
    plan.query_tile_keys.push_back(
        get_key_range(problem, plan, Interval{0, plan.rows}.get_tile(query_tile, kQueryTileRows)));
  }
  return plan;
}

// Returns, for each key block, the bounding interval of the query tiles that attend to it. If each item
// scanned all query tiles instead, a sliding window would cost time quadratic in the length.
std::vector<Interval> find_query_tile_ranges(const BackwardPlan& plan) {
  std::vector<Interval> query_tiles(plan.key_blocks.size());
  for (int64_t query_tile = 0; query_tile < std::ssize(plan.query_tile_keys); ++query_tile) {
    const Interval keys = plan.query_tile_keys[query_tile];
    if (keys.empty()) continue;
    const int64_t length = plan.key_blocks.front().size();  // of all but the last
    for (int64_t key_block = keys.begin / length; key_block * length < keys.end; ++key_block)
      query_tiles[key_block] = query_tiles[key_block].extend_to({query_tile, query_tile + 1});
  }
  return query_tiles;
}

// Lists the items of one sequence, one key block at a time.
class ItemLister {
 public:
  ItemLister(const AttentionProblem& problem, const BackwardPlan& plan)
      : plan_(&plan),
        kv_heads_(problem.get_kv_head_count()),
        last_items_(plan.get_part_count(), BackwardItem::kNone),
        query_tiles_(find_query_tile_ranges(plan)) {
    for (int64_t part = 0; part < plan.get_part_count(); ++part)
      part_keys_.push_back(get_key_range(problem, plan, get_part_rows(part)));
  }

  bool is_done() const { return key_block_ == plan_->key_blocks.size(); }

  // Skips the parts that mask all keys of the block, except one if needed to write zero gradients.
  void list_next(std::vector<BackwardItem>& items) {
    const Interval keys = plan_->key_blocks[key_block_];
    const Interval tile_range = query_tiles_[key_block_++];
    int64_t previous = BackwardItem::kNone;
    for (int64_t part = 0; part < plan_->get_part_count(); ++part) {
      const bool must_write_zeros = previous == BackwardItem::kNone && part + 1 == plan_->get_part_count();
      if (part_keys_[part].intersect(keys).empty() && !must_write_zeros) continue;
      const Interval rows = get_part_rows(part);
      const Interval query_tiles =
          tile_range.intersect({rows.begin / kQueryTileRows, ceil_div(rows.end, kQueryTileRows)});
      const int64_t first = std::ssize(items);
      for (int64_t head = 0; head < kv_heads_; ++head) {
        const auto get_head_item = [&](int64_t item) {
          return item == BackwardItem::kNone ? item : item + head;
        };
        items.push_back({plan_, head, keys, rows, query_tiles, get_head_item(last_items_[part]),
                         get_head_item(previous)});
        if (previous != BackwardItem::kNone) items[previous + head].is_last_part = false;
      }
      last_items_[part] = previous = first;
    }
  }

 private:
  Interval get_part_rows(int64_t part) const {
    return Interval{0, plan_->rows}.get_tile(part, plan_->part_rows);
  }

  const BackwardPlan* plan_;
  int64_t kv_heads_;
  std::vector<int64_t> last_items_;  // per part: the index of its latest item for KV head 0
  std::vector<Interval> query_tiles_;
  std::vector<Interval> part_keys_;
  size_t key_block_ = 0;
};

// Interleaves sequences and heads, first key blocks first. Under a causal mask those are the longest items,
// and consecutive items rarely depend on each other.
std::vector<BackwardItem> list_items(const AttentionProblem& problem,
                                     const std::vector<BackwardPlan>& plans) {
  std::vector<BackwardItem> items;
  std::vector<ItemLister> active;
  active.reserve(plans.size());
  for (const BackwardPlan& plan : plans) active.emplace_back(problem, plan);
  while (!active.empty()) {
    std::erase_if(active, std::mem_fn(&ItemLister::is_done));
    for (ItemLister& lister : active) lister.list_next(items);
  }
  return items;
}

void order_dbias(const View<4>& dbias, std::vector<BackwardItem>& items) {
  std::map<const std::byte*, int64_t> last_writer;
  for (int64_t index = 0; index < std::ssize(items); ++index) {
    BackwardItem& item = items[index];
    const std::byte* first_entry =
        dbias.get_row(item.plan->sequence.batch, item.kv_head, 0).offset_by(item.keys.begin).data;
    auto [entry, is_first] = last_writer.try_emplace(first_entry, index);
    if (!is_first) item.dbias_predecessor = std::exchange(entry->second, index);
  }
}

}  // namespace

BlockToQueryIndex::BlockToQueryIndex(const AttentionProblem& problem, const Sequence& sequence,
                                     int64_t kv_head)
    : starts_(ceil_div(sequence.keys.length, problem.block_size) + 2, 0) {
  const int64_t heads = problem.get_heads_per_kv();
  std::vector<int64_t> storage(problem.block_indices.get_width());
  const auto for_each_selection = [&](auto visit) {
    for (int64_t row = 0; row < sequence.queries.length * heads; row += problem.get_group_size()) {
      const int64_t group = (kv_head * heads + row % heads) / problem.get_group_size();
      for (const int64_t block :
           SelectedKeys::from_indices(problem, sequence, row / heads, group, storage.data()).blocks)
        visit(block, row);
    }
  };
  // A counting sort. Counts are stored at block + 2, so that the fill leaves each block's start at its own
  // index.
  for_each_selection([&](int64_t block, int64_t /*row*/) { ++starts_[block + 2]; });
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  rows_.resize(starts_.back());
  for_each_selection([&](int64_t block, int64_t row) { rows_[starts_[block + 1]++] = row; });
}

BackwardSchedule::BackwardSchedule(const AttentionProblem& problem, const View<4>& dbias) {
  plans.reserve(problem.queries.count);
  for (int64_t batch = 0; batch < problem.queries.count; ++batch) {
    BackwardPlan& plan =
        plans.emplace_back(plan_sequence(problem, problem.get_sequence(batch), static_cast<bool>(dbias)));
    plan.first_row = std::exchange(rows, rows + plan.rows * problem.get_kv_head_count());
    plan.first_shared_key = shared_keys;
    if (plan.get_part_count() > 1) shared_keys += plan.sequence.keys.length * problem.get_kv_head_count();
    multiply_adds += (plan.rows + 1) * problem.get_kv_head_count() * plan.sequence.keys.length *
                     (3 * problem.k.get_width() + 2 * problem.v.get_width());
  }
  items = list_items(problem, plans);
  if (dbias) order_dbias(dbias, items);
}

}  // namespace treadle::cpu
