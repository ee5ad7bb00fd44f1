// The address arithmetic of GEMM blocks, so that schedules use only indices.
#pragma once

#include "core/problems.h"

namespace treadle::cpu::TREADLE_ISA {

// Returns whether `matrix` is column-major.
inline bool is_transposed(const Matrix& matrix) {
  const int64_t size = size_of(matrix.dtype);
  return matrix.row_stride == size && matrix.column_stride != size;
}

// Restricts the matrices of `gemm` to the block `rows` x `columns` of the output of batch entry `index`.
inline void restrict_to_block(BatchedGemm& gemm, int64_t index, Interval rows, Interval columns) {
  const auto restrict_matrix = [&](Matrix& matrix, int64_t stride, Interval first_axis,
                                   Interval second_axis) {
    matrix.data +=
        index * stride + first_axis.begin * matrix.row_stride + second_axis.begin * matrix.column_stride;
    matrix.rows = first_axis.size();
    matrix.columns = second_axis.size();
  };
  const Interval k_range{0, gemm.a.columns};
  restrict_matrix(gemm.a, gemm.a_stride, rows, k_range);
  restrict_matrix(gemm.b, gemm.b_stride, k_range, columns);
  restrict_matrix(gemm.addend, gemm.addend_stride, rows, columns);
  restrict_matrix(gemm.out, gemm.out_stride, rows, columns);
}

}  // namespace treadle::cpu::TREADLE_ISA
