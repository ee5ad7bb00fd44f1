// Partitions attention's forward pass into independent work items.
//
// A row's bits are determined by its key splits and its tiles, which depend only on its own sequence. The
// batch and the thread count determine only how many rows, groups and splits share an item.
#pragma once

#include <vector>

#include "core/attention_problem.h"

namespace treadle::cpu {

// Within a group, row r is query r / group_size and head r % group_size.
struct SequencePlan {
  Sequence sequence;
  VisibleKeys visible;
  int64_t rows = 0;       // of each group
  int64_t tile_rows = 0;  // rows that share KV tiles: all, or one token's in sparse attention
  Interval keys{};        // the visible keys, or positions in the longest sparse selection
  int64_t tile_keys = kTileKeys;
  int64_t split_keys = 0;
  int64_t splits = 1;
  int64_t item_rows = 0;
  int64_t item_groups = 1;
  int64_t item_splits = 1;
  int64_t first_item = 0;

  bool is_gemv() const { return tile_rows <= kMaxGemvRows; }
  int64_t count_items_per_block() const { return ceil_div(splits, item_splits); }
};

// Returns SequencePlan::tile_rows.
int64_t count_tile_rows(const AttentionProblem& problem, const Sequence& sequence);

// Whether the head stride of k is at most its token stride.
bool has_adjacent_heads(const AttentionProblem& problem);

struct ForwardItem {
  const SequencePlan* plan;
  Interval groups;
  Interval rows;
  Interval keys;
  Interval splits;
  int64_t first_split_item;  // the item with the first split of the same rows
};

class ForwardSchedule {
 public:
  ForwardSchedule(const AttentionProblem& problem, int threads);

  // Items are ordered by decreasing estimated cost.
  ForwardItem operator[](int64_t index) const;
  std::span<const SequencePlan> get_plans() const { return plans_; }
  int64_t size() const { return size_; }
  // Exactly the items below this index share their rows with other items, over different keys.
  int64_t count_split_items() const { return split_items_; }
  int64_t count_multiply_adds() const { return multiply_adds_; }

 private:
  int64_t groups_;
  std::vector<SequencePlan> plans_;
  int64_t size_ = 0;
  int64_t split_items_ = 0;
  int64_t multiply_adds_ = 0;
};

}  // namespace treadle::cpu
