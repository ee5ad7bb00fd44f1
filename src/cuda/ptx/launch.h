// Queues a kernel: a struct of arguments with kMaxThreads and a device operator().
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <limits>

#include "cuda/ptx/launch_log.h"
#include "cuda/ptx/runtime.h"

namespace treadle::cuda {

// Throws std::bad_alloc or std::runtime_error.
void check_status(cudaError_t status);

// `configured_devices` has a bit for each device on which `function` may already use all shared memory.
void launch_function(const void* function, const void* argument, const LaunchShape& shape,
                     std::atomic<uint64_t>& configured_devices);

// Without a count of blocks, the compiler spills registers to fit more of them on a multiprocessor.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kMaxThreads, 1) run_kernel(const __grid_constant__ Kernel kernel) {
#if __CUDA_ARCH__ >= 900
  // Programmatic dependent launch: a kernel is scheduled while the one before it still runs.
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  kernel();
}

// `blocks` is a multiple of `cluster_blocks`, which is at most get_device_limits().max_cluster_blocks.
template <typename Kernel>
void launch(const Kernel& kernel, int64_t blocks, int threads, int shared_bytes = 0, int cluster_blocks = 1) {
  static std::atomic<uint64_t> configured_devices;
  if (blocks == 0) return;
  LaunchLog::record(typeid(Kernel));
  launch_function(reinterpret_cast<const void*>(run_kernel<Kernel>), &kernel,
                  {blocks, threads, shared_bytes, cluster_blocks}, configured_devices);
}

}  // namespace treadle::cuda
