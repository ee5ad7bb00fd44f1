// The microkernel interface. Each compute type in cpu/compute fills in one ComputeTraits table, and all other
// code reaches it through that table. The free functions that the comments name document the arguments.
#pragma once

#include <bit>

#include "cpu/gemm/prefetcher.h"

namespace treadle::cpu::TREADLE_ISA {

struct Accumulator;
struct ColumnDropout;
struct GemvAccumulator;
struct GemvMatrix;
struct GradientOperands;
struct GradientTile;
struct OperandA;
struct PackedB;
struct ProbabilityOutput;
struct ProbabilitySums;
struct Quantizer;
struct ScoreColumn;
struct StreamedRows;
class StreamTable;

constexpr int64_t kWordBytes = 4;
// The largest elements_per_word of any compute type. A KV tile starts at a multiple of this many keys, and
// its scores are padded to one, so that no word straddles the tile's edge.
constexpr int64_t kKeyAlignment = 2;

// Each writes `rows` to `buffer` in the layout that the function of gemm/pack.h has computed.
struct PackKernels {
  void (*a_copy)(const RowSet& rows, int64_t stride, float* buffer);
  void (*b_rows)(const RowSet& rows, const PackedB& layout, float* buffer);
  void (*b_transposed)(const RowSet& rows, const PackedB& layout, float* buffer);
  // Optional.
  void (*b_folded)(const RowSet& rows, const PackedB& layout, float* buffer);
  // Optional: b_rows that also writes each row's squared norm, for the error estimate of
  // compute_probabilities.
  void (*b_rows_with_norms)(const RowSet& rows, const PackedB& layout, float* buffer, float* squared_norms);
};

struct GemmKernels {
  // See run_gemm.
  void (*multiply)(const OperandA& a, const PackedB& b, const Accumulator& c, PrefetchList prefetch);
  // Optional: whether `multiply` implements Accumulator::fused_epilogue for the outputs of `gemm`.
  bool (*can_fuse_epilogue)(const BatchedGemm& gemm);
};

// See gemm/gemv.h.
struct GemvKernels {
  // The most rows of A at which `axpy` still keeps up with memory. 0 if there are no GEMV kernels.
  int64_t max_axpy_rows;
  void (*pack_a)(const RowSet& a, DType b_dtype, float* buffer);
  void (*dot)(const StreamedRows& b, const StreamTable& table, const float* a, const GemvMatrix& dots,
              float scale);
  // Adds `count` rows per head to `partial_sums`, in a private layout that `add_partial_sums` reads.
  void (*axpy)(const StreamedRows& b, const StreamTable& table, const GemvMatrix& weights, int64_t count,
               float* partial_sums);
  void (*add_partial_sums)(const StreamedRows& b, float* partial_sums, const GemvAccumulator& sums);
};

// The epilogues that convert fp32 tiles of attention into operand A of the next GEMM. See
// gemm/probabilities.h.
struct AttentionKernels {
  // p = exp(score - shift) for one column of scores. `dropout` may be null.
  ProbabilitySums (*compute_probabilities)(ScoreColumn column, Floats shift, const ProbabilityOutput& output,
                                           const ColumnDropout* dropout);
  GradientOperands (*pack_gradients)(const GradientTile& tile);
};

// An exact compute type represents its inputs without error, and needs every kernel that is not optional.
// A quantized one has a `quantizer`, and runs only in forward attention and in packed GEMMs, so it omits
// pack.a_copy, `gemv` and attention.pack_gradients.
struct ComputeTraits {
  int64_t elements_per_word;  // a power of two, at most kKeyAlignment
  // Contiguous rows of this dtype are already words of operand A. DType::kOther if there is none.
  DType native_dtype;
  bool (*supports_dtype)(DType dtype);
  // Whether selecting this compute type implies that the processor has round_to_bf16.
  bool has_bf16_conversion;
  PackKernels pack;
  GemmKernels gemm;
  GemvKernels gemv;
  AttentionKernels attention;
  const Quantizer* quantizer;

  bool is_quantized() const { return quantizer != nullptr; }
  // Returns this compute type if it represents `dtype` exactly, and otherwise the fallback.
  const ComputeTraits& select_exact(DType dtype) const;
  int64_t count_words(int64_t elements) const {
    return (elements + elements_per_word - 1) >> std::countr_zero<uint64_t>(elements_per_word);
  }
};

// Returns the compute type that decodes every storage format to fp32. It runs whatever the ISA's preferred
// compute type does not support, and recomputes the tiles whose error estimate exceeds the tolerance.
const ComputeTraits& get_fallback_compute();

inline bool is_fallback(const ComputeTraits& compute) { return &compute == &get_fallback_compute(); }

inline const ComputeTraits& ComputeTraits::select_exact(DType dtype) const {
  return !is_quantized() && supports_dtype(dtype) ? *this : get_fallback_compute();
}

}  // namespace treadle::cpu::TREADLE_ISA
