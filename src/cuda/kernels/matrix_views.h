// Host-side conversions between Matrix and View, and a Matrix in scratch memory.
#pragma once

#include "core/linear_problems.h"
#include "cuda/kernels/copies.h"

namespace treadle::cuda {

// (1, batch, row, column)
inline View<4> make_batch_view(const Matrix& matrix, int64_t count = 1, int64_t stride = 0) {
  View<4> view;
  view.data = matrix.data;
  view.dtype = matrix.dtype;
  view.present = true;
  view.shape = {1, count, matrix.rows, matrix.columns};
  view.strides = {0, stride, matrix.row_stride, matrix.column_stride};
  return view;
}

// The dropped axes must have size 1.
template <int Rank>
View<Rank> drop_leading_axes(const View<4>& view) {
  View<Rank> result;
  result.data = view.data;
  result.dtype = view.dtype;
  result.present = view.present;
  std::copy(view.shape.end() - Rank, view.shape.end(), result.shape.begin());
  std::copy(view.strides.end() - Rank, view.strides.end(), result.strides.begin());
  return result;
}

template <int Rank>
View<Rank> make_view(const Matrix& matrix) {
  return drop_leading_axes<Rank>(make_batch_view(matrix));
}

// Its rows are aligned and padded to whole packs.
struct ScratchMatrix {
  ScratchTensor tensor;
  Matrix matrix;

  ScratchMatrix() = default;
  ScratchMatrix(DType dtype, int64_t rows, int64_t columns)
      : tensor(dtype, {1, 1, rows, columns}), matrix(get_matrix(tensor.view, 0)) {}
};

}  // namespace treadle::cuda
