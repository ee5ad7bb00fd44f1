// The error of a kernel that has no storage format for a dtype.
#pragma once

#include "treadle/tensor.h"

namespace treadle::cpu {

// Throws std::logic_error: validation in src/ops should have rejected `dtype`.
[[noreturn]] void throw_unsupported_dtype(DType dtype);

}  // namespace treadle::cpu
