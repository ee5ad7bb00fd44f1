// AArch64 Advanced SIMD. The bf16 and dot-product instructions are inline assembly, so that one compilation
// supports processors with and without them. They run only where their compute type is selected.
#pragma once

#include <arm_neon.h>

#define TREADLE_LANES 4
#include "cpu/simd/vector.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kRegisters = 32;
#define TREADLE_HAS_BF16_PAIRS
#define TREADLE_HAS_INT8_QUADS
#define TREADLE_BF16_EXTENSION ".arch armv8.2-a+bf16\n"

TREADLE_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
TREADLE_INLINE Floats fused_multiply_add(Floats sum, Floats a, Floats b) { return vfmaq_f32(sum, a, b); }
TREADLE_INLINE Words widen_shorts(Shorts shorts) { return vmovl_u16(shorts); }
TREADLE_INLINE Ints widen_int8s(Int8s bytes) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bit_cast_vector<uint32_t>(bytes)))));
}
TREADLE_INLINE Halfwords widen_half_bytes(HalfBytes bytes) { return vmovl_s8(bytes); }
TREADLE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return vqtbl1q_s8(table, vreinterpretq_u8_s8(indices));
}
TREADLE_INLINE Shorts narrow_words(Words words) { return vmovn_u32(words); }
TREADLE_INLINE Floats convert_from_fp16(Shorts halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
TREADLE_INLINE Shorts convert_to_fp16(Floats floats) { return vreinterpret_u16_f16(vcvt_f16_f32(floats)); }

// sum + the dot product of the two bf16 values in each lane of a and b.
TREADLE_INLINE Floats dot_bf16_pairs(Floats sum, Floats a, Floats b) {
  asm(TREADLE_BF16_EXTENSION "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

// sum + the dot product of the four bytes in each lane of a and b. Both are signed, so neither needs an
// offset.
constexpr int kInt8QuadOffset = 0;
TREADLE_INLINE Ints dot_int8_quads(Ints sum, Bytes a, Bytes b) {
  asm(".arch armv8.2-a+dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

// The lanes of `low` and then those of `high`, rounded to bf16.
TREADLE_INLINE Floats round_to_bf16(Floats low, Floats high) {
  Floats rounded;
  asm(TREADLE_BF16_EXTENSION "bfcvtn %0.4h, %1.4s\nbfcvtn2 %0.8h, %2.4s"
      : "=&w"(rounded)
      : "w"(low), "w"(high));
  return rounded;
}

// Lane i holds first[i] and second[i], rounded to bf16.
TREADLE_INLINE Floats round_to_bf16_pairs(Floats first, Floats second) {
  const auto halves = bit_cast_vector<uint16x8_t>(round_to_bf16(first, second));
  return bit_cast_vector<Floats>(__builtin_shufflevector(halves, halves, 0, 4, 1, 5, 2, 6, 3, 7));
}

}  // namespace treadle::cpu::TREADLE_ISA
