// The CUDA backend. Each function queues its work on the current stream.
#pragma once

#include "core/kernels.h"

namespace treadle::cuda {

void check_attention(const AttentionProblem& problem);
void attention(const AttentionProblem& original);
void attention_backward(const AttentionProblem& original, const GradientViews& gradients);
void append_kv(const AppendProblem& problem);
void matmul(const BatchedGemm& original);
void grouped_matmul(const GroupedProblem& problem);
void grouped_matmul_weight_grad(const GroupedProblem& problem);
void grouped_bias_add(const GroupedProblem& problem);
void grouped_bias_add_grad(const GroupedProblem& problem);
void quantize_tensor(const ConversionProblem& problem);
void dequantize_tensor(const ConversionProblem& problem);
void linear(const LinearProblem& problem);
void linear_backward(const Projection& projection);
void apply_moe(const MoeProblem& problem);
void apply_moe_backward(const MoeProblem& problem, const MoeGradientViews& gradients);
void rotary(const RotaryProblem& problem);
void compute_weighted_sum(const WeightedSumProblem& problem);
void compute_weighted_sum_backward(const WeightedSumProblem& problem);
void compress(const CompressProblem& original);
void compress_backward(const CompressProblem& original);
void apply_rms_norm(const NormProblem& problem);
void apply_gated_activation(const ActivationProblem& problem);
void select_experts(const RoutingProblem& problem);

constexpr Kernels kKernels = {.check_attention = check_attention,
                              .attention = attention,
                              .attention_backward = attention_backward,
                              .append_kv = append_kv,
                              .matmul = matmul,
                              .grouped_matmul = grouped_matmul,
                              .grouped_matmul_weight_grad = grouped_matmul_weight_grad,
                              .grouped_bias_add = grouped_bias_add,
                              .grouped_bias_add_grad = grouped_bias_add_grad,
                              .quantize_tensor = quantize_tensor,
                              .dequantize_tensor = dequantize_tensor,
                              .linear = linear,
                              .linear_backward = linear_backward,
                              .apply_moe = apply_moe,
                              .apply_moe_backward = apply_moe_backward,
                              .rotary = rotary,
                              .compute_weighted_sum = compute_weighted_sum,
                              .compute_weighted_sum_backward = compute_weighted_sum_backward,
                              .compress = compress,
                              .compress_backward = compress_backward,
                              .apply_rms_norm = apply_rms_norm,
                              .apply_gated_activation = apply_gated_activation,
                              .select_experts = select_experts};

}  // namespace treadle::cuda
