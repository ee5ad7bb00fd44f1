// Validation of the caches that may be quantized.
#pragma once

#include "ops/check.h"

namespace treadle {

// Requires int8 or fp8 elements in `cache`, and fp32 `scales` of its shape with a last axis of 1. Returns the
// view of the scales.
TokenView validate_cache_scales(const Check& check, NamedTensor cache, NamedTensor scales);

// Returns whether `k` and `v` are quantized. Rejects a pair with the scales of only one.
bool validate_quantized_pair(const Check& check, NamedTensor k, const Tensor& k_scales, NamedTensor v,
                             const Tensor& v_scales);

}  // namespace treadle
