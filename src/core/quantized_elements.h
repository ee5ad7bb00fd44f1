// The 8-bit and 4-bit element types, and the rule that selects a block's scale. Each `round` is to nearest
// even, and saturates.
#pragma once

#include <algorithm>
#include <cfloat>

#include "core/elements.h"

namespace treadle {

constexpr int64_t kMxfp4BlockColumns = 32;
constexpr int64_t kActivationBlockColumns = 32;  // of ActivationFormat::kInt8

struct Int8 {
  static constexpr float kMax = 127;

  int8_t bits;

  // NaN gives 0.
  TREADLE_HOST_DEVICE static Int8 round(float value) {
    return {static_cast<int8_t>(std::isnan(value) ? 0 : std::rint(std::fmin(std::fmax(value, -kMax), kMax)))};
  }
  TREADLE_HOST_DEVICE explicit operator float() const { return bits; }
};

// E4M3, with NaN and without infinities.
struct Float8 {
  static constexpr float kMax = 448;

  uint8_t bits;

  TREADLE_HOST_DEVICE static Float8 round(float value) {
    if (std::isnan(value)) return {0x7f};
    const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 24) & 0x80;
    const float magnitude = std::fmin(std::fabs(value), kMax);
    // Floats from 2^14 up are 2^-9 apart, as the subnormals are, so this addition does the rounding.
    if (magnitude < 0x1p-6F)
      return {static_cast<uint8_t>(sign | std::bit_cast<uint32_t>(magnitude + 0x1p14F))};
    const uint32_t rebiased = std::bit_cast<uint32_t>(magnitude) - (120U << 23);
    return {static_cast<uint8_t>(sign | (rebiased + 0x7ffff + ((rebiased >> 20) & 1)) >> 20)};
  }
  TREADLE_HOST_DEVICE explicit operator float() const {
    const uint32_t code = bits & 0x7fU;
    if (code == 0x7f) return std::numeric_limits<float>::quiet_NaN();
    const float magnitude =
        code < 8 ? static_cast<float>(code) * 0x1p-9F : std::bit_cast<float>((code << 20) + (120U << 23));
    return (bits & 0x80) != 0 ? -magnitude : magnitude;
  }
};

// E2M1, in the low nibble. Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 is the sign.
struct Float4 {
  uint8_t bits;

  // NaN gives a zero.
  TREADLE_HOST_DEVICE static Float4 round(float value) {
    const float magnitude = std::fabs(value);
    const int code = (magnitude > 0.25F) + (magnitude >= 0.75F) + (magnitude > 1.25F) + (magnitude >= 1.75F) +
                     (magnitude > 2.5F) + (magnitude >= 3.5F) + (magnitude > 5.0F);
    return {static_cast<uint8_t>(code | ((std::bit_cast<uint32_t>(value) >> 28) & 8))};
  }
  TREADLE_HOST_DEVICE explicit operator float() const {
    const float magnitude = 0.5F * static_cast<float>((0xc8643210U >> (4 * (bits & 7))) & 15);
    return (bits & 8) != 0 ? -magnitude : magnitude;
  }
};

// The scale 2^(bits - 127). 255 is NaN.
struct E8M0 {
  uint8_t bits;

  // Returns the smallest scale that is at least `value`, which is non-negative or NaN.
  TREADLE_HOST_DEVICE static E8M0 round_up(float value) {
    if (value <= 0x1p-127F) return {0};
    return {
        static_cast<uint8_t>(value <= 0x1p127F ? (std::bit_cast<uint32_t>(value) + 0x7fffff) >> 23 : 255)};
  }
  TREADLE_HOST_DEVICE explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 23 | (bits == 0 || bits == 255 ? 0x400000 : 0));
  }
};

// Returns the scale of a block of `data_dtype` whose largest magnitude is `max_abs`, which must be infinite
// or NaN if any element is. An E8M0 tensor stores E8M0::round_up of it.
TREADLE_HOST_DEVICE float select_scale(float max_abs, DType data_dtype) {
  if (!(max_abs <= FLT_MAX)) return std::numeric_limits<float>::quiet_NaN();
  if (data_dtype == DType::kUInt8) {
    const uint32_t exponent = std::bit_cast<uint32_t>(max_abs) >> 23;
    return static_cast<float>(E8M0{static_cast<uint8_t>(exponent < 2 ? 0 : exponent - 2)});
  }
  const float max_code = data_dtype == DType::kInt8 ? Int8::kMax : Float8::kMax;
  return max_abs == 0 ? 0 : std::fmax(max_abs / max_code, FLT_MIN);
}

// Returns the number by which the elements of a block with `scale` are divided.
TREADLE_HOST_DEVICE float get_divisor(float scale) { return scale == 0 ? 1 : scale; }

TREADLE_HOST_DEVICE float read_scale(const std::byte* address, DType dtype) {
  return dtype == DType::kFloat32 ? read<float>(address) : static_cast<float>(read<E8M0>(address));
}

}  // namespace treadle
