// Expected tensor shapes, for argument checks and their error messages.
#pragma once

#include <algorithm>
#include <format>

#include "treadle/tensor.h"

namespace treadle {

// In a Shape, matches an axis of any size.
constexpr int64_t kAny = -1;

struct Shape {
  int rank = 0;
  std::array<int64_t, Tensor::kMaxRank> sizes{};

  Shape(std::initializer_list<int64_t> list) : rank(static_cast<int>(list.size())) {
    std::ranges::copy(list, sizes.begin());
  }
  explicit Shape(const Tensor& tensor) : rank(tensor.rank), sizes(tensor.shape) {}

  // Returns a copy in which `axis` has `size`. `axis` is negative: -1 is the last.
  Shape replace_size(int axis, int64_t size) const {
    Shape result = *this;
    result.sizes[rank + axis] = size;
    return result;
  }
  bool matches_tensor(const Tensor& tensor) const;
};

// Returns (B, H, S) for `rows` of shape (B, S, H, D), and (H, T) for (T, H, D).
Shape get_lse_shape(const Tensor& rows);

}  // namespace treadle

// Formats a Shape as "(2, any, 64)".
template <>
struct std::formatter<treadle::Shape> {
  static constexpr auto parse(std::format_parse_context& context) { return context.begin(); }
  static std::format_context::iterator format(const treadle::Shape& shape, std::format_context& context);
};
