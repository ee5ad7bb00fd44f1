// Quantization of bf16 rows to int16, and its error. gemm/quantizer.h documents the Quantizer entries.
// Each row's scale is a power of two, so an element of at least 128 times the scale is exact.
#pragma once

#include "cpu/compute/dither.h"
#include "cpu/gemm/quantizer.h"

namespace treadle::cpu::TREADLE_ISA {

// Limits in integer units, which keep every dot product below 2^31 even if each element rounds up.
constexpr float kMaxEntry = 32766;
constexpr float kMaxNorm = 46000;  // L2 norm of a query, a key, a row of A or a column of B
constexpr float kMaxValueEntry = 8191;
constexpr float kMaxProbabilitySum = 262000;  // of one query row in one KV tile

constexpr int64_t count_quantized_bytes(int64_t width) { return round_up(2 * width, kCacheLine); }

// Both arguments have kRoundingBias added, so their low 16 bits are the integers.
TREADLE_INLINE Words pack_integer_pairs(Floats even, Floats odd) {
  return (bit_cast_vector<Words>(even) & 0xffff) | (bit_cast_vector<Words>(odd) << 16);
}

Floats quantize_keys(const RowSet& source, const RowSet& destination);
Floats quantize_values(const RowSet& source, const RowSet& destination, int64_t first_key);
void quantize_queries(PackedB& packed, float* scales);

// Quantizes one K block of packed bf16 pairs in place. `scales` and `squares` receive each column's scale and
// squared norm.
void quantize_gemm_operand(PackedB& packed, float* scales, float* squares, int64_t first_k);

struct QuantizedRows {
  Floats scales;
  Floats squared_norms;
};
// The same for up to kLanes unpacked rows of bf16 or fp32, whose int16 rows go to `destination`.
QuantizedRows quantize_gemm_rows(const RowSet& source, const RowSet& destination, int64_t first_k);

GemmQuantizer* make_int16_gemm_quantizer(int64_t rows, int64_t columns, Scratch& scratch);

// The standard deviation of a dot product's error if no element is exact and both norms are kMaxNorm.
constexpr float estimate_dot_error(float scale, float other_scale) {
  constexpr float kErrorOfTwoOperands = 0.58F;  // sqrt(2 * kDitherVariance)
  return kErrorOfTwoOperands * kMaxNorm * scale * other_scale;
}

}  // namespace treadle::cpu::TREADLE_ISA
