// Aliasing tests for strided tensors.
#pragma once

#include "treadle/tensor.h"

namespace treadle {

// Returns whether `a` is present, and each index addresses the same element in `b`.
bool is_same_view(const Tensor& a, const Tensor& b);

// Returns whether `a` and `b` share a byte. Interleaved views of one buffer, such as the K and V halves of a
// cache, do not. The search is bounded, and reports an overlap if it reaches the bound.
bool has_overlap(const Tensor& a, const Tensor& b);

// Returns whether two indices of `tensor` may address the same element. It is conservative: axes that
// interleave count as overlapping.
bool has_internal_overlap(const Tensor& tensor);

}  // namespace treadle
