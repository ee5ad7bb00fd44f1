// Vector loads and stores of a row's raw elements, with any stride and a partial last vector.
#pragma once

#include "cpu/storage/row_set.h"

namespace treadle::cpu::TREADLE_ISA {

// Wraps an element type to promise a contiguous row and a full vector, which removes the bounds checks.
template <typename Element>
struct Unchecked {};

template <typename Element>
struct Access {
  using Type = Element;
  static constexpr bool kIsUnchecked = false;
};
template <typename Element>
struct Access<Unchecked<Element>> {
  using Type = Element;
  static constexpr bool kIsUnchecked = true;
};

// Copies `count` elements of `Size` bytes. The strides are in bytes.
template <int64_t Size>
__attribute__((noinline)) void copy_elements(const std::byte* from, int64_t from_stride, int64_t count,
                                             std::byte* to, int64_t to_stride) {
  for (int64_t i = 0; i < count; ++i) __builtin_memcpy(to + i * to_stride, from + i * from_stride, Size);
}

// Loads one Vector of raw elements from index `first`. Those at or past `width` are zero.
template <typename Vector, typename Element>
TREADLE_INLINE Vector load_raw(Row row, int64_t first, int64_t width) {
  constexpr int64_t kSize = sizeof(typename Access<Element>::Type);
  if constexpr (Access<Element>::kIsUnchecked) return load_as<Vector>(row.data + first * kSize);
  constexpr int64_t kCount = sizeof(Vector) / kSize;
  const int64_t count = width - first;
  if (row.stride == kSize) [[likely]] {
    if (count >= kCount) [[likely]]
      return load_as<Vector>(row.data + first * kSize);
#ifdef TREADLE_HAS_MASKS
    return count > 0 ? load_prefix<Vector>(row.data + first * kSize, count * kSize) : Vector{};
#endif
  }
  std::array<std::byte, sizeof(Vector)> bytes{};
  copy_elements<kSize>(row.offset_by(first).data, row.stride, std::min(count, kCount), bytes.data(), kSize);
  return load_as<Vector>(bytes.data());
}

// Stores kLanes raw elements at index `first`. Those at or past `width` are not written.
template <typename Element, typename Vector>
TREADLE_INLINE void store_raw(Row row, int64_t first, int64_t width, Vector stored) {
  constexpr int64_t kSize = sizeof(typename Access<Element>::Type);
  if constexpr (Access<Element>::kIsUnchecked) return store_as(row.data + first * kSize, stored);
  const int64_t count = width - first;
  if (row.stride == kSize) [[likely]] {
    if (count >= kLanes) [[likely]]
      return store_as(row.data + first * kSize, stored);
#ifdef TREADLE_HAS_MASKS
    return store_prefix(row.data + first * kSize, count * kSize, stored);
#endif
  }
  const auto bytes = bit_cast_vector<std::array<std::byte, sizeof(stored)>>(stored);
  copy_elements<kSize>(bytes.data(), kSize, std::min<int64_t>(count, kLanes), row.offset_by(first).data,
                       row.stride);
}

}  // namespace treadle::cpu::TREADLE_ISA
