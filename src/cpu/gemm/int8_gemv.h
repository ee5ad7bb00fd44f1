// The GEMVs of gemm/gemv.h in integers, for an int8 operand B. B is exact, and A and the weights are
// quantized with one scale per row of A. A vector of scales repeats them, as a line of a GemvMatrix does.
#pragma once

#include "cpu/gemm/gemv.h"

namespace treadle::cpu::TREADLE_ISA {

struct QuantizedGemvA {
  Floats scales;
  // An upper bound on the error of any dot product with a row of B. Not finite unless A is.
  float max_error;
};

struct QuantizedGemvWeights {
  Floats scales;
  Floats error_variance;  // as in ProbabilitySums, for the largest possible elements of B
};

// A has up to kMaxGemvRows rows, which fit in one vector of each ISA that has these kernels.
struct Int8GemvKernels {
  // Packs one head of a bf16 A into count_gemv_floats(count_lanes(a.count), a.width) floats.
  QuantizedGemvA (*quantize_a)(const RowSet& a, float* buffer);
  // As run_gemv_dot. The results lack the scales of A.
  void (*dot)(const StreamedRows& b, const StreamedRows& next, const float* a, const GemvMatrix& dots,
              float scale);
  // Quantizes one head's weights for the rows of `b` into `words`, which has their layout and one more
  // vector. `max_abs` bounds the weights in each lane.
  QuantizedGemvWeights (*quantize_weights)(const RowSet& b, const GemvMatrix& weights, Floats max_abs,
                                           float* words);
  // As run_gemv_axpy, for the results of quantize_weights on each head.
  void (*axpy)(const StreamedRows& b, const StreamedRows& next, const GemvMatrix& words, const Floats* scales,
               const GemvAccumulator& sums, float* buffer);
};

}  // namespace treadle::cpu::TREADLE_ISA
