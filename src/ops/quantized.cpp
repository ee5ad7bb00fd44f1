#include "treadle/quantized.h"

#include "ops/quantized_tensor.h"

namespace treadle {

void quantize_tensor(const Tensor& x, const QuantizedTensor& out) {
  const Check check("quantize_tensor");
  const NamedQuantizedTensor result{"out", "out.scales", out};
  check.require_float({"x", x});
  const WeightView quantized = validate_quantized_tensor(check, result);
  check.require_shape({"x", x}, get_logical_shape(out));
  check.require_no_overlap({result.get_data(), result.get_scales()}, {{"x", x}});
  check.run_kernel(&Kernels::quantize_tensor, ConversionProblem{View<4>(x), quantized});
}

void dequantize_tensor(const QuantizedTensor& x, const Tensor& out) {
  const Check check("dequantize_tensor");
  const NamedQuantizedTensor input{"x", "x.scales", x};
  const WeightView quantized = validate_quantized_tensor(check, input);
  check.require_float_or_float64({"out (or dtype)", out});
  check.require_shape({"out", out}, get_logical_shape(x));
  check.require_no_overlap({{"out", out}}, {input.get_data(), input.get_scales()});
  check.run_kernel(&Kernels::dequantize_tensor, ConversionProblem{View<4>(out), quantized});
}

}  // namespace treadle
