// Dense tensors whose memory is freed at program exit.
#pragma once

#include <vector>

#include "treadle/tensor.h"

namespace bench {

using Shape = std::initializer_list<int64_t>;

treadle::Tensor make_empty_tensor(treadle::DType dtype, Shape shape);
// Normally distributed, as the Python suites' inputs are: the values determine the fp32 fallback rate.
treadle::Tensor make_random_tensor(treadle::DType dtype, Shape shape);
treadle::Tensor make_index_tensor(const std::vector<int64_t>& values, Shape shape);
treadle::Tensor make_index_tensor(const std::vector<int64_t>& values);

}  // namespace bench
