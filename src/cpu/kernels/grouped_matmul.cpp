// Grouped matmul and its weight gradient, each as one list of GEMMs for run_gemms.

#include "cpu/kernels/kernels.h"

namespace treadle::cpu::TREADLE_ISA {

void grouped_matmul(const GroupedProblem& problem, const ComputeTraits& preferred) {
  const std::vector<Matrix> inputs = problem.groups.split(problem.x);
  const std::vector<Matrix> outputs = problem.groups.split(problem.y);
  const Matrix biases = Matrix::from_view(problem.bias);
  std::vector<BatchedGemm> gemm;
  for (int64_t group = 0; group < problem.groups.count; ++group) {
    if (inputs[group].rows == 0) continue;
    Matrix addend = biases.get_block({group, group + 1});
    addend.row_stride = 0;
    gemm.push_back({inputs[group], Matrix::from_view(problem.weight, group), addend, outputs[group], 1,
                    problem.bias ? 1.0F : 0.0F});
  }
  run_gemms(gemm, preferred);
}

void grouped_matmul_weight_grad(const GroupedProblem& problem, const ComputeTraits& preferred) {
  const std::vector<Matrix> inputs = problem.groups.split(problem.x);
  const std::vector<Matrix> gradients = problem.groups.split(problem.y);
  std::vector<BatchedGemm> gemm(problem.groups.count);
  for (int64_t group = 0; group < problem.groups.count; ++group)
    gemm[group] = {
        inputs[group].transposed(), gradients[group], {}, Matrix::from_view(problem.weight, group)};
  run_gemms(gemm, preferred);
}

}  // namespace treadle::cpu::TREADLE_ISA
