// The kernels, written once and compiled for each ISA.
#pragma once

#include "cpu/isa_kernels.h"

namespace treadle::cpu::TREADLE_ISA {

struct ComputeTraits;

// `preferred` is the fastest compute type of the current ISA. A kernel uses it wherever it supports the
// inputs.
void attention(const AttentionProblem& problem, const ComputeTraits& preferred);
void attention_backward(const AttentionProblem& problem, const GradientViews& gradients,
                        const ComputeTraits& preferred);
void append_kv(const AppendProblem& problem);
void run_gemms(std::span<const BatchedGemm> batches, const ComputeTraits& preferred);
void matmul(const BatchedGemm& gemm, const ComputeTraits& preferred);
void grouped_matmul(const GroupedProblem& problem, const ComputeTraits& preferred);
void grouped_matmul_weight_grad(const GroupedProblem& problem, const ComputeTraits& preferred);
void grouped_bias_add(const GroupedProblem& problem);
void grouped_bias_add_grad(const GroupedProblem& problem);
void quantize_tensor(const ConversionProblem& problem);
void dequantize_tensor(const ConversionProblem& problem);
void linear(const LinearProblem& problem, const ComputeTraits& preferred);
void linear_backward(const Projection& projection, const ComputeTraits& preferred);
void apply_moe(const MoeProblem& problem, const ComputeTraits& preferred);
void apply_moe_backward(const MoeProblem& problem, const MoeGradientViews& gradients,
                        const ComputeTraits& preferred);
void rotary(const RotaryProblem& problem);
void compute_weighted_sum(const WeightedSumProblem& problem);
void compute_weighted_sum_backward(const WeightedSumProblem& problem);
void compress(const CompressProblem& argument);
void compress_backward(const CompressProblem& argument);
void apply_rms_norm(const NormProblem& problem);
void apply_gated_activation(const ActivationProblem& problem);
void select_experts(const RoutingProblem& problem);
double measure_fma_peak();
double measure_read_bandwidth(std::span<const float> buffer);

}  // namespace treadle::cpu::TREADLE_ISA
