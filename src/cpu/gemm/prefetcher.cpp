#include "cpu/gemm/prefetcher.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kMinInterval = 2;

int64_t count_row_bytes(const RowSet& set) {
  return set.count > 0 && set.is_contiguous() ? set.width * set.channel_stride : 0;
}

}  // namespace

Prefetcher::Prefetcher(PrefetchList sets, int64_t pass_count, int64_t iterations) {
  for (const RowSet& set : sets) {
    if (count_row_bytes(set) > 0 && count_row_bytes(set) <= 2 * kCacheLine) chunk_bytes_ = 2 * kCacheLine;
  }
  int64_t count = 0;
  for (const RowSet& set : sets) count = append_chunks(set, count);
  if (count == 0) return;
  next_ = chunks_.data();
  end_ = next_ + count;
  // Every pass has the same number of intervals, which the branch predictor can learn.
  const int64_t chunks_per_pass = ceil_div(count, pass_count);
  interval_ = std::max(kMinInterval, ceil_div(iterations, chunks_per_pass));
  chunks_per_interval_ = ceil_div(chunks_per_pass, ceil_div(iterations, interval_));
}

int64_t Prefetcher::append_chunks(const RowSet& set, int64_t count) {
  const int64_t bytes = count_row_bytes(set);
  if (bytes == 0) return count;
  const RowSet rows = set;  // a copy, which the stores below cannot alias
  const int64_t chunk = chunk_bytes_;
  if (bytes <= chunk) {
    const int64_t listed = std::min(rows.count, kMaxChunks - count);
    const std::byte** __restrict chunks = chunks_.data() + count;
    for (int64_t row = 0; row < listed; ++row) chunks[row] = rows.get_address(row);
    return count + listed;
  }
  for (int64_t row = 0; row < rows.count; ++row) {
    for (int64_t first = 0; first < bytes; first += chunk) {
      if (count == kMaxChunks) return count;
      chunks_[count++] = rows.get_address(row) + std::min(first, bytes - chunk);
    }
  }
  return count;
}

}  // namespace treadle::cpu::TREADLE_ISA
