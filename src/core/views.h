// Validated tensors as kernels address them.
#pragma once

#include <algorithm>
#include <array>

#include "core/elements.h"

namespace treadle {

// A pointer to strided elements along the last axis of a tensor.
struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;  // in bytes

  TREADLE_HOST_DEVICE bool is_contiguous() const { return stride == size_of(dtype); }
  TREADLE_HOST_DEVICE Row offset_by(int64_t index) const { return {data + index * stride, dtype, stride}; }
  TREADLE_HOST_DEVICE float get(int64_t index) const { return read_float(data + index * stride, dtype); }
  TREADLE_HOST_DEVICE void set(int64_t index, float value) const {
    write_float(data + index * stride, dtype, value);
  }
  TREADLE_HOST_DEVICE bool is_true(int64_t index) const { return data[index * stride] != std::byte{0}; }
  TREADLE_HOST_DEVICE int64_t get_integer(int64_t index) const {
    const std::byte* address = data + index * stride;
    return dtype == DType::kInt32 ? read<int32_t>(address) : read<int64_t>(address);
  }
  TREADLE_HOST_DEVICE void set_integer(int64_t index, int64_t value) const {
    std::byte* address = data + index * stride;
    dtype == DType::kInt32 ? write(address, static_cast<int32_t>(value)) : write(address, value);
  }
};

// A tensor with exactly `Rank` axes and strides in bytes. Missing leading axes are added, and an axis of
// size 1 broadcasts. So a packed tensor is a dense one whose sequences all lie in one batch entry.
template <int Rank>
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  bool present = false;
  std::array<int64_t, Rank> shape{};
  std::array<int64_t, Rank> strides{};

  View() = default;
  explicit View(const Tensor& tensor)
      : data(static_cast<std::byte*>(tensor.data)), dtype(tensor.dtype), present(tensor) {
    if (!present) return;
    const int missing = Rank - tensor.rank;
    const bool is_empty = tensor.elements() == 0;  // its data may be null, which takes no offset
    for (int axis = 0; axis < Rank; ++axis) {
      shape[axis] = axis < missing ? 1 : tensor.shape[axis - missing];
      strides[axis] = is_empty || shape[axis] == 1 ? 0 : tensor.strides[axis - missing] * size_of(dtype);
    }
  }

  TREADLE_HOST_DEVICE explicit operator bool() const { return present; }
  TREADLE_HOST_DEVICE int64_t get_width() const { return shape[Rank - 1]; }

  template <typename... Indices>
  TREADLE_HOST_DEVICE Row get_row(Indices... indices) const {
    static_assert(sizeof...(Indices) == Rank - 1);
    std::byte* address = data;
    [[maybe_unused]] int axis = 0;
    ((address += indices * strides[axis++]), ...);
    return {address, dtype, strides[Rank - 1]};
  }

  View transposed(int first_axis, int second_axis) const {
    View result = *this;
    std::swap(result.shape[first_axis], result.shape[second_axis]);
    std::swap(result.strides[first_axis], result.strides[second_axis]);
    return result;
  }
};

template <int Rank, int Fewer>
View<Rank> prepend_unit_axes(const View<Fewer>& view) {
  View<Rank> result;
  if (!view) return result;
  result.data = view.data;
  result.dtype = view.dtype;
  result.present = true;
  result.shape.fill(1);
  std::ranges::copy(view.shape, result.shape.end() - Fewer);
  std::ranges::copy(view.strides, result.strides.end() - Fewer);
  return result;
}

// (batch, token, head, channel), or (page, slot, head, channel).
using TokenView = View<4>;

inline Tensor append_unit_axis(Tensor tensor) {
  if (tensor) tensor.shape[tensor.rank++] = 1;
  return tensor;
}

// Views per-row statistics, stored as (batch, head, token, statistic), in the axis order of a TokenView.
inline TokenView make_stats_view(const Tensor& stats) { return TokenView(stats).transposed(1, 2); }
inline TokenView make_lse_view(const Tensor& lse) { return make_stats_view(append_unit_axis(lse)); }

}  // namespace treadle
