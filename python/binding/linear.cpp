// Bindings of quantization, linear layers and the expert layer. Enumerators are passed as their values.

#include "treadle/moe.h"
#include "weight_arguments.h"

namespace treadle::binding {
namespace {

// Views (..., K) as a matrix, which costs less than a reshape in Python. Returns `tensor` itself, for the
// operator to reject, if its leading axes have no common stride.
Tensor flatten_rows(const Tensor& tensor) {
  if (tensor.rank < 1 || tensor.rank == 2 || tensor.rank > Tensor::kMaxRank) return tensor;
  Tensor matrix = tensor;
  matrix.rank = 2;
  matrix.shape = {1, tensor.size(-1)};
  matrix.strides = {0, tensor.stride(-1)};
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    if (tensor.size(axis) == 1) continue;
    if (matrix.shape[0] == 1) matrix.strides[0] = tensor.stride(axis);
    if (tensor.stride(axis) != matrix.shape[0] * matrix.strides[0] && tensor.elements() != 0) return tensor;
    matrix.shape[0] *= tensor.size(axis);
  }
  return matrix;
}

void bind_moe(nanobind::module_& module) {
  define_kernel(
      module, "apply_moe",
      [](TensorArg out, TensorArg x, TensorArg expert_indices, TensorArg expert_weights, TensorArg gate_up,
         TensorArg gate_up_scales, TensorArg down, TensorArg down_scales, TensorArg gate_up_bias,
         TensorArg down_bias, BlockShapeArg gate_up_block_shape, BlockShapeArg down_block_shape,
         uint8_t activation, std::optional<double> limit, std::optional<double> alpha,
         std::optional<bool> interleaved, uint8_t activation_format) {
        apply_moe(x, {expert_indices, expert_weights},
                  {make_quantized_tensor(gate_up, gate_up_scales, gate_up_block_shape),
                   make_quantized_tensor(down, down_scales, down_block_shape), gate_up_bias, down_bias},
                  out,
                  {Activation{activation}, limit, alpha, interleaved, ActivationFormat{activation_format}});
      });
  define_kernel(
      module, "apply_moe_backward",
      [](TensorArg dx, TensorArg dexpert_weights, TensorArg dgate_up, TensorArg ddown,
         TensorArg dgate_up_bias, TensorArg ddown_bias, TensorArg dout, TensorArg x, TensorArg expert_indices,
         TensorArg expert_weights, TensorArg gate_up, TensorArg gate_up_scales, TensorArg down,
         TensorArg down_scales, TensorArg gate_up_bias, TensorArg down_bias,
         BlockShapeArg gate_up_block_shape, BlockShapeArg down_block_shape, uint8_t activation,
         std::optional<double> limit, std::optional<double> alpha, std::optional<bool> interleaved) {
        apply_moe_backward(
            x, {expert_indices, expert_weights},
            {make_quantized_tensor(gate_up, gate_up_scales, gate_up_block_shape),
             make_quantized_tensor(down, down_scales, down_block_shape), gate_up_bias, down_bias},
            {dout, dx, dexpert_weights, dgate_up, ddown, dgate_up_bias, ddown_bias},
            {Activation{activation}, limit, alpha, interleaved});
      });
}

}  // namespace

void bind_linear(nanobind::module_& module) {
  define_kernel(module, "quantize_tensor",
                [](TensorArg data, TensorArg scales, TensorArg x, BlockShapeArg block_shape) {
                  quantize_tensor(x, make_quantized_tensor(data, scales, block_shape));
                });
  define_kernel(module, "dequantize_tensor",
                [](TensorArg out, TensorArg data, TensorArg scales, BlockShapeArg block_shape) {
                  dequantize_tensor(make_quantized_tensor(data, scales, block_shape), out);
                });
  define_kernel(module, "linear",
                [](TensorArg out, TensorArg x, TensorArg weight, TensorArg scales, TensorArg bias,
                   BlockShapeArg block_shape, uint8_t activation_format) {
                  linear(flatten_rows(x), make_quantized_tensor(weight, scales, block_shape), bias,
                         flatten_rows(out), ActivationFormat{activation_format});
                });
  define_kernel(
      module, "linear_backward",
      [](TensorArg dx, TensorArg dout, TensorArg weight, TensorArg scales, BlockShapeArg block_shape) {
        linear_backward(dout, make_quantized_tensor(weight, scales, block_shape), dx);
      });
  bind_moe(module);
}

}  // namespace treadle::binding
