// Temporary memory of the kernels, aligned to cache lines.
#pragma once

#include <cstdint>
#include <memory>
#include <memory_resource>

namespace treadle::cpu {

constexpr int64_t kCacheLine = 64;

// An arena of uninitialized memory for one work item. It uses a block that the thread keeps, so a thread may
// have only one Scratch at a time. Allocations beyond the block are freed with the arena.
class Scratch {
 public:
  Scratch();

  template <typename T = float>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }

 private:
  void* allocate_bytes(size_t bytes);

  std::pmr::monotonic_buffer_resource arena_;
};

// Uninitialized floats that the threads of one call share.
struct AlignedDeleter {
  void operator()(float* floats) const;
};
using SharedFloats = std::unique_ptr<float, AlignedDeleter>;
SharedFloats allocate_floats(int64_t count);

}  // namespace treadle::cpu
