#include "core/attention_problem.h"

#include <algorithm>

namespace treadle {

VisibleKeys::VisibleKeys(const AttentionProblem& problem, const Sequence& sequence)
    : key_range_(problem.mask.get_key_range(sequence, Interval{0, sequence.queries.length})) {
  if (key_range_.empty() || !(problem.mask.key_range || problem.key_mask)) return;
  flags_.assign(key_range_.end, problem.mask.key_range ? 0 : 1);
  if (problem.mask.key_range) mark_ranges(problem.mask, sequence);
  if (problem.key_mask) {
    const Row key_mask = problem.key_mask.get_row(sequence.batch).offset_by(sequence.keys.start);
    for (int64_t key = key_range_.begin; key < key_range_.end; ++key)
      flags_[key] &= key_mask.is_true(key) ? 1 : 0;
  }
  while (!key_range_.empty() && flags_[key_range_.begin] == 0) ++key_range_.begin;
  while (!key_range_.empty() && flags_[key_range_.end - 1] == 0) --key_range_.end;
  if (std::find(flags_.begin() + key_range_.begin, flags_.begin() + key_range_.end, 0) ==
      flags_.begin() + key_range_.end) {
    flags_.clear();
  }
}

void VisibleKeys::mark_ranges(const AttentionMask& mask, const Sequence& sequence) {
  std::vector<int64_t> max_end(key_range_.end, 0);  // of the ranges that begin at each key
  for (int64_t query = 0; query < sequence.queries.length; ++query) {
    const Interval keys = mask.get_key_range(sequence, query);
    max_end[keys.begin] = std::max(max_end[keys.begin], keys.end);
  }
  int64_t covered_end = 0;
  for (int64_t key = key_range_.begin; key < key_range_.end; ++key) {
    covered_end = std::max(covered_end, max_end[key]);
    flags_[key] = key < covered_end ? 1 : 0;
  }
}

bool VisibleKeys::contains_any(Interval keys) const {
  keys = keys.intersect(key_range_);
  if (keys.empty() || flags_.empty()) return !keys.empty();
  return std::find(flags_.begin() + keys.begin, flags_.begin() + keys.end, 1) != flags_.begin() + keys.end;
}

SelectedKeys SelectedKeys::from_indices(const AttentionProblem& problem, const Sequence& sequence,
                                        int64_t query, int64_t group, int64_t* storage) {
  const int64_t visible = problem.mask.get_key_range(sequence, query).end;
  const Interval candidates{0, ceil_div(visible, problem.block_size)};
  const Row list = problem.block_indices.get_row(sequence.batch, sequence.queries.start + query, group);
  int64_t* end = storage;
  for (int64_t i = 0; i < problem.block_indices.get_width(); ++i) {
    if (candidates.contains(list.get_integer(i))) *end++ = list.get_integer(i);
  }
  if (end == storage) return {};
  std::sort(storage, end);
  end = std::unique(storage, end);
  const int64_t in_last_block = Interval{0, visible}.get_tile(end[-1], problem.block_size).size();
  return {{storage, end}, (end - storage - 1) * problem.block_size + in_last_block};
}

}  // namespace treadle
