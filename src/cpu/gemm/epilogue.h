// The epilogue of a matrix multiplication, from fp32 sums in memory to the output's storage format.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

// out = alpha * sums + beta * addend, for `rows` of `block`. `sums` points at row rows.begin, and has
// `stride` floats per row.
void run_epilogue(const float* sums, int64_t stride, const BatchedGemm& block, Interval rows,
                  const ComputeTraits& compute);

}  // namespace treadle::cpu::TREADLE_ISA
