// One work item of a projection: a range of weight rows against a range of tokens, with its epilogue.
#pragma once

#include "cpu/weights/weight_kernel.h"

namespace treadle::cpu::TREADLE_ISA {

// Up to this many tokens take a GEMV.
constexpr int64_t kMaxGemvTokens = 3 * kGemvPanelTokens;

// A projection whose activations have been packed for `kernel`.
struct PackedProjection {
  Projection projection;
  const WeightKernel* kernel = nullptr;
  float* panels = nullptr;
  float* token_variances = nullptr;
};

const WeightKernel& select_fp32_kernel(const WeightMatrix& weight, int64_t token_count);

// Computes y[tokens, rows]. `rows` begins at a multiple of kWeightTileRows, and `tokens` at a panel. If the
// kernel rounds, the results that exceed `max_relative_error` are recomputed in fp32. The bits depend on
// `tokens`, and not on `rows`.
void run_projection_block(const PackedProjection& packed, Interval tokens, Interval rows,
                          float max_relative_error);

}  // namespace treadle::cpu::TREADLE_ISA
