// Replaces the program's operator new, to measure allocations and to inject an allocation failure.
#pragma once

#include <cstdint>

namespace treadle::test::heap {

int64_t get_allocated_bytes();
// Returns the peak of the allocated bytes since the previous call, and resets it to the current count.
int64_t reset_peak_bytes();

// After `success_count` more allocations, on any thread, one throws std::bad_alloc.
void inject_failure_after(int64_t success_count);
// Cancels the injected failure, and returns whether it had already occurred.
bool cancel_failure();

}  // namespace treadle::test::heap
