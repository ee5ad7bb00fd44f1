#include "cpu/scratch.h"

#include <new>

#include "cpu/huge_pages.h"

#ifdef TREADLE_GUARD_SCRATCH
#include <sanitizer/asan_interface.h>
#endif

namespace treadle::cpu {
namespace {

constexpr int64_t kScratchBytes = 8 << 20;  // address space; only the pages in use are resident

float* get_thread_block() {
  thread_local const SharedFloats block(
      static_cast<float*>(::operator new(kScratchBytes, std::align_val_t{kCacheLine})));
  return block.get();
}

}  // namespace

Scratch::Scratch() : arena_(get_thread_block(), kScratchBytes, std::pmr::new_delete_resource()) {}

void* Scratch::allocate_bytes(size_t bytes) {
#ifdef TREADLE_GUARD_SCRATCH
  // AddressSanitizer treats the block as one allocation, so each suballocation gets its own redzone.
  constexpr size_t kGuardBytes = 4 << 10;
  auto* allocation = static_cast<std::byte*>(arena_.allocate(bytes + kGuardBytes, kCacheLine));
  ASAN_UNPOISON_MEMORY_REGION(allocation, bytes);
  ASAN_POISON_MEMORY_REGION(allocation + bytes, kGuardBytes);
  return allocation;
#else
  return arena_.allocate(bytes, kCacheLine);
#endif
}

void AlignedDeleter::operator()(float* floats) const {
  ::operator delete(floats, std::align_val_t{kCacheLine});
}

SharedFloats allocate_floats(int64_t count) {
  const int64_t bytes = count * int64_t{sizeof(float)};
  SharedFloats floats(static_cast<float*>(::operator new(bytes, std::align_val_t{kCacheLine})));
  prefer_huge_pages(floats.get(), bytes);
  return floats;
}

}  // namespace treadle::cpu
