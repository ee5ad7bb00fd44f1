// The GemvKernels of the fp32 compute type. Operand B is float, or the elements of a quantized KV cache.
#pragma once

#include "cpu/gemm/gemv.h"

namespace treadle::cpu::TREADLE_ISA {

// A bf16 B requires a bf16 A.
void pack_fp32_gemv_a(const RowSet& a, DType b_dtype, float* buffer);
void compute_fp32_dots(const StreamedRows& b, const StreamTable& table, const float* a,
                       const GemvMatrix& dots, float scale);
void compute_fp32_axpy(const StreamedRows& b, const StreamTable& table, const GemvMatrix& weights,
                       int64_t count, float* partial_sums);
void add_fp32_partial_sums(const StreamedRows& b, float* partial_sums, const GemvAccumulator& sums);

}  // namespace treadle::cpu::TREADLE_ISA
