// Batched GEMM. Its gradients are the same operators on transposed views. treadle/tensor.h states the rules
// for dtypes, outputs and errors.
#pragma once

#include "treadle/tensor.h"

namespace treadle {

// Computes out = beta * input + alpha * batch1 @ batch2.
//   input   broadcasts to (B, M, N), in the dtype of batch1 or of out. It may be the same view as out. If
//           beta is 0, it is not read and may be absent.
//   batch1  float (B, M, K)
//   batch2  (B, K, N), in the dtype of batch1. If alpha is 0, neither batch is read.
//   out     (B, M, N), in the dtype of batch1 or fp32
//
// Example:
//   const float a[] = {1, 2}, b[] = {3, 4};
//   float sum = 100;
//   const Tensor out(&sum, DType::kFloat32, {1, 1, 1});
//   baddbmm(out, Tensor(a, DType::kFloat32, {1, 1, 2}), Tensor(b, DType::kFloat32, {1, 2, 1}), out);
//   assert(sum == 111);
TREADLE_API void baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2, const Tensor& out,
                         double beta = 1, double alpha = 1);

// Computes out = batch1 @ batch2, with the shapes and dtypes of `baddbmm`.
TREADLE_API void bmm(const Tensor& batch1, const Tensor& batch2, const Tensor& out);

}  // namespace treadle
