// Vector exponentials, and the functions built on them.
#pragma once

#include <numbers>

#include "cpu/simd/simd.h"

namespace treadle::cpu::TREADLE_ISA {

// Adding this rounds a float below 2^22 in magnitude to an integer, held in the low mantissa bits of the sum.
constexpr float kRoundingBias = 0x1.8p23F;

#ifndef TREADLE_HAS_SCALEF
// floor(x) + kRoundingBias; an integer x may give one less, and so a fraction of 1.
TREADLE_INLINE Floats floor_with_bias(Floats x) { return (x - 0.5F) + kRoundingBias; }
TREADLE_INLINE Floats get_fraction(Floats x) { return x - (floor_with_bias(x) - kRoundingBias); }
TREADLE_INLINE Floats scale_by_floor(Floats value, Floats x, float lowest) {
  const auto power = bit_cast_vector<Floats>((bit_cast_vector<Words>(floor_with_bias(x)) + 127) << 23);
  return x < lowest ? Floats{} : value * power;
}
#endif

// e^x for x <= 0. It is exactly 1 at 0, passes NaN on, and gives 0 rather than a slow subnormal.
// The minimax polynomials for 2^f on [0, 1] are within 9e-8, or 9e-5 for a result that becomes bf16.
template <bool ForBFloat16 = false>
TREADLE_INLINE Floats exp(Floats x) {
  x *= std::numbers::log2e_v<float>;
  const Floats f = get_fraction(x);
  Floats series;
  if constexpr (ForBFloat16) {
    series = (0.0770671024F * f + 0.227644925F) * f + 0.695116802F;
  } else {
    series =
        (((0.00186713103F * f + 0.00901702829F) * f + 0.0557999146F) * f + 0.24016445F) * f + 0.693151312F;
  }
  return scale_by_floor(series * f + 1, x, -125);
}

TREADLE_INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp(-abs(x));
  return (x < 0 ? decay : splat(1)) / (1 + decay);
}

// Near 0, where 1 - e^-2|x| would cancel, this is Lambert's continued fraction.
TREADLE_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats decay = exp(-2 * max(x, -x));
  const Ints is_small = square < 0.5F;
  const Floats numerator = is_small ? x * ((square + 105) * square + 945) : (x < 0 ? decay - 1 : 1 - decay);
  const Floats denominator = is_small ? (15 * square + 420) * square + 945 : 1 + decay;
  return numerator / denominator;
}

}  // namespace treadle::cpu::TREADLE_ISA
