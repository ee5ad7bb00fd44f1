// The part of the microkernel interface that only quantized compute types implement.
//
// A scale is the value of one integer unit. A zero row has the scale 0. A row that the integers cannot
// represent accurately has an infinite scale, which sends its tiles to the fallback compute type.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

struct Int8GemvKernels;

// Quantizes the operands of one block of a GEMM, and estimates the error of its results. It lives in a
// Scratch, and is never destroyed.
class GemmQuantizer {
 public:
  // Starts a block.
  virtual void clear() = 0;
  // Each quantizes one packed K block in place, sets its column_scales, and adds to the error estimate.
  // `a` is transpose(A), packed as an operand B, from row `first_row` of the block.
  virtual void quantize_rows(PackedB& a, int64_t first_row, int64_t first_k) = 0;
  virtual void quantize_columns(PackedB& b, int64_t first_k) = 0;
  // Whether the estimated error of a tile of at most kPanelColumns x kPanelColumns is within tolerance.
  // `results` holds alpha * (A @ B) plus any addend, with `stride` floats per row.
  virtual bool accepts(const float* results, int64_t stride, Interval rows, Interval columns,
                       float alpha) const = 0;

 protected:
  ~GemmQuantizer() = default;
};

struct Quantizer {
  // Whether `gemm` is large enough to amortize quantization, and its output coarse enough to cover the error.
  bool (*supports_gemm)(const BatchedGemm& gemm);
  // For blocks of up to `rows` x `columns` results.
  GemmQuantizer* (*make_gemm_quantizer)(int64_t rows, int64_t columns, Scratch& scratch);

  // The rest is for attention. A compute type for GEMMs alone leaves it null.
  bool supports_attention() const { return quantize_keys != nullptr; }
  // Returns the size of a quantized key or value of `width` channels, a multiple of kCacheLine.
  int64_t (*count_row_bytes)(int64_t width);
  // Returns quantized rows at base + offsets[i], valid as operand A and as the input of pack_b_rows.
  RowSet (*view_rows)(std::byte* base, const int64_t* offsets, int64_t count, int64_t width);
  // Each quantizes up to kLanes rows to the addresses of `destination`, and returns one scale per lane.
  Floats (*quantize_keys)(const RowSet& source, const RowSet& destination);
  Floats (*quantize_values)(const RowSet& source, const RowSet& destination, int64_t first_key);
  // Quantizes packed queries in place, and points their column_scales at `scales`.
  void (*quantize_queries)(PackedB& packed, float* scales);
  // Returns an upper bound on the standard deviation of the error of q . k.
  float (*estimate_dot_error)(float query_scale, float key_scale);
  // Optional: decoding from an int8 cache.
  const Int8GemvKernels* int8_gemv;
};

}  // namespace treadle::cpu::TREADLE_ISA
