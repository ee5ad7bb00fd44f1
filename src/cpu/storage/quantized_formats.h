// The storage formats of 8-bit elements. They convert elements without their block scales, which the caller
// applies.
#pragma once

#include "core/quantized_elements.h"
#include "cpu/simd/math.h"
#include "cpu/storage/formats.h"

namespace treadle::cpu::TREADLE_ISA {

template <>
struct StorageFormat<Int8> : ElementwiseFormat<Int8> {
  using Raw = Int8s;
  static constexpr DType kDType = DType::kInt8;

  static TREADLE_INLINE Floats to_floats(Raw raw) {
    return __builtin_convertvector(widen_int8s(raw), Floats);
  }
  // Matches Int8::round.
  static TREADLE_INLINE Raw from_floats(Floats value) {
    const Floats above_min = value >= -Int8::kMax ? value : (value < 0 ? splat(-Int8::kMax) : Floats{});
    const Floats clamped = above_min > Int8::kMax ? splat(Int8::kMax) : above_min;
    return __builtin_convertvector(bit_cast_vector<Ints>(clamped + kRoundingBias), Raw);
  }
};

template <>
struct StorageFormat<Float8> : ElementwiseFormat<Float8> {
  using Raw = Int8s;
  static constexpr DType kDType = DType::kFloat8E4M3;
  // An element is this times the fp16 that has its sign, exponent and mantissa fields.
  static constexpr float kFloat16Factor = 256;

  // Returns 2 * kLanes elements, divided by kFloat16Factor.
  static TREADLE_INLINE std::array<Floats, 2> to_reduced_floats(HalfBytes raw) {
    const Halfwords shifted = widen_half_bytes(raw) * 128;
    // Bit 14 is a copy of the sign. This clears it, or sets it if the increment carries, as it does for NaN.
    const Halfwords halves = shifted ^ ((shifted + 0x80) & 0x4000);
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      return std::array{
          convert_from_fp16(bit_cast_vector<Shorts>(__builtin_shufflevector(halves, halves, Lane...))),
          convert_from_fp16(
              bit_cast_vector<Shorts>(__builtin_shufflevector(halves, halves, (kLanes + Lane)...)))};
    }(std::make_integer_sequence<int, kLanes>{});
  }
  static TREADLE_INLINE Floats to_floats(Raw raw) {
    return to_reduced_floats(bit_cast_vector<HalfBytes>(std::array{raw, Raw{}}))[0] * kFloat16Factor;
  }
  // Matches Float8::round.
  static TREADLE_INLINE Raw from_floats(Floats value) {
    const auto bits = bit_cast_vector<Words>(value);
    const auto unclamped = bit_cast_vector<Floats>(bits & 0x7fffffff);
    const Floats magnitude = unclamped < Float8::kMax ? unclamped : splat(Float8::kMax);
    const Words rebiased = bit_cast_vector<Words>(magnitude) - (120U << 23);
    const Words codes = magnitude < 0x1p-6F ? bit_cast_vector<Words>(magnitude + 0x1p14F)
                                            : (rebiased + 0x7ffff + ((rebiased >> 20) & 1)) >> 20;
    return __builtin_convertvector(unclamped <= kInfinity ? codes | ((bits >> 24) & 0x80) : Words{} + 0x7f,
                                   Raw);
  }
};

using ByteFormats = FormatList<Int8, Float8>;
// The formats of the elements of a KV cache.
using CacheFormats = WritableFormats::Append<Int8, Float8>;

}  // namespace treadle::cpu::TREADLE_ISA
