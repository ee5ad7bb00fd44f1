#include "ops/quantized_tensor.h"

#include <utility>

namespace treadle {
namespace {

constexpr std::initializer_list<DType> kQuantizedDTypes = {DType::kUInt8, DType::kFloat8E4M3, DType::kInt8};

bool is_mxfp4(const QuantizedTensor& tensor) { return tensor.data.dtype == DType::kUInt8; }

void validate_mxfp4_blocks(const Check& check, NamedQuantizedTensor argument) {
  const auto& [data, scales, block_shape] = argument.tensor;
  check.require_true(2 * data.size(-1) % kMxfp4BlockColumns == 0,
                     "{} is MXFP4, so its width must be a multiple of 32, but is {} ({} bytes per row)",
                     argument.name, 2 * data.size(-1), data.size(-1));
  if (block_shape) {
    check.require_true(block_shape->rows == 1 && block_shape->columns == kMxfp4BlockColumns,
                       "{} is MXFP4, so its block_shape must be (1, 32), but is ({}, {})", argument.name,
                       block_shape->rows, block_shape->columns);
  }
}

// Returns the block shape, clamped to the matrix as WeightMatrix requires.
BlockShape validate_block_shape(const Check& check, NamedQuantizedTensor argument) {
  if (is_mxfp4(argument.tensor)) {
    validate_mxfp4_blocks(check, argument);
    return {1, kMxfp4BlockColumns};
  }
  const Tensor& data = argument.tensor.data;
  const int64_t max_rows = data.rank > 1 ? std::max<int64_t>(data.size(-2), 1) : 1;
  const int64_t max_columns = std::max<int64_t>(data.size(-1), 1);
  const BlockShape block = argument.tensor.block_shape.value_or(BlockShape{1, max_columns});
  check.require_true(block.rows > 0 && block.columns > 0,
                     "the block_shape of {} must be positive, but is ({}, {})", argument.name, block.rows,
                     block.columns);
  return {std::min(block.rows, max_rows), std::min(block.columns, max_columns)};
}

// `argument` has a validated data tensor of a quantized dtype.
WeightView validate_scales(const Check& check, NamedQuantizedTensor argument) {
  const QuantizedTensor& tensor = argument.tensor;
  const BlockShape block = validate_block_shape(check, argument);
  check.require_dtype(argument.get_scales(),
                      {is_mxfp4(tensor) ? DType::kUInt8 : DType::kFloat32, DType::kFloat8E8M0});
  const Shape shape = get_logical_shape(tensor);
  const bool has_row_scales = !is_mxfp4(tensor) && !tensor.block_shape;
  Shape expected =
      shape.replace_size(-1, has_row_scales ? 1 : ceil_div(shape.sizes[shape.rank - 1], block.columns));
  if (shape.rank > 1) expected = expected.replace_size(-2, ceil_div(tensor.data.size(-2), block.rows));
  check.require_true(expected.matches_tensor(tensor.scales),
                     "{} must have shape {}, for the blocks of ({}, {}) in {} of shape {}, but has {}",
                     argument.scales_name, expected, block.rows, block.columns, argument.name, shape,
                     Shape(tensor.scales));
  return {View<4>(tensor.data), View<4>(tensor.scales), block.rows, block.columns};
}

}  // namespace

Shape get_logical_shape(const QuantizedTensor& tensor) {
  const Shape shape(tensor.data);
  return is_mxfp4(tensor) && shape.rank > 0 ? shape.replace_size(-1, 2 * tensor.data.size(-1)) : shape;
}

WeightView validate_quantized_tensor(const Check& check, NamedQuantizedTensor argument) {
  check.require_dtype(argument.get_data(), kQuantizedDTypes);
  check.require_true(argument.tensor.data.rank > 0, "{} must have 1 to 4 axes, but has 0", argument.name);
  return validate_scales(check, argument);
}

WeightView validate_weight(const Check& check, NamedQuantizedTensor argument, DType float_dtype,
                           const Shape& expected) {
  const QuantizedTensor& weight = argument.tensor;
  if (!weight.scales && !weight.block_shape) {
    if (std::ranges::contains(kQuantizedDTypes, weight.data.dtype))
      check.throw_error<DTypeError>("{} has a quantized dtype, so it must be a QuantizedTensor with scales",
                                    argument.name);
    check.require_tensor(argument.get_data(), float_dtype, expected);
    return {View<4>(weight.data)};
  }
  const WeightView view = validate_quantized_tensor(check, argument);
  Tensor logical = weight.data;
  logical.shape = get_logical_shape(weight).sizes;
  check.require_shape({argument.name, logical}, expected);
  return view;
}

void validate_activation_format(const Check& check, ActivationFormat format) {
  check.require_true(format <= ActivationFormat::kInt8,
                     "activation_format must be kExact or kInt8, but is {}", std::to_underlying(format));
}

}  // namespace treadle
