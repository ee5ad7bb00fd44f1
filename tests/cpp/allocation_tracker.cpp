#include "allocation_tracker.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <limits>
#include <new>

namespace treadle::test::heap {
namespace {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

std::atomic<int64_t> allocations_until_failure = kNever;
std::atomic<int64_t> allocated_bytes = 0;
std::atomic<int64_t> peak_bytes = 0;

// The size of each block is stored in a header of `alignment` bytes.
void* allocate_block(size_t bytes, size_t alignment) {
  void* start = nullptr;
  if (allocations_until_failure-- == 0 || posix_memalign(&start, alignment, alignment + bytes) != 0)
    throw std::bad_alloc();
  const int64_t current = allocated_bytes += *static_cast<int64_t*>(start) = static_cast<int64_t>(bytes);
  for (int64_t previous_peak = peak_bytes;
       previous_peak < current && !peak_bytes.compare_exchange_weak(previous_peak, current);) {
  }
  return static_cast<std::byte*>(start) + alignment;
}

void free_block(void* block, size_t alignment) {
  if (block == nullptr) return;
  void* start = static_cast<std::byte*>(block) - alignment;
  allocated_bytes -= *static_cast<int64_t*>(start);
  std::free(start);
}

constexpr size_t kDefaultAlignment = alignof(std::max_align_t);
size_t clamp_alignment(std::align_val_t alignment) {
  return std::max(static_cast<size_t>(alignment), kDefaultAlignment);
}

}  // namespace

int64_t get_allocated_bytes() { return allocated_bytes; }
int64_t reset_peak_bytes() { return peak_bytes.exchange(allocated_bytes); }
void inject_failure_after(int64_t success_count) { allocations_until_failure = success_count; }
bool cancel_failure() { return allocations_until_failure.exchange(kNever) < 0; }

}  // namespace treadle::test::heap

namespace heap = treadle::test::heap;

void* operator new(size_t bytes) { return heap::allocate_block(bytes, heap::kDefaultAlignment); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return heap::allocate_block(bytes, heap::clamp_alignment(alignment));
}
void operator delete(void* block) noexcept { heap::free_block(block, heap::kDefaultAlignment); }
void operator delete(void* block, size_t /*bytes*/) noexcept { operator delete(block); }
void operator delete(void* block, std::align_val_t alignment) noexcept {
  heap::free_block(block, heap::clamp_alignment(alignment));
}
void operator delete(void* block, size_t /*bytes*/, std::align_val_t alignment) noexcept {
  operator delete(block, alignment);
}
