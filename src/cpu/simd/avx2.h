// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 8
#include "cpu/simd/vector.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kRegisters = 16;
#define TREADLE_HAS_INT16_PAIRS
#define TREADLE_HAS_INT8_PAIRS

TREADLE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TREADLE_INLINE Floats fused_multiply_add(Floats sum, Floats a, Floats b) {
  return _mm256_fmadd_ps(a, b, sum);
}
TREADLE_INLINE Words widen_shorts(Shorts shorts) {
  return bit_cast_vector<Words>(_mm256_cvtepu16_epi32(bit_cast_vector<__m128i>(shorts)));
}
TREADLE_INLINE Ints widen_int8s(Int8s bytes) {
  return bit_cast_vector<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast_vector<int64_t>(bytes))));
}
TREADLE_INLINE Halfwords widen_half_bytes(HalfBytes bytes) {
  return bit_cast_vector<Halfwords>(_mm256_cvtepi8_epi16(bit_cast_vector<__m128i>(bytes)));
}
TREADLE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return bit_cast_vector<Bytes>(
      _mm256_shuffle_epi8(bit_cast_vector<__m256i>(table), bit_cast_vector<__m256i>(indices)));
}
TREADLE_INLINE Shorts narrow_words(Words words) {
  const auto both = bit_cast_vector<__m256i>(words);
  return bit_cast_vector<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
TREADLE_INLINE Floats convert_from_fp16(Shorts halves) {
  return _mm256_cvtph_ps(bit_cast_vector<__m128i>(halves));
}
TREADLE_INLINE Shorts convert_to_fp16(Floats floats) {
  return bit_cast_vector<Shorts>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

// A single asm statement, so that the compiler cannot keep several products live and spill the accumulators.
TREADLE_INLINE Floats dot_int16_pairs(Floats sum, Floats a, Floats b) {
  Floats product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
  return sum;
}

// sum + the dot product of the two unsigned bytes of a and the two signed bytes of b in each 16-bit lane.
template <typename Sums>
TREADLE_INLINE Sums dot_int8_pairs(Sums sum, Bytes a, Bytes b) {
  Sums product;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "xm"(b));
  return sum;
}

// Without an accumulator: the dot product of the two int16 values in each lane of a and b.
TREADLE_INLINE Ints multiply_int16_pairs(Halfwords a, Halfwords b) {
  return bit_cast_vector<Ints>(_mm256_madd_epi16(bit_cast_vector<__m256i>(a), bit_cast_vector<__m256i>(b)));
}

}  // namespace treadle::cpu::TREADLE_ISA
