// Python passes a QuantizedTensor, or a float weight, as its data, its scales and its block shape.
#pragma once

#include "binding.h"
#include "treadle/quantized.h"

namespace treadle::binding {

using BlockShapeArg = const std::optional<std::array<int64_t, 2>>&;

inline QuantizedTensor make_quantized_tensor(TensorArg data, TensorArg scales, BlockShapeArg block_shape) {
  return {data, scales,
          block_shape.transform([](const auto& sizes) { return BlockShape{sizes[0], sizes[1]}; })};
}

}  // namespace treadle::binding
