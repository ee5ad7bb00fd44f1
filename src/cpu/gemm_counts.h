// Process-wide counters of how often the error estimate accepts a 16-bit compute type.
#pragma once

#include <cstdint>

#include "treadle/tensor.h"

namespace treadle::cpu {

// Tile GEMMs by compute type: those of bf16 forward attention with more than eight rows, and those of matrix
// multiplications that attempt int16.
struct GemmCounts {
  int64_t paired = 0;
  int64_t fp32 = 0;
};

// Whether forward attention reports its tile GEMMs for inputs of `dtype`.
constexpr bool has_gemm_counts(DType dtype) { return dtype == DType::kBFloat16; }

// Adds `counts` to the totals of the process, and returns the totals.
GemmCounts add_gemm_counts(GemmCounts counts);

}  // namespace treadle::cpu
