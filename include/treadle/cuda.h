// The allocator of the CUDA backend's scratch memory.
#pragma once

#include <cstdint>

#include "treadle/tensor.h"

namespace treadle {

// A stream-ordered allocator. `stream` is the cudaStream_t of the operator call.
struct CudaAllocator {
  // The result of `allocate`.
  struct Allocation {
    void* data;    // device memory, aligned to 256 bytes
    void* handle;  // passed to `release`
  };

  // Allocates `byte_count` bytes on device `device_index`. An exception, such as std::bad_alloc, propagates
  // to the operator's caller.
  Allocation (*allocate)(int64_t byte_count, int device_index, void* stream);
  // Called as soon as the kernels that use the memory are enqueued on `stream`, so only work that is enqueued
  // later on that stream may reuse it.
  void (*release)(void* handle, void* stream);
};

// Installs `allocator` for the process and returns the previous one. No other thread may be in a CUDA call of
// the library. The default is a CUDA memory pool that retains up to 256 MiB between calls, and the Python
// package installs PyTorch's caching allocator. A build without CUDA returns `allocator` and installs
// nothing.
//
// Example:
//   const CudaAllocator no_scratch{
//       .allocate = [](int64_t, int, void*) -> CudaAllocator::Allocation { throw std::bad_alloc(); },
//       .release = [](void*, void*) {}};
//   const CudaAllocator previous = set_cuda_allocator(no_scratch);
//   assert(set_cuda_allocator(previous).allocate == no_scratch.allocate);
TREADLE_API CudaAllocator set_cuda_allocator(const CudaAllocator& allocator);

}  // namespace treadle
