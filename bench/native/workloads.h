// The workloads as calls of the C++ interface. `Case.native_arguments` in bench/case.py holds the arguments.
#pragma once

#include <functional>

#include "arguments.h"

namespace bench {

using Call = std::function<void()>;

// Allocates `copies` sets of inputs and outputs. The returned call cycles through them, to keep them cold.
Call prepare_workload(const Arguments& arguments);

}  // namespace bench
