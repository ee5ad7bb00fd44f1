// Grouped GEMM and bias operators for mixture-of-experts layers, whose T rows are sorted into G consecutive
// groups. treadle/tensor.h states the rules for dtypes, outputs and errors.
#pragma once

#include "treadle/tensor.h"

namespace treadle {

// The partition of the rows. Exactly one field is present. A group may be empty.
struct Groups {
  Tensor ends;   // integer (G): the exclusive end of each group; non-decreasing, and the last equals T
  Tensor sizes;  // integer (G): the row count of each group; non-negative, and their sum equals T
};

// Computes out[t] = x[t] @ weight[g] + bias[g] for each row t of group g. The gradient of x is this GEMM with
// weight.transposed(1, 2).
//   x       float (T, K)
//   weight  (G, K, N), in the dtype of x
//   bias    optional, float (G, N)
//   out     (T, N), in the dtype of x
//
// Example:
//   const float x[] = {1, 2, 3}, weight[] = {10, 100};
//   const int32_t sizes[] = {2, 1};
//   float out[3];
//   grouped_matmul(Tensor(x, DType::kFloat32, {3, 1}), Tensor(weight, DType::kFloat32, {2, 1, 1}), {},
//                  {.sizes = Tensor(sizes, DType::kInt32, {2})}, Tensor(out, DType::kFloat32, {3, 1}));
//   assert(out[0] == 10 && out[1] == 20 && out[2] == 300);
TREADLE_API void grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                const Groups& groups, const Tensor& out);

// Computes dweight[g] = transpose(x[rows of g]) @ grad[rows of g], which is zero for an empty group.
// x is (T, K), grad (T, N) and dweight (G, K, N), all in one float dtype.
TREADLE_API void grouped_matmul_weight_grad(const Tensor& x, const Tensor& grad, const Groups& groups,
                                            const Tensor& dweight);

// Computes out[t] = x[t] + bias[g] for each row t of group g. x and out are (T, H) in one float dtype, and
// bias is (G, H) in any float dtype.
TREADLE_API void grouped_bias_add(const Tensor& x, const Tensor& bias, const Groups& groups,
                                  const Tensor& out);

// Computes dbias[g] = the sum of the rows of group g in `grad`. grad is float (T, H), or (G, C, H) if both
// fields of `groups` are absent. dbias is (G, H) in any float dtype.
TREADLE_API void grouped_bias_add_grad(const Tensor& grad, const Groups& groups, const Tensor& dbias);

}  // namespace treadle
