// The error estimate of a GEMM in int16. The dithered error is small relative to the norms of a row of A and
// a column of B, so it is within tolerance unless the results cancel or need no rounding of their own.
//
// Each row and each column has a variance factor. The error variance of result (i, j) is at most
// estimate_dot_error(1, 1)^2 * row_variances[i] * column_variances[j].
#pragma once

#include "cpu/compute/int16_quantization.h"

namespace treadle::cpu::TREADLE_ISA {

// Rounding to bf16 has a relative error of 1.66e-3, and the accuracy rule allows twice that. In quadrature,
// that leaves 2.87e-3 for quantization.
constexpr float kMaxRelativeError = 2.5e-3F;

// Returns `variances` with one more K block, whose rows or columns have `scales` and `squared_norms`.
Floats add_block_variances(Floats variances, Floats scales, Floats squared_norms);

struct RejectedResults {
  uint64_t rows = 0;                 // one bit per row
  bool has_column = false;           // whether any column is rejected
  bool has_infinite_column = false;  // whether any column's variance is not finite, which affects every row
};

// Compares the estimate with a tile of at most kPanelColumns x kPanelColumns `results`, with `stride` floats
// per row. The variances must be readable up to a full vector.
RejectedResults check_errors(const float* results, int64_t stride, std::span<const float> row_variances,
                             std::span<const float> column_variances, float max_relative_error);

}  // namespace treadle::cpu::TREADLE_ISA
