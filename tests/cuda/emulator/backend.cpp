// Stands in for src/ops/backend.cpp in a Python extension whose CPU tensors all go to the CUDA kernels.

#include "ops/backend.h"

#include "cuda/kernels/kernels.h"
#include "treadle/cuda.h"

namespace treadle {

bool has_backend(Device device) { return device == Device::kCpu; }

// The emulator's device memory is the host's, so a CUDA allocator is of no use to it.
CudaAllocator set_cuda_allocator(const CudaAllocator& allocator) { return allocator; }

void dispatch_to_backend(const Tensor& /*tensor*/, const std::function<void(const Kernels&)>& run) {
  run(cuda::kKernels);
}

}  // namespace treadle
