// Calls of quantization, linear layers and the expert layer.

#include "calls.h"
#include "core/integers.h"
#include "treadle/moe.h"

namespace treadle::fuzz {
namespace {

// Returns a width that often suits MXFP4.
int64_t draw_width(ArgumentGenerator& generator) {
  return generator.draw_one_in(2) ? 32 * generator.draw_size(2, 9) : generator.draw_size(40, 300);
}

QuantizedTensor make_quantized(ArgumentGenerator& generator, Sizes shape, bool is_output = false) {
  const auto make_tensor = [&](DType dtype, const Sizes& sizes) {
    return is_output ? generator.make_output(dtype, sizes) : generator.make_input(dtype, sizes);
  };
  Sizes scales_shape = shape;
  if (generator.draw_one_in(shape.back() % 32 == 0 ? 2 : 64)) {
    scales_shape.back() /= 32;
    shape.back() /= 2;
    return {make_tensor(DType::kUInt8, shape), make_tensor(DType::kUInt8, scales_shape)};
  }
  std::optional<BlockShape> block_shape;
  scales_shape.back() = 1;
  if (!generator.draw_one_in(4)) {
    const BlockShape block{generator.draw_positive_size(20), std::max<int64_t>(1, draw_width(generator))};
    scales_shape.back() = ceil_div(shape.back(), block.columns);
    if (shape.size() > 1) scales_shape.end()[-2] = ceil_div(shape.end()[-2], block.rows);
    block_shape = BlockShape{generator.mutate_integer(block.rows), generator.mutate_integer(block.columns)};
  }
  return {make_tensor(generator.draw_one_in(2) ? DType::kInt8 : DType::kFloat8E4M3, shape),
          make_tensor(generator.draw_one_in(3) ? DType::kFloat8E8M0 : DType::kFloat32, scales_shape),
          block_shape};
}

QuantizedTensor make_weight(ArgumentGenerator& generator, DType dtype, const Sizes& shape) {
  return generator.draw_one_in(3) ? QuantizedTensor{generator.make_input(dtype, shape)}
                                  : make_quantized(generator, shape);
}

ActivationFormat draw_activation_format(ArgumentGenerator& generator) {
  return static_cast<ActivationFormat>(generator.mutate_integer(generator.draw_integer(0, 1)));
}

MoeOptions draw_moe_options(ArgumentGenerator& generator) {
  MoeOptions options{
      .activation = static_cast<Activation>(generator.mutate_integer(generator.draw_integer(0, 2))),
      .activation_format = draw_activation_format(generator)};
  if (generator.draw_one_in(3)) options.limit = generator.mutate_real(2);
  if (generator.draw_one_in(8)) options.alpha = generator.mutate_real(1.5);
  if (generator.draw_one_in(3)) options.interleaved = generator.draw_one_in(2);
  return options;
}

}  // namespace

void call_quantization(ArgumentGenerator& generator) {
  const Sizes sizes = {generator.draw_size(2), generator.draw_size(2), generator.draw_size(12, 140),
                       draw_width(generator)};
  const Sizes shape(sizes.begin() + generator.draw_integer(0, 3), sizes.end());
  const bool is_quantizing = generator.draw_one_in(2);
  const QuantizedTensor quantized = make_quantized(generator, shape, is_quantizing);
  const DType dtype = generator.draw_one_in(8) ? DType::kFloat64 : generator.draw_float_dtype();
  if (is_quantizing) return quantize_tensor(generator.make_input(dtype, shape), quantized);
  dequantize_tensor(quantized, generator.make_output(dtype, shape));
}

void call_linear(ArgumentGenerator& generator) {
  const DType dtype = generator.draw_float_dtype();
  const Sizes x_shape = {generator.draw_size(12, 140), draw_width(generator)};
  if (generator.draw_one_in(3)) {
    const int64_t output_size = generator.draw_size(20, 140);
    const Tensor dout = generator.make_input(dtype, {x_shape[0], output_size});
    const QuantizedTensor weight = make_weight(generator, dtype, {output_size, x_shape[1]});
    return linear_backward(dout, weight, generator.make_output(dtype, x_shape));
  }
  const Tensor x = generator.make_input(dtype, x_shape);
  std::vector<LinearLayer> layers(generator.draw_size(3));
  for (LinearLayer& layer : layers) {
    const int64_t output_size = generator.draw_size(20, 140);
    layer = {
        make_weight(generator, dtype, {output_size, x_shape[1]}),
        generator.make_optional_input(generator.draw_float_dtype(), {output_size}),
        generator.make_output(generator.draw_one_in(4) ? DType::kFloat32 : dtype, {x_shape[0], output_size})};
  }
  const ActivationFormat format = draw_activation_format(generator);
  layers.size() == 1 ? linear(x, layers[0].weight, layers[0].bias, layers[0].out, format)
                     : linear(x, layers, format);
}

void call_apply_moe(ArgumentGenerator& generator) {
  const DType dtype = generator.draw_float_dtype();
  const int64_t expert_count = generator.draw_size(4);
  const Sizes x_shape = {generator.draw_size(12, 140), draw_width(generator)};
  const Sizes slots_shape = {x_shape[0], generator.draw_size(3)};
  const Sizes down_shape = {expert_count, x_shape[1], draw_width(generator)};
  const Sizes gate_up_shape = {expert_count, 2 * down_shape[2], x_shape[1]};
  const Tensor x = generator.make_input(dtype, x_shape);
  const Routing routing{generator.make_random_indices(slots_shape, -1, expert_count - 1),
                        generator.make_input(generator.draw_float_dtype(), slots_shape)};
  const Experts experts{
      make_weight(generator, dtype, gate_up_shape), make_weight(generator, dtype, down_shape),
      generator.make_optional_input(generator.draw_float_dtype(), {expert_count, gate_up_shape[1]}),
      generator.make_optional_input(generator.draw_float_dtype(), {expert_count, x_shape[1]})};
  const MoeOptions options = draw_moe_options(generator);
  if (generator.draw_one_in(2))
    return apply_moe(x, routing, experts, generator.make_output(dtype, x_shape), options);
  const auto make_gradient = [&](const Tensor& input, const Sizes& shape) {
    const bool is_differentiable = input && size_of(input.dtype) > 1;
    return is_differentiable || generator.draw_one_in(32) ? generator.make_optional_output(input.dtype, shape)
                                                          : Tensor{};
  };
  apply_moe_backward(x, routing, experts,
                     {generator.make_input(dtype, x_shape), make_gradient(x, x_shape),
                      make_gradient(routing.expert_weights, slots_shape),
                      make_gradient(experts.gate_up_weight.data, gate_up_shape),
                      make_gradient(experts.down_weight.data, down_shape),
                      make_gradient(experts.gate_up_bias, {expert_count, gate_up_shape[1]}),
                      make_gradient(experts.down_bias, {expert_count, x_shape[1]})},
                     options);
}

}  // namespace treadle::fuzz
