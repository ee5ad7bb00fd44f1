// The operands of a tile GEMM, C = A @ B. A word is 32 bits, and holds ComputeTraits::elements_per_word
// elements that are consecutive along K. Buffers of words are typed as float.
#pragma once

#include "cpu/gemm/compute_traits.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int64_t kPanelColumns = 64;

// With one vector of columns, each multiply-add would need its own broadcast load. A folded B gives each
// column kFold adjacent lanes, which accumulate different words of K, and so halves the loads.
constexpr int64_t kFold = 2;
constexpr int64_t kFoldedRows = 8;  // of the register tile for a folded B

// The microkernel broadcasts A one word at a time, so A needs no packing. Only the addresses and the count of
// `rows` are used. A is row-major if k_stride is kWordBytes; otherwise its rows are consecutive words.
struct OperandA {
  RowSet rows;
  int64_t k_stride = kWordBytes;               // in bytes
  const float* quantization_scales = nullptr;  // one per row, for a quantized compute type

  OperandA slice(Interval row_range) const {
    return {rows.slice(row_range), k_stride,
            quantization_scales != nullptr ? quantization_scales + row_range.begin : nullptr};
  }
};

// Returns the column-major A that is the transpose of `words`, which is laid out as [k][k_stride].
inline OperandA view_transposed_a(const float* words, int64_t rows, int64_t k_stride) {
  return {RowSet::from_floats(const_cast<float*>(words), rows, 0, 1), k_stride * kWordBytes};
}

// Words laid out as [panel][k][column], in column panels of up to kPanelColumns.
struct PackedB {
  const ComputeTraits* compute = nullptr;
  int64_t columns = 0;  // a multiple of kLanes
  int64_t k_words = 0;
  const float* words = nullptr;
  int64_t k_stride = 0;  // in words, as is panel_stride
  int64_t panel_stride = 0;
  int64_t fold = 1;  // or kFold
  // A quantized B has one of these. The microkernel applies column_scales; the caller multiplies k_scales,
  // one per element of K, into A.
  const float* column_scales = nullptr;
  const float* k_scales = nullptr;
  const float* k_squared_norms = nullptr;  // of each row of B, from PackKernels::b_rows_with_norms

  // `k_range` is in elements, and begins at a word boundary.
  PackedB slice(Interval k_range) const {
    PackedB result = *this;
    result.k_words = compute->count_words(k_range.size());
    result.words += compute->count_words(k_range.begin) * k_stride;
    if (k_scales != nullptr) result.k_scales += k_range.begin;
    if (k_squared_norms != nullptr) result.k_squared_norms += k_range.begin;
    return result;
  }
};

// out = alpha * (A @ B) + beta * addend, stored from the registers, for contiguous rows of full panels.
// With a small K, this overlaps the stores of one register tile with the arithmetic of the next.
struct FusedEpilogue {
  RowSet out;
  RowSet addend;  // not read if beta is 0
  float alpha = 1;
  float beta = 0;
};

// The fp32 matrix C. With a folded B, the microkernel may write up to kFoldedRows - 1 rows past its end.
struct Accumulator {
  float* data = nullptr;
  int64_t stride = 0;  // in floats
  float scale = 1;
  bool accumulates = false;
  const float* row_scales = nullptr;
  const FusedEpilogue* fused_epilogue =
      nullptr;  // if set, receives the first out.width columns instead of `data`

  // C = scale * (A @ B)
  static Accumulator overwrite(float* data, int64_t stride, float scale = 1) { return {data, stride, scale}; }
  // C = row_scales * C + A @ B
  static Accumulator accumulate(float* data, int64_t stride, const float* row_scales = nullptr) {
    return {data, stride, 1, true, row_scales};
  }
};

// Computes one tile GEMM in the compute type of `b`, and prefetches `prefetch` meanwhile. Each element is
// summed in order of K, so its bits do not depend on the size of the tile.
inline void run_gemm(const OperandA& a, const PackedB& b, const Accumulator& c, PrefetchList prefetch = {}) {
  b.compute->gemm.multiply(a, b, c, prefetch);
}

}  // namespace treadle::cpu::TREADLE_ISA
