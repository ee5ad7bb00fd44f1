#include "cpu/kernels/kernels.h"

#include "cpu/compute/compute_tables.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Calls `Kernel` with `Preferred` as its last argument.
template <auto Kernel, const ComputeTraits& Preferred, typename... Problem>
void bind_compute_type(const Problem&... problem) {
  Kernel(problem..., Preferred);
}

template <const ComputeTraits& Preferred>
constexpr IsaKernels kKernels = {
    {.check_attention = [](const AttentionProblem& /*problem*/) {},
     .attention = bind_compute_type<attention, Preferred>,
     .attention_backward = bind_compute_type<attention_backward, Preferred>,
     .append_kv = append_kv,
     .matmul = bind_compute_type<matmul, Preferred>,
     .grouped_matmul = bind_compute_type<grouped_matmul, Preferred>,
     .grouped_matmul_weight_grad = bind_compute_type<grouped_matmul_weight_grad, Preferred>,
     .grouped_bias_add = grouped_bias_add,
     .grouped_bias_add_grad = grouped_bias_add_grad,
     .quantize_tensor = quantize_tensor,
     .dequantize_tensor = dequantize_tensor,
     .linear = bind_compute_type<linear, Preferred>,
     .linear_backward = bind_compute_type<linear_backward, Preferred>,
     .apply_moe = bind_compute_type<apply_moe, Preferred>,
     .apply_moe_backward = bind_compute_type<apply_moe_backward, Preferred>,
     .rotary = rotary,
     .compute_weighted_sum = compute_weighted_sum,
     .compute_weighted_sum_backward = compute_weighted_sum_backward,
     .compress = compress,
     .compress_backward = compress_backward,
     .apply_rms_norm = apply_rms_norm,
     .apply_gated_activation = apply_gated_activation,
     .select_experts = select_experts},
    measure_fma_peak,
    measure_read_bandwidth};

}  // namespace

const IsaKernels* get_kernels(ComputeType preferred) {
  if (preferred == ComputeType::kFp32) return &kKernels<kFp32Compute>;
#ifdef TREADLE_HAS_BF16_PAIRS
  if (preferred == ComputeType::kBFloat16Pairs) return &kKernels<kBFloat16PairsCompute>;
#endif
#ifdef TREADLE_HAS_INT16_PAIRS
  if (preferred == ComputeType::kInt16Pairs) return &kKernels<kInt16PairsCompute>;
#endif
  throw std::logic_error("get_kernels: this ISA does not implement the preferred compute type");
}

}  // namespace treadle::cpu::TREADLE_ISA
