// Block quantization, with the bits of the scalar rules in core/quantized_elements.h.
#pragma once

#include "core/problems.h"

namespace treadle::cpu::TREADLE_ISA {

// Quantizes `block_count` adjacent blocks of the float matrix `values`, each with all of its rows and up to
// `block_columns` columns. Writes their elements to `data`, whose dtype selects the format, and one scale per
// block to `scales`.
void quantize_blocks(const Matrix& values, int64_t block_columns, int64_t block_count, const Matrix& data,
                     Row scales);

// Quantizes `width` floats to the int8 or fp8 row `data` as one block, and writes its scale to scale[0].
inline void quantize_row(Row values, int64_t width, Row data, Row scale) {
  quantize_blocks({values.data, values.dtype, 1, width, 0, values.stride}, width, 1,
                  {data.data, data.dtype, 1, width, 0, data.stride}, scale);
}

}  // namespace treadle::cpu::TREADLE_ISA
