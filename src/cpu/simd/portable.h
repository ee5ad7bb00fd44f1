// Any processor: the compiler lowers these vectors to whatever the baseline offers.
#pragma once

#define TREADLE_LANES 4
#include "cpu/simd/vector.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kRegisters = 16;

TREADLE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
TREADLE_INLINE Floats fused_multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }
TREADLE_INLINE Words widen_shorts(Shorts shorts) { return __builtin_convertvector(shorts, Words); }
TREADLE_INLINE Ints widen_int8s(Int8s bytes) { return __builtin_convertvector(bytes, Ints); }
TREADLE_INLINE Halfwords widen_half_bytes(HalfBytes bytes) {
  return __builtin_convertvector(bytes, Halfwords);
}
// Byte i of the result is the byte at indices[i], from 0 to 15, within its own 128-bit lane of `table`. A
// negative index gives 0.
__attribute__((noinline)) inline Bytes look_up_bytes(Bytes table, Bytes indices) {
  Bytes result{};
  for (int i = 0; i < 4 * kLanes; ++i)
    result[i] = indices[i] < 0 ? int8_t{0} : table[i / 16 * 16 + indices[i]];
  return result;
}
TREADLE_INLINE Shorts narrow_words(Words words) { return __builtin_convertvector(words, Shorts); }

// Out of line, because its scalar code in every unrolled kernel would dominate the build time.
__attribute__((noinline)) inline Floats convert_from_fp16(Shorts halves) {
  Floats floats{};
  for (int lane = 0; lane < kLanes; ++lane) floats[lane] = static_cast<float>(Float16{halves[lane]});
  return floats;
}

inline Shorts convert_to_fp16(Floats floats) {
  Shorts halves{};
  for (int lane = 0; lane < kLanes; ++lane) halves[lane] = Float16::round(floats[lane]).bits;
  return halves;
}

}  // namespace treadle::cpu::TREADLE_ISA
