// Backend dispatch. This is the one file of the library that differs in a build with CUDA.
#pragma once

#include <functional>

#include "core/kernels.h"

namespace treadle {

bool has_backend(Device device);

// Calls `run` with the kernels for the device of `tensor`, and its stream made current.
void dispatch_to_backend(const Tensor& tensor, const std::function<void(const Kernels&)>& run);

}  // namespace treadle
