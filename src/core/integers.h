// Integer helpers for tiling.
#pragma once

#include <algorithm>
#include <cstdint>

namespace treadle {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }
constexpr int64_t round_down(int64_t value, int64_t multiple) { return value / multiple * multiple; }

// The half-open range [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr bool empty() const { return end <= begin; }
  constexpr int64_t size() const { return empty() ? 0 : end - begin; }
  constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
  constexpr bool contains(Interval other) const { return begin <= other.begin && other.end <= end; }
  constexpr Interval intersect(Interval other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // Returns the bounding interval of both.
  constexpr Interval extend_to(Interval other) const {
    if (empty()) return other;
    return other.empty() ? *this : Interval{std::min(begin, other.begin), std::max(end, other.end)};
  }
  // Returns tile `index` of this interval, for tiles of `length`. The last may be partial.
  constexpr Interval get_tile(int64_t index, int64_t length) const {
    return intersect({begin + index * length, begin + (index + 1) * length});
  }
};

}  // namespace treadle
