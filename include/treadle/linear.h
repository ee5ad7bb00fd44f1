// Linear layers on float or quantized weights. treadle/tensor.h states the rules for dtypes, outputs and
// errors.
#pragma once

#include <span>

#include "treadle/quantized.h"

namespace treadle {

// The precision of the activations that enter a GEMM.
enum class ActivationFormat : uint8_t {
  kExact,
  kInt8  // rounded as by quantize_tensor to int8, with fp32 scales and a block_shape of {1, 32}
};

// Computes out = x @ transpose(weight) + bias.
//   x       float (M, K)
//   weight  (N, K): quantized, or in the dtype of x
//   bias    optional, float (N)
//   out     (M, N), in the dtype of x or fp32
//
// Example:
//   const float x[] = {1, 2}, scale = 0.5;
//   const int8_t data[] = {6, 8};
//   float out;
//   const Tensor scales(&scale, DType::kFloat32, {1, 1});
//   const QuantizedTensor weight{Tensor(data, DType::kInt8, {1, 2}), scales};
//   linear(Tensor(x, DType::kFloat32, {1, 2}), weight, {}, Tensor(&out, DType::kFloat32, {1, 1}));
//   assert(out == 11);
TREADLE_API void linear(const Tensor& x, const QuantizedTensor& weight, const Tensor& bias, const Tensor& out,
                        ActivationFormat activation_format = ActivationFormat::kExact);

// The arguments of `linear` that differ between layers with the same input.
struct LinearLayer {
  QuantizedTensor weight;
  Tensor bias;
  Tensor out;
};

// Computes `linear` for each of `layers`, such as the query, key and value projections, in one parallel loop.
TREADLE_API void linear(const Tensor& x, std::span<const LinearLayer> layers,
                        ActivationFormat activation_format = ActivationFormat::kExact);

// Computes dx = dout @ weight, the gradient of x. dout is float (M, N), and dx (M, K) in the same dtype. The
// gradients of a float weight and of the bias are `bmm` and `grouped_bias_add_grad`.
TREADLE_API void linear_backward(const Tensor& dout, const QuantizedTensor& weight, const Tensor& dx);

}  // namespace treadle
