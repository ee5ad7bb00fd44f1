// The 16-bit element types, and single elements of a dtype known only at run time.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

#include "core/host_device.h"
#include "treadle/tensor.h"

namespace treadle {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct BFloat16 {
  uint16_t bits;

  TREADLE_HOST_DEVICE static BFloat16 round(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7fc0 : nearest_even)};
  }
  TREADLE_HOST_DEVICE explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  TREADLE_HOST_DEVICE static Float16 round(float value) {
    const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
    return {static_cast<uint16_t>(sign | round_magnitude(std::fabs(value)))};
  }
  TREADLE_HOST_DEVICE explicit operator float() const {
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const bool is_finite = (bits & 0x7c00) != 0x7c00;
    const float magnitude =
        is_finite ? std::bit_cast<float>(shifted) * 0x1p112F : std::bit_cast<float>(shifted | 0x7f800000);
    return (bits & 0x8000) != 0 ? -magnitude : magnitude;
  }

 private:
  TREADLE_HOST_DEVICE static uint32_t round_magnitude(float magnitude) {
    if (std::isnan(magnitude)) return 0x7e00;
    if (magnitude >= 65520.0F) return 0x7c00;
    // Floats from 0.5 up are 2^-24 apart, as fp16's subnormals are, so this addition does the rounding.
    if (magnitude < 0x1p-14F) return std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff;
    const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
    return (rebiased + 0xfff + ((rebiased >> 13) & 1)) >> 13;
  }
};

// A GPU copies bytes one by one, unless it is told that they are aligned.
template <typename T>
TREADLE_HOST_DEVICE T read(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
#endif
}

template <typename T>
TREADLE_HOST_DEVICE void write(void* address, const T& value) {
#ifdef __CUDA_ARCH__
  *static_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof(T));
#endif
}

// A bool reads as the bias that it stands for: 0 to keep a key and -inf to mask it.
TREADLE_HOST_DEVICE float read_float(const std::byte* address, DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return static_cast<float>(read<BFloat16>(address));
    case DType::kFloat16:
      return static_cast<float>(read<Float16>(address));
    case DType::kFloat64:
      return static_cast<float>(read<double>(address));
    case DType::kBool:
      return *address != std::byte{0} ? 0.0F : -kInfinity;
    default:
      return read<float>(address);
  }
}

TREADLE_HOST_DEVICE void write_float(std::byte* address, DType dtype, float value) {
  switch (dtype) {
    case DType::kBFloat16:
      return write(address, BFloat16::round(value));
    case DType::kFloat16:
      return write(address, Float16::round(value));
    case DType::kFloat64:
      return write<double>(address, value);
    case DType::kInt32:
      return write(address, static_cast<int32_t>(value));
    default:
      return write(address, value);
  }
}

}  // namespace treadle
