#include "treadle/tensor.h"

#include <algorithm>
#include <format>
#include <functional>
#include <numeric>

namespace treadle {

Tensor::Tensor(const void* data, DType dtype, std::initializer_list<int64_t> shape,
               std::initializer_list<int64_t> strides)
    : data(const_cast<void*>(data)), dtype(dtype), rank(static_cast<int>(shape.size())) {
  if (rank > kMaxRank) {
    throw std::invalid_argument(
        std::format("Tensor: shape must have at most {} axes, but has {}", kMaxRank, rank));
  }
  if (strides.size() != 0 && strides.size() != shape.size()) {
    throw std::invalid_argument(
        std::format("Tensor: strides has {} entries, but shape has {} axes", strides.size(), rank));
  }
  std::ranges::copy(shape, this->shape.begin());
  uint64_t dense_stride = 1;  // unsigned, because it may overflow for a shape that every operator rejects
  for (int axis = rank - 1; axis >= 0; --axis) {
    this->strides[axis] = strides.size() == 0 ? static_cast<int64_t>(dense_stride) : strides.begin()[axis];
    dense_stride *= this->shape[axis];
  }
}

int64_t Tensor::elements() const {
  return *this ? std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies{}) : 0;
}

Tensor Tensor::transposed(int first_axis, int second_axis) const {
  if (std::min(first_axis, second_axis) < 0 || std::max(first_axis, second_axis) >= rank) {
    throw std::invalid_argument(
        std::format("Tensor::transposed: first_axis is {} and second_axis is {}, but both must be in [0, {})",
                    first_axis, second_axis, rank));
  }
  Tensor result = *this;
  std::swap(result.shape[first_axis], result.shape[second_axis]);
  std::swap(result.strides[first_axis], result.strides[second_axis]);
  return result;
}

}  // namespace treadle
