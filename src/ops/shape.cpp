#include "ops/shape.h"

#include <ranges>

namespace treadle {

bool Shape::matches_tensor(const Tensor& tensor) const {
  return tensor.rank == rank &&
         std::equal(sizes.begin(), sizes.begin() + rank, tensor.shape.begin(),
                    [](int64_t expected, int64_t size) { return expected == kAny || expected == size; });
}

Shape get_lse_shape(const Tensor& rows) {
  return rows.rank == 3 ? Shape{rows.size(1), rows.size(0)} : Shape{rows.size(0), rows.size(2), rows.size(1)};
}

}  // namespace treadle

std::format_context::iterator std::formatter<treadle::Shape>::format(const treadle::Shape& shape,
                                                                     std::format_context& context) {
  const auto format_size = [](int64_t size) { return size == treadle::kAny ? "any" : std::to_string(size); };
  // ":n" omits the range's brackets, and ":s" the quotes around each element.
  return std::format_to(
      context.out(), "({:n:s})",
      shape.sizes | std::views::take(std::max(shape.rank, 0)) | std::views::transform(format_size));
}
