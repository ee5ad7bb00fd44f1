// Stands in for src/cuda/ptx/launch.h. A kernel has finished when this returns.
#pragma once

#include <limits>
#include <type_traits>

#include "cuda/ptx/launch_log.h"
#include "cuda/ptx/runtime.h"
#include "simt.h"

namespace treadle::cuda {

template <typename Kernel>
void launch(const Kernel& kernel, int64_t blocks, int threads, int shared_bytes = 0, int cluster_blocks = 1) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096,
                "as kernel arguments must be");
  if (blocks == 0) return;
  if (blocks < 0 || blocks > std::numeric_limits<int32_t>::max() || threads <= 0 ||
      threads > Kernel::kMaxThreads || threads % emulator::kLanes != 0 ||
      shared_bytes > get_device_limits().shared_bytes || blocks % cluster_blocks != 0 ||
      cluster_blocks > get_device_limits().max_cluster_blocks) {
    emulator::fail("a launch is out of range");
  }
  LaunchLog::record(typeid(Kernel));
  emulator::run_grid(static_cast<int>(blocks), threads, shared_bytes, cluster_blocks, std::cref(kernel));
}

}  // namespace treadle::cuda
