// The masks that leave each query one interval of visible keys: causal, window, key_range and NSA's
// compressed mask.
#pragma once

#include "core/sequences.h"

namespace treadle {

// One sequence of an attention problem.
struct Sequence {
  int64_t batch = 0;
  Extent queries;
  Extent keys;
  int64_t first_position = 0;  // of query 0, on the keys' axis
};

struct AttentionMask {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;

  // The window, in positions before and after the query. A causal mask has right = 0.
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  // Key j stands for positions [j * key_stride, j * key_stride + key_span), and is visible once all of them
  // are.
  int64_t key_stride = 1;
  int64_t key_span = 1;
  View<3> key_range;

  // Returns the visible keys of `query`, or {0, 0}. Both count within the sequence.
  TREADLE_HOST_DEVICE Interval get_key_range(const Sequence& sequence, int64_t query) const {
    const int64_t position = sequence.first_position + query;
    const int64_t last_start = position + right - (key_span - 1);
    const int64_t end = key_stride == 1 ? last_start + 1 : (last_start + key_stride) / key_stride;
    Interval keys = Interval{position - left, end}.intersect({0, sequence.keys.length});
    if (key_range) {
      const Row range = key_range.get_row(sequence.batch, sequence.queries.start + query);
      keys = keys.intersect({range.get_integer(0), range.get_integer(1)});
    }
    return keys.empty() ? Interval{} : keys;
  }

  // Returns the queries to which at least one of `keys` is visible, ignoring key_range.
  TREADLE_HOST_DEVICE Interval get_query_range(const Sequence& sequence, Interval keys) const {
    const int64_t first = keys.begin * key_stride + (key_span - 1) - right - sequence.first_position;
    return Interval{first, keys.end + left - sequence.first_position}.intersect({0, sequence.queries.length});
  }

  // Returns the smallest key interval that contains the visible keys of every query in `queries`.
  TREADLE_HOST_DEVICE Interval get_key_range(const Sequence& sequence, Interval queries) const {
    if (queries.empty()) return {};
    const Interval first = get_key_range(sequence, queries.begin);
    const Interval last = get_key_range(sequence, queries.end - 1);
    if (!key_range && !first.empty() && !last.empty())
      return first.extend_to(last);  // both ends are monotonic
    Interval keys;
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      keys = keys.extend_to(get_key_range(sequence, query));
    }
    return keys;
  }
};

}  // namespace treadle
