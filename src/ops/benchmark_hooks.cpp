#include "ops/benchmark_hooks.h"

#include "cpu/isa_dispatch.h"
#include "ops/check.h"

namespace treadle {

cpu::GemmCounts get_gemm_counts() { return cpu::add_gemm_counts({}); }

double measure_fma_peak() { return cpu::get_current_isa().kernels->measure_fma_peak(); }

double measure_read_bandwidth(const Tensor& buffer) {
  const Check check("measure_read_bandwidth");
  check.require_cpu({"buffer", buffer});
  check.require_tensor({"buffer", buffer}, DType::kFloat32, {kAny});
  check.require_true(buffer.stride(0) == 1, "buffer must be contiguous, but has stride {}", buffer.stride(0));
  return cpu::get_current_isa().kernels->measure_read_bandwidth(
      {static_cast<const float*>(buffer.data), static_cast<size_t>(buffer.size(0))});
}

}  // namespace treadle
