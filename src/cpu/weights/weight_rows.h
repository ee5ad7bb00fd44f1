// Decodes blocks of a WeightMatrix, of any format and strides.
#pragma once

#include "core/linear_problems.h"
#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {

// The K block of the GEMMs on weights, and the row stride of a decoded block.
constexpr int64_t kBlockK = 256;
// The kernels that apply scales in registers take one scale per group of this many columns.
constexpr int64_t kGroupColumns = 32;
constexpr int64_t kBlockGroups = kBlockK / kGroupColumns;

inline bool has_contiguous_rows(const Matrix& matrix) {
  return matrix.columns <= 1 || matrix.column_stride == size_of(matrix.dtype);
}

// Whether the rows of `weight` are contiguous, and each group of columns has a single scale.
inline bool has_contiguous_groups(const WeightMatrix& weight) {
  if (!has_contiguous_rows(weight.data)) return false;
  if (weight.is_mxfp4()) return has_contiguous_rows(weight.scales);
  return !weight.is_quantized() || weight.block_columns % kGroupColumns == 0 || weight.scales.columns <= 1;
}

// Returns the stored elements of a block of `weight`. For MXFP4, these are bytes.
inline Matrix get_stored_block(const WeightMatrix& weight, Interval rows, Interval columns) {
  return weight.data.get_block(rows,
                               weight.is_mxfp4() ? Interval{columns.begin / 2, columns.end / 2} : columns);
}

// Writes the scale of each group in `columns` of `row`, and at most kLanes floats beyond. `weight` is
// quantized and has contiguous groups, and `columns` begins at a group.
// Returns the end of the rows that share these scales.
int64_t load_group_scales(const WeightMatrix& weight, int64_t row, Interval columns, float* scales);

// Writes the values of a block to `values`, with kBlockK floats per row. `columns` begins at a multiple of
// kBlockK, and is at most that long. `values` has room for pad_to_vectors(rows.size()) rows.
void decode_weight_block(const WeightMatrix& weight, Interval rows, Interval columns, float* values);

// Writes the values of a block that begins at a multiple of kBlockK columns to `out`, which is float or fp64.
void dequantize_block(const WeightMatrix& weight, Interval rows, Interval columns, const Matrix& out);

}  // namespace treadle::cpu::TREADLE_ISA
