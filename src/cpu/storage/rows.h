// Row operations between tensors of any storage format and fp32 buffers.
// A buffer holds pad_to_vectors(width) floats per row, and `stride` is in floats.
#pragma once

#include "cpu/storage/formats.h"

namespace treadle::cpu::TREADLE_ISA {

// Also reads fp64, and bool as a bias: 0 for true and -inf for false.
void load_row(Row from, int64_t width, float* to);
// to = scale * from. Also writes fp64.
void store_row(const float* from, int64_t width, float scale, Row to);
// sum += weight * from
void add_row(Row from, int64_t width, float weight, float* sum);
float dot_rows(Row a, Row b, int64_t width);
// Row i of `to` = scales[i] * row i of `from`.
void store_rows(const float* from, int64_t stride, const float* scales, const RowSet& to);
// Stores the residual of store_rows: each fp32 value minus its rounding to the dtype of `to`.
void store_residuals(const float* from, int64_t stride, const float* scales, const RowSet& to);

// Writes pad_to_vectors(count) floats.
inline void fill(float* data, int64_t count, float value) {
  for (int64_t i = 0; i < count; i += kLanes) store(data + i, splat(value));
}

}  // namespace treadle::cpu::TREADLE_ISA
