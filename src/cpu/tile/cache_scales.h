// Applies the scales of a quantized KV cache. A RowSet of scales has one fp32 per row.
#pragma once

#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {

// Copies `scales` to `to`, followed by kLanes zeros. Returns their largest magnitude, or infinity if one is
// not finite.
float gather_scales(const RowSet& scales, float* to);

// Replaces the non-finite ones of `count` gathered scales with zeros.
void zero_nonfinite_scales(float* scales, int64_t count);

// Multiplies `data`, laid out as [key][lane] for up to kMaxGemvRows lanes, by each key's gathered scale and
// by `factors`. Returns the largest magnitude of the products in each lane, if `lanes` is at most kLanes.
Floats scale_by_key(float* data, int64_t lanes, int64_t key_count, const float* scales, Floats factors);

// Returns the values of the int8 or fp8 `rows`, as fp32 rows in `buffer` that are padded to full vectors.
RowSet dequantize_rows(const RowSet& rows, const RowSet& scales, float* buffer);

}  // namespace treadle::cpu::TREADLE_ISA
