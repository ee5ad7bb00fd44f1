// Validation of QuantizedTensor arguments.
#pragma once

#include "ops/check.h"

namespace treadle {

// An argument, with the names that error messages use for it and for its scales.
struct NamedQuantizedTensor {
  std::string_view name;
  std::string_view scales_name;
  const QuantizedTensor& tensor;

  NamedTensor get_data() const { return {name, tensor.data}; }
  NamedTensor get_scales() const { return {scales_name, tensor.scales}; }
};

// Returns the shape of the value of a validated `tensor`.
Shape get_logical_shape(const QuantizedTensor& tensor);

// Requires a quantized tensor of 1 to 4 axes, whose scales match its data and block shape.
WeightView validate_quantized_tensor(const Check& check, NamedQuantizedTensor argument);

// Requires a weight of the logical shape `expected`, which is quantized or has `float_dtype` and no scales.
WeightView validate_weight(const Check& check, NamedQuantizedTensor argument, DType float_dtype,
                           const Shape& expected);

void validate_activation_format(const Check& check, ActivationFormat format);

}  // namespace treadle
