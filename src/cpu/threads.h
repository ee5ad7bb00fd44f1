// A parallel loop on OpenMP's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace treadle::cpu {

constexpr int64_t kBytesPerThread = 48 << 10;  // less work does not amortize waking a thread

int get_max_threads();

// Runs task(0) .. task(count - 1), started in that order, so a task may wait for an earlier one. `bytes` is
// the total memory traffic, or its equivalent in time, and limits the number of threads. The first exception
// is rethrown once every task has run.
void parallel_for(int64_t count, int64_t bytes, const std::function<void(int64_t)>& task);

// Returns the `bytes` that take about as long as `multiply_adds`.
constexpr int64_t estimate_equivalent_bytes(int64_t multiply_adds) { return multiply_adds / 2; }

}  // namespace treadle::cpu
