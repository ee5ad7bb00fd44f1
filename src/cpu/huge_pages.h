// Huge pages for large buffers.
#pragma once

#include <cstdint>

namespace treadle::cpu {

// Requests huge pages for a large buffer that is about to be written, which avoids most of its page faults.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace treadle::cpu
