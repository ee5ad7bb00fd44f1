// Device memory for tests: that of a GPU (transfer.cu) or of the CUDA emulator (emulator/transfer.cpp).
#pragma once

#include <cstddef>

namespace treadle::test {

// Allocates exactly `bytes`, so that a sanitizer detects any overrun.
void* to_device(const void* host, size_t bytes);
// Waits for the device first, and throws std::runtime_error if a kernel failed.
void to_host(void* host, const void* device, size_t bytes);
void free_device(void* device);

}  // namespace treadle::test
