// A parallel loop over ranges of unequal length, balanced across the threads.
#pragma once

#include <cstdint>
#include <functional>

#include "core/integers.h"

namespace treadle::cpu {

// Calls visit(index, subrange) on a partition of get_range(0) .. get_range(count - 1). `element_bytes` is the
// memory traffic per element.
void parallel_for_ranges(int64_t count, int64_t element_bytes,
                         const std::function<Interval(int64_t)>& get_range,
                         const std::function<void(int64_t, Interval)>& visit);

}  // namespace treadle::cpu
