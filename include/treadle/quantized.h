// Block-scaled tensors, and their conversion from and to floats. treadle/tensor.h states the rules for
// dtypes, outputs and errors.
#pragma once

#include <optional>

#include "treadle/tensor.h"

namespace treadle {

// The extent of one scale along the last two axes. Blocks at the edges may be partial.
struct BlockShape {
  int64_t rows = 1;
  int64_t columns = 1;
};

// A tensor of logical shape (..., N, K), whose value is each element of `data` times its block's scale. The
// dtype of `data` selects the format:
//
//   kUInt8       MXFP4. data is (..., N, K / 2): two E2M1 codes per byte, low nibble first. scales is
//                kUInt8 or kFloat8E8M0 (..., N, K / 32). block_shape is absent or {1, 32}.
//   kFloat8E4M3  fp8. data is (..., N, K). scales is fp32 or kFloat8E8M0, with one element per block, or
//                (..., N, 1) without a block_shape.
//   kInt8        int8, with the shapes of fp8.
//
// Where an operator takes a weight, `data` may instead be a float tensor, without scales.
struct QuantizedTensor {
  Tensor data;
  Tensor scales;
  std::optional<BlockShape> block_shape;
};

// Writes the data and the scales of `out`, which has the logical shape of the float tensor `x`. Each element
// is divided by its block's scale, rounded to nearest even, and saturated.
//
// With m the largest magnitude in a block, an MXFP4 scale is 2^(floor(log2(m)) - 2). An fp32 scale is m / 448
// for fp8 and m / 127 for int8, and an E8M0 scale is that rounded up to a power of two. A block with a NaN or
// an infinity has the scale NaN.
//
// Example:
//   const float x[] = {-254, 4};
//   int8_t data[2];
//   float scale;
//   quantize_tensor(Tensor(x, DType::kFloat32, {1, 2}),
//                   {Tensor(data, DType::kInt8, {1, 2}), Tensor(&scale, DType::kFloat32, {1, 1})});
//   assert(scale == 2 && data[0] == -127 && data[1] == 2);
TREADLE_API void quantize_tensor(const Tensor& x, const QuantizedTensor& out);

// Writes the value of `x` to `out`, which is float or fp64 and has the logical shape of `x`.
TREADLE_API void dequantize_tensor(const QuantizedTensor& x, const Tensor& out);

}  // namespace treadle
