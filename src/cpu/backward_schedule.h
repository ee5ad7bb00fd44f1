// Partitions attention's backward pass into work items: a block of keys of one KV head, times a part of its
// query rows. There are several parts only where the key blocks are too few for the threads.
//
// An item adds to dQ from its last row to its first, each row after the item of the previous key block has.
// It adds its dK and dV after the previous part. So the order of every sum depends only on the sequence's
// shape, and one head still runs on many threads, as a pipeline.
#pragma once

#include <vector>

#include "core/attention_problem.h"

namespace treadle::cpu {

// The inverse of sparse attention's block_indices for one KV head: the query rows that select each block.
class BlockToQueryIndex {
 public:
  BlockToQueryIndex() = default;
  BlockToQueryIndex(const AttentionProblem& problem, const Sequence& sequence, int64_t kv_head);

  // Returns ascending rows, each the first of problem.get_group_size() consecutive ones.
  std::span<const int64_t> get_rows(int64_t block) const {
    return {rows_.data() + starts_[block], rows_.data() + starts_[block + 1]};
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<int64_t> rows_;
};

// Within a KV head, row r is query r / heads_per_kv and head r % heads_per_kv.
struct BackwardPlan {
  Sequence sequence;
  VisibleKeys visible;
  int64_t rows = 0;              // of each KV head
  int64_t first_row = 0;         // among the rows of all sequences and heads
  int64_t part_rows = 0;         // a multiple of kQueryTileRows
  int64_t first_shared_key = 0;  // among the keys of all sequences and heads that have several parts
  std::vector<Interval> query_tile_keys{};  // dense only: each query tile's key range
  std::vector<Interval> key_blocks{};       // ascending; a partition of the keys

  int64_t get_part_count() const { return std::max<int64_t>(1, ceil_div(rows, part_rows)); }
  int64_t get_shared_key_index(int64_t kv_head, int64_t key) const {
    return first_shared_key + kv_head * sequence.keys.length + key;
  }
  int64_t get_row_index(int64_t kv_head, int64_t row) const { return first_row + kv_head * rows + row; }
};

struct BackwardItem {
  static constexpr int64_t kNone = -1;

  const BackwardPlan* plan;
  int64_t kv_head;
  Interval keys;
  Interval rows;
  Interval query_tiles;            // dense only: bounds the query tiles that attend to `keys`
  int64_t dq_predecessor = kNone;  // the item that adds to dQ before this one
  int64_t previous_part = kNone;   // the item that adds to dK and dV before this one
  bool is_last_part = true;
  int64_t dbias_predecessor = kNone;  // the previous item that adds to the same dbias entries
};

struct BackwardSchedule {
  static constexpr int64_t kMaxItemTiles = 2;

  BackwardSchedule(const AttentionProblem& problem, const View<4>& dbias);

  std::vector<BackwardPlan> plans;
  std::vector<BackwardItem> items;  // each depends only on earlier ones
  int64_t rows = 0;
  int64_t shared_keys = 0;
  int64_t multiply_adds = 0;
};

}  // namespace treadle::cpu
