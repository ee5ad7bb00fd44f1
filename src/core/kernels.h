// The kernel table of a backend. Each kernel takes a call whose shapes and dtypes have been validated.
#pragma once

#include "core/attention_problem.h"
#include "core/linear_problems.h"
#include "core/problems.h"

namespace treadle {

// Defined in core/decoder_problems.h.
struct NormProblem;
struct ActivationProblem;
struct RoutingProblem;

struct Kernels {
  void (*check_attention)(const AttentionProblem&);  // throws what attention would, and runs nothing
  void (*attention)(const AttentionProblem&);
  void (*attention_backward)(const AttentionProblem&, const GradientViews&);
  void (*append_kv)(const AppendProblem&);
  void (*matmul)(const BatchedGemm&);
  void (*grouped_matmul)(const GroupedProblem&);
  void (*grouped_matmul_weight_grad)(const GroupedProblem&);
  void (*grouped_bias_add)(const GroupedProblem&);
  void (*grouped_bias_add_grad)(const GroupedProblem&);
  void (*quantize_tensor)(const ConversionProblem&);
  void (*dequantize_tensor)(const ConversionProblem&);
  void (*linear)(const LinearProblem&);
  void (*linear_backward)(const Projection&);
  void (*apply_moe)(const MoeProblem&);
  void (*apply_moe_backward)(const MoeProblem&, const MoeGradientViews&);
  void (*rotary)(const RotaryProblem&);
  void (*compute_weighted_sum)(const WeightedSumProblem&);
  void (*compute_weighted_sum_backward)(const WeightedSumProblem&);
  void (*compress)(const CompressProblem&);
  void (*compress_backward)(const CompressProblem&);
  void (*apply_rms_norm)(const NormProblem&);
  void (*apply_gated_activation)(const ActivationProblem&);
  void (*select_experts)(const RoutingProblem&);
};

// Thrown, before anything is written, for a valid call that this backend does not support.
struct Unsupported : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

}  // namespace treadle
