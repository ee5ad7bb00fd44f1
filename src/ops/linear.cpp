#include "treadle/linear.h"

#include "ops/quantized_tensor.h"

namespace treadle {
namespace {

Matrix make_matrix(const Tensor& tensor) { return Matrix::from_view(View<2>(tensor)); }

NamedQuantizedTensor name_weight(const QuantizedTensor& weight) {
  return {"weight", "weight.scales", weight};
}

// Validates one layer on the validated input `x`, except for overlap.
Projection validate_layer(const Check& check, const Tensor& x, const QuantizedTensor& weight,
                          const Tensor& bias, const Tensor& out) {
  const WeightView view = validate_weight(check, name_weight(weight), x.dtype, {kAny, x.size(1)});
  const int64_t output_size = weight.data.size(0);
  if (bias) check.require_float({"bias", bias}, {output_size});
  check.require_dtype_or_float32({"out (or out_dtype)", out}, x.dtype);
  check.require_shape({"out", out}, {x.size(0), output_size});
  return {make_matrix(x), view[0], View<1>(bias).get_row(), make_matrix(out)};
}

}  // namespace

void linear(const Tensor& x, const QuantizedTensor& weight, const Tensor& bias, const Tensor& out,
            ActivationFormat activation_format) {
  const Check check("linear");
  check.require_float({"x", x}, {kAny, kAny});
  validate_activation_format(check, activation_format);
  const Projection projection = validate_layer(check, x, weight, bias, out);
  check.require_no_overlap(
      {{"out", out}}, {{"x", x}, {"weight", weight.data}, {"weight.scales", weight.scales}, {"bias", bias}});
  check.run_kernel(&Kernels::linear, LinearProblem{{&projection, 1}, activation_format});
}

void linear(const Tensor& x, std::span<const LinearLayer> layers, ActivationFormat activation_format) {
  const Check check("linear");
  check.require_float({"x", x}, {kAny, kAny});
  validate_activation_format(check, activation_format);
  std::vector<Projection> projections;
  projections.reserve(layers.size());
  for (const auto& [weight, bias, out] : layers) {
    const std::string layer_name = "linear, layer " + std::to_string(projections.size());
    const Check layer_check(layer_name);
    layer_check.require_float({"x", x});  // selects the device
    projections.push_back(validate_layer(layer_check, x, weight, bias, out));
  }
  const Tensor absent;
  for (const LinearLayer& layer : layers) {
    for (const LinearLayer& other : layers) {
      check.require_no_overlap({{"a layer's out", layer.out}},
                               {{"x", x},
                                {"a weight", other.weight.data},
                                {"the scales of a weight", other.weight.scales},
                                {"a bias", other.bias},
                                {"another layer's out", &other == &layer ? absent : other.out}});
    }
  }
  if (!layers.empty()) check.run_kernel(&Kernels::linear, LinearProblem{projections, activation_format});
}

void linear_backward(const Tensor& dout, const QuantizedTensor& weight, const Tensor& dx) {
  const Check check("linear_backward");
  check.require_float({"dout", dout}, {kAny, kAny});
  const WeightView view = validate_weight(check, name_weight(weight), dout.dtype, {dout.size(1), kAny});
  check.require_tensor({"dx", dx}, dout.dtype, {dout.size(0), view[0].get_column_count()});
  check.require_no_overlap({{"dx", dx}},
                           {{"dout", dout}, {"weight", weight.data}, {"weight.scales", weight.scales}});
  check.run_kernel(&Kernels::linear_backward, Projection{make_matrix(dx), view[0], {}, make_matrix(dout)});
}

}  // namespace treadle
