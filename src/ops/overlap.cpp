#include "ops/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "core/integers.h"

namespace treadle {
namespace {

// Maps each absolute stride in bytes, in descending order, to its maximum index. Axes of equal stride are
// merged, and the bytes of an element form an axis of stride 1.
using MaxIndexByStride = std::map<int64_t, int64_t, std::greater<>>;

Interval get_byte_range(const Tensor& tensor) {
  const auto start = reinterpret_cast<int64_t>(tensor.data);
  Interval bytes{start, start + size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t span = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    (span < 0 ? bytes.begin : bytes.end) += span;
  }
  return bytes;
}

void add_axes(const Tensor& tensor, MaxIndexByStride& axes) {
  axes[1] += size_of(tensor.dtype) - 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] != 0)
      axes[std::abs(tensor.strides[axis]) * size_of(tensor.dtype)] += tensor.shape[axis] - 1;
  }
}

// Returns whether sum(index * stride) == distance has a solution over `axis` and the axes after it, whose
// maximum offset is `span`. Returns true once `iteration_budget` is exhausted.
bool has_offset(MaxIndexByStride::const_iterator axis, int64_t span, int64_t distance,
                int64_t& iteration_budget) {
  if (span == 0 || --iteration_budget < 0) return distance == 0 || iteration_budget < 0;
  const auto [stride, max_index] = *axis;
  const int64_t remaining_span = span - stride * max_index;
  const int64_t min_index = ceil_div(std::max<int64_t>(0, distance - remaining_span), stride);
  for (int64_t index = min_index; index <= std::min(max_index, distance / stride); ++index) {
    if (has_offset(std::next(axis), remaining_span, distance - index * stride, iteration_budget)) return true;
  }
  return false;
}

}  // namespace

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (!a || a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis] || (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]))
      return false;
  }
  return true;
}

// A shared byte satisfies first_byte(a) + offset_a == last_byte(b) - offset_b. So offset_a + offset_b, an
// offset over the axes of both tensors, must equal last_byte(b) - first_byte(a).
bool has_overlap(const Tensor& a, const Tensor& b) {
  if (!a || !b) return false;
  const Interval first = get_byte_range(a);
  const Interval second = get_byte_range(b);
  if (first.intersect(second).empty() || a.elements() == 0 || b.elements() == 0) return false;
  MaxIndexByStride axes;
  add_axes(a, axes);
  add_axes(b, axes);
  int64_t iteration_budget = 1 << 16;
  return has_offset(axes.begin(), first.size() + second.size() - 2, second.end - 1 - first.begin,
                    iteration_budget);
}

// There is no overlap if each stride exceeds the span of the other axes whose strides are not larger.
bool has_internal_overlap(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t inner_span = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const int64_t other_stride = std::abs(tensor.strides[other]);
      if (other != axis && other_stride <= stride) inner_span += other_stride * (tensor.shape[other] - 1);
    }
    if (tensor.shape[axis] > 1 && stride <= inner_span) return true;
  }
  return false;
}

}  // namespace treadle
