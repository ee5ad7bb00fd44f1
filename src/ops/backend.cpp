#include "ops/backend.h"

#include "cpu/isa_dispatch.h"
#include "treadle/cuda.h"

#ifdef TREADLE_CUDA
#include "cuda/kernels/kernels.h"
#include "cuda/ptx/runtime.h"
#endif

namespace treadle {

bool has_backend(Device device) {
#ifdef TREADLE_CUDA
  if (device == Device::kCuda) return true;
#endif
  return device == Device::kCpu;
}

CudaAllocator set_cuda_allocator(const CudaAllocator& allocator) {
#ifdef TREADLE_CUDA
  return cuda::set_allocator(allocator);
#else
  return allocator;
#endif
}

void dispatch_to_backend([[maybe_unused]] const Tensor& tensor,
                         const std::function<void(const Kernels&)>& run) {
#ifdef TREADLE_CUDA
  if (tensor.device == Device::kCuda) {
    const cuda::StreamScope scope(tensor.device_index, tensor.stream);
    return run(cuda::kKernels);
  }
#endif
  run(*cpu::get_current_isa().kernels);
}

}  // namespace treadle
