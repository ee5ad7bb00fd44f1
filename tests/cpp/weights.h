// Random weights in each format, with their values by the scalar rules of the element types.
#pragma once

#include <algorithm>

#include "core/linear_problems.h"
#include "support.h"

namespace treadle::test {

struct WeightFormat {
  DType dtype;
  DType scale_dtype = DType::kFloat32;
  BlockShape block_shape;
};

constexpr std::array<WeightFormat, 5> kQuantizedFormats{{{DType::kUInt8, DType::kUInt8, {1, 32}},
                                                         {DType::kFloat8E4M3, DType::kFloat32, {128, 128}},
                                                         {DType::kFloat8E4M3, DType::kFloat8E8M0, {1, 32}},
                                                         {DType::kInt8, DType::kFloat32, {1, 32}},
                                                         {DType::kInt8, DType::kFloat32, {16, 48}}}};

inline std::vector<WeightFormat> list_weight_formats(DType float_dtype) {
  std::vector<WeightFormat> formats(kQuantizedFormats.begin(), kQuantizedFormats.end());
  formats.push_back({float_dtype});
  return formats;
}

// Drops the first axis of `tensor`, if that is present.
inline Tensor get_first_matrix(const Tensor& tensor) {
  return tensor ? Tensor(tensor.data, tensor.dtype, {tensor.size(1), tensor.size(2)}) : tensor;
}

// `count` matrices, quantized by quantize_tensor unless the format is a float dtype.
class Weights {
 public:
  Weights(const WeightFormat& format, int64_t count, int64_t rows, int64_t columns)
      : format_(format),
        source_(Array::make_random(is_quantized() ? DType::kBFloat16 : format.dtype, {count, rows, columns})),
        data_(format.dtype, {count, rows, format.dtype == DType::kUInt8 ? columns / 2 : columns}),
        scales_(format.scale_dtype, {count, ceil_div(rows, format.block_shape.rows),
                                     ceil_div(columns, format.block_shape.columns)}) {
    for (int64_t i = 0; i < source_.size(); ++i) source_.set(i, static_cast<float>(source_[i] / 8));
    if (is_quantized()) quantize_tensor(source_, get_tensor());
  }

  bool is_quantized() const { return size_of(format_.dtype) == 1; }
  const Array& get_source() const { return source_; }
  QuantizedTensor get_tensor() const {
    return is_quantized() ? QuantizedTensor{data_, scales_, format_.block_shape} : QuantizedTensor{source_};
  }
  QuantizedTensor get_first() const {
    const QuantizedTensor all = get_tensor();
    return {get_first_matrix(all.data), get_first_matrix(all.scales), all.block_shape};
  }
  WeightMatrix operator[](int64_t index) const {
    const QuantizedTensor all = get_tensor();
    return WeightView{View<4>(all.data), View<4>(all.scales), format_.block_shape.rows,
                      format_.block_shape.columns}[index];
  }

  // Returns the values of matrix `index` in row-major order.
  std::vector<double> decode_matrix(int64_t index) const {
    const WeightMatrix matrix = (*this)[index];
    std::vector<double> values;
    for (int64_t row = 0; row < matrix.get_row_count(); ++row) {
      for (int64_t column = 0; column < matrix.get_column_count(); ++column)
        values.push_back(double{matrix.get_unscaled(row, column)} *
                         (is_quantized() ? matrix.get_scale(row, column) : 1));
    }
    return values;
  }

 private:
  WeightFormat format_;
  Array source_, data_, scales_;
};

}  // namespace treadle::test
