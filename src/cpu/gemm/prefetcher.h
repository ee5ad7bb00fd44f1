// Software prefetching, interleaved with the K loop of a GEMM so that memory and arithmetic overlap. A burst
// of prefetches would stall, and the hardware prefetchers do not follow a tile's short, strided rows.
#pragma once

#include <span>

#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {

// The rows that the caller accesses next, in order. Sets with strided channels are skipped.
using PrefetchList = std::span<const RowSet>;

// Precomputes the addresses of chunks of 2 or 4 cache lines, so that the K loop needs one pointer and a few
// instructions per chunk.
class Prefetcher {
 public:
  // The GEMM runs its K loop of `iterations` iterations `pass_count` times.
  Prefetcher(PrefetchList sets, int64_t pass_count, int64_t iterations);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  // Returns the number of iterations between calls of prefetch_next.
  int64_t get_interval() const { return interval_; }

  TREADLE_INLINE void prefetch_next() {
    const std::byte* const* chunk = next_;
    const std::byte* const* end = std::min(chunk + chunks_per_interval_, end_);
    for (next_ = end; chunk != end; ++chunk) {
      __builtin_prefetch(*chunk);
      __builtin_prefetch(*chunk + kCacheLine);
      if (chunk_bytes_ == 2 * kCacheLine) continue;
      __builtin_prefetch(*chunk + 2 * kCacheLine);
      __builtin_prefetch(*chunk + 3 * kCacheLine);
    }
  }

 private:
  static constexpr int64_t kMaxChunks = 1536;

  // Appends the chunks of `set` after the first `count`, and returns the new count.
  int64_t append_chunks(const RowSet& set, int64_t count);

  const std::byte* const* next_ = nullptr;
  const std::byte* const* end_ = nullptr;
  int64_t chunk_bytes_ = 4 * kCacheLine;  // halved if any rows are that short
  int64_t interval_ = std::numeric_limits<int64_t>::max();
  int64_t chunks_per_interval_ = 0;
  std::array<const std::byte*, kMaxChunks> chunks_;
};

}  // namespace treadle::cpu::TREADLE_ISA
