// AVX-512 F, BW, DQ and VL. The VNNI and bf16 instructions are inline assembly, so that one compilation
// supports processors with and without them. Each runs only when its ComputeType is selected.
#pragma once

#include <immintrin.h>

#define TREADLE_LANES 16
#include "cpu/simd/vector.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kRegisters = 32;
#define TREADLE_HAS_BF16_PAIRS
#define TREADLE_HAS_INT16_PAIRS
#define TREADLE_HAS_INT8_PAIRS
#define TREADLE_HAS_INT8_QUADS
#define TREADLE_HAS_SCALEF
#define TREADLE_HAS_MASKS

TREADLE_INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
TREADLE_INLINE Floats fused_multiply_add(Floats sum, Floats a, Floats b) {
  return _mm512_fmadd_ps(a, b, sum);
}
TREADLE_INLINE Words widen_shorts(Shorts shorts) {
  return bit_cast_vector<Words>(_mm512_cvtepu16_epi32(bit_cast_vector<__m256i>(shorts)));
}
TREADLE_INLINE Ints widen_int8s(Int8s bytes) {
  return bit_cast_vector<Ints>(_mm512_cvtepi8_epi32(bit_cast_vector<__m128i>(bytes)));
}
TREADLE_INLINE Halfwords widen_half_bytes(HalfBytes bytes) {
  return bit_cast_vector<Halfwords>(_mm512_cvtepi8_epi16(bit_cast_vector<__m256i>(bytes)));
}
TREADLE_INLINE Bytes look_up_bytes(Bytes table, Bytes indices) {
  return bit_cast_vector<Bytes>(
      _mm512_shuffle_epi8(bit_cast_vector<__m512i>(table), bit_cast_vector<__m512i>(indices)));
}
TREADLE_INLINE Shorts narrow_words(Words words) {
  return bit_cast_vector<Shorts>(_mm512_cvtepi32_epi16(bit_cast_vector<__m512i>(words)));
}
TREADLE_INLINE Floats convert_from_fp16(Shorts halves) {
  return _mm512_cvtph_ps(bit_cast_vector<__m256i>(halves));
}
TREADLE_INLINE Shorts convert_to_fp16(Floats floats) {
  return bit_cast_vector<Shorts>(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

// Loads the first `bytes` of a vector, 0 < bytes < sizeof(Vector), and zeros the rest without accessing it.
template <typename Vector>
TREADLE_INLINE Vector load_prefix(const std::byte* address, int64_t bytes) {
  asm volatile("" ::"r"(*address));  // Zen's prefetchers follow a plain load, and not a masked one
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64)
    return bit_cast_vector<Vector>(_mm512_maskz_loadu_epi8(mask, address));
  else if constexpr (sizeof(Vector) == 32)
    return bit_cast_vector<Vector>(_mm256_maskz_loadu_epi8(mask, address));
  else
    return bit_cast_vector<Vector>(_mm_maskz_loadu_epi8(mask, address));
}

template <typename Vector>
TREADLE_INLINE void store_prefix(std::byte* address, int64_t bytes, Vector vector) {
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(Vector) == 64)
    _mm512_mask_storeu_epi8(address, mask, bit_cast_vector<__m512i>(vector));
  else if constexpr (sizeof(Vector) == 32)
    _mm256_mask_storeu_epi8(address, mask, bit_cast_vector<__m256i>(vector));
  else
    _mm_mask_storeu_epi8(address, mask, bit_cast_vector<__m128i>(vector));
}

// x - floor(x), which is 0 for an infinity.
TREADLE_INLINE Floats get_fraction(Floats x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

// value * 2^floor(x), or 0 where x is below `lowest`.
TREADLE_INLINE Floats scale_by_floor(Floats value, Floats x, float lowest) {
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(lowest), _CMP_NLT_UQ), value, x);
}

// sum + the dot product of the two bf16 values in each lane of a and b.
TREADLE_INLINE Floats dot_bf16_pairs(Floats sum, Floats a, Floats b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The same for int16 values and int32 sums, all held as the bits of floats.
TREADLE_INLINE Floats dot_int16_pairs(Floats sum, Floats a, Floats b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Without an accumulator, and without VNNI.
TREADLE_INLINE Ints multiply_int16_pairs(Halfwords a, Halfwords b) {
  return bit_cast_vector<Ints>(_mm512_madd_epi16(bit_cast_vector<__m512i>(a), bit_cast_vector<__m512i>(b)));
}

// sum + the dot product of the two unsigned bytes of a and the two signed bytes of b in each 16-bit lane.
template <typename Sums>
TREADLE_INLINE Sums dot_int8_pairs(Sums sum, Bytes a, Bytes b) {
  Sums product;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
  return sum;
}

// sum + the dot product of the four bytes in each lane of a and b. Those of a are unsigned, so a signed
// operand needs this offset.
constexpr int kInt8QuadOffset = 128;
TREADLE_INLINE Ints dot_int8_quads(Ints sum, Bytes a, Bytes b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The lanes of `low` and then those of `high`, rounded to bf16.
TREADLE_INLINE Floats round_to_bf16(Floats low, Floats high) {
  Floats rounded;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(rounded) : "v"(low), "v"(high));
  return rounded;
}

// Lane i holds first[i] and second[i], rounded to bf16.
TREADLE_INLINE Floats round_to_bf16_pairs(Floats first, Floats second) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const auto interleaving = bit_cast_vector<__m512i>(kLane | ((kLane + 16) << 16));
  return bit_cast_vector<Floats>(
      _mm512_permutexvar_epi16(interleaving, bit_cast_vector<__m512i>(round_to_bf16(first, second))));
}

}  // namespace treadle::cpu::TREADLE_ISA
