// The operators between a decoder layer's GEMMs. They are internal and have no backward pass.
// core/decoder_problems.h defines their results.
#pragma once

#include "treadle/moe.h"

namespace treadle {

struct RmsNorm {
  Tensor weight;  // float (W)
  double epsilon = 0;
};

// The residual connection before a norm: sum = x + addend is written, and normalized in place of x.
struct ResidualAddition {
  Tensor addend;
  Tensor sum;
};

// x is float (A, B, W). `out` and the tensors of `residual` are like x, and one output may be the same view.
void apply_rms_norm(const Tensor& x, const RmsNorm& norm, const Tensor& out,
                    const ResidualAddition& residual = {});

// `gate` is float (T, I). `up` and `out` are like `gate`, and `out` may be the same view.
void apply_gated_activation(const Tensor& gate, const Tensor& up, const Tensor& out, Activation activation);

// Writes `routing`, of int32 indices and fp32 weights (T, k), for fp32 `logits` (T, E).
void select_experts(const Tensor& logits, const Routing& routing, bool normalizes_selected);

}  // namespace treadle
