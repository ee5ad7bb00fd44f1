// The order in which a GEMV reads operand B: kStreams sequential streams, each in address order, with heads
// innermost.
//
// Reading head by head and prefetching the next tile reaches only two thirds of the bandwidth: a processor
// drops prefetches that arrive faster than memory completes them, and its hardware prefetchers follow only
// loads in address order.
#pragma once

#include "cpu/gemm/gemv.h"

namespace treadle::cpu::TREADLE_ISA {

// Each stream is a contiguous quarter of the rows. One stream and eight streams are both slower.
constexpr int kStreams = 4;

template <typename T>
using PerStream = std::array<T, kStreams>;

// One row of each stream, at one head.
struct RowPointers {
  PerStream<std::byte*> rows;
  PerStream<std::byte*> prefetch_rows;
  int64_t offset;  // of the head, in bytes
  int64_t head;
  int64_t first_row;
  // In rows. It is 0 for the count % kStreams remainder rows, which every stream reads.
  int64_t stream_spacing;
};

// The row addresses of each stream, followed by the first ones of the next operand, for prefetching.
class StreamTable {
 public:
  StreamTable(const StreamedRows& b, const StreamedRows& next)
      : stream_rows_(b.rows.count / kStreams),
        iteration_count_(stream_rows_ + b.rows.count % kStreams),
        prefetch_distance_(
            std::min(kMaxPrefetchDistance,
                     ceil_div(kPrefetchDistanceBytes, b.heads * b.rows.width * size_of(b.rows.dtype)))) {
    const RowSet rows = b.rows;
    const RowSet next_rows = next.rows.count > 0 ? next.rows : rows;
    for (int stream = 0; stream < kStreams; ++stream) {
      std::byte** __restrict addresses = addresses_[stream].data();
      for (int64_t iteration = 0; iteration < stream_rows_; ++iteration)
        addresses[iteration] = rows.get_address(stream * stream_rows_ + iteration);
      for (int64_t iteration = stream_rows_; iteration < iteration_count_; ++iteration)
        addresses[iteration] = rows.get_address(rows.count - iteration_count_ + iteration);
      for (int64_t iteration = 0; iteration < prefetch_distance_; ++iteration)
        addresses[iteration_count_ + iteration] = next_rows.get_address(
            std::min(next_rows.count / kStreams * stream + iteration, next_rows.count - 1));
    }
  }

  template <typename Visit>
  TREADLE_INLINE void for_each_row_group(int64_t heads, int64_t head_stride, Visit visit) const {
    for (int64_t iteration = 0; iteration < iteration_count_; ++iteration) {
      RowPointers pointers;
      TREADLE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        pointers.rows[stream] = addresses_[stream][iteration];
        pointers.prefetch_rows[stream] = addresses_[stream][iteration + prefetch_distance_];
      }
      pointers.first_row = iteration < stream_rows_ ? iteration : iteration + (kStreams - 1) * stream_rows_;
      pointers.stream_spacing = iteration < stream_rows_ ? stream_rows_ : 0;
      pointers.offset = 0;
      for (pointers.head = 0; pointers.head < heads; ++pointers.head, pointers.offset += head_stride)
        visit(pointers);
    }
  }

 private:
  // Per stream. At a much larger distance, lines are evicted from the L1 cache before they are read.
  static constexpr int64_t kPrefetchDistanceBytes = 1 << 10;
  static constexpr int64_t kMaxPrefetchDistance = 16;

  int64_t stream_rows_;
  int64_t iteration_count_;
  int64_t prefetch_distance_;  // in rows
  PerStream<std::array<std::byte*, kMaxGemvTileRows / kStreams + kStreams + kMaxPrefetchDistance>> addresses_;
};

// Whether rows are contiguous and fill whole cache lines. The loops for other rows need more registers.
template <typename Loader>
bool has_full_cache_lines(const RowSet& rows) {
  return rows.has_full_vectors(8 * kCacheLine / StorageFormat<typename Loader::Type>::kBits);
}

// Reads the rows of a RowPointers, one cache line of each stream at a time.
template <typename Loader, bool FullCacheLines>
class StreamReader {
 public:
  explicit StreamReader(const RowSet& rows)
      : width_(rows.width),
        line_bytes_(rows.is_contiguous() ? round_down(width_ * kBits / 8, kCacheLine) : 0),
        stride_(rows.channel_stride) {}

  // Calls visit(vectors of each stream) for each Loader::kElements channels, over `Streams` streams from
  // `first_stream`.
  template <int Streams = kStreams, typename Visit>
  TREADLE_INLINE void read(const RowPointers& pointers, int first_stream, Visit visit) const {
    std::array<std::byte*, Streams> rows;
    std::array<std::byte*, Streams> prefetch_rows;
    TREADLE_UNROLL
    for (int stream = 0; stream < Streams; ++stream) {
      rows[stream] = pointers.rows[first_stream + stream];
      prefetch_rows[stream] = pointers.prefetch_rows[first_stream + stream];
    }
    const auto prefetch = [&](int64_t offset) __attribute__((always_inline)) {
      TREADLE_UNROLL
      for (const std::byte* row : prefetch_rows) __builtin_prefetch(row + offset);
    };
    const auto visit_as = [&]<typename Accessed>(Accessed, int64_t offset,
                                                 int64_t first) __attribute__((always_inline)) {
      std::array<decltype(Loader::template read<Type>({}, 0, 0)), Streams> vectors;
      TREADLE_UNROLL
      for (int stream = 0; stream < Streams; ++stream)
        vectors[stream] =
            Loader::template read<Accessed>({rows[stream] + offset, {}, stride_}, first, width_);
      visit(vectors);
    };
    int64_t offset = pointers.offset;
    for (const int64_t end = offset + line_bytes_; offset != end; offset += kCacheLine) {
      prefetch(offset);
      TREADLE_UNROLL
      for (int64_t i = 0; i < 8 * kCacheLine / kBits; i += Loader::kElements)
        visit_as(Unchecked<Type>{}, offset, i);
    }
    if constexpr (!FullCacheLines) {
      prefetch(offset);
      for (int64_t first = line_bytes_ * 8 / kBits; first < width_; first += Loader::kElements)
        visit_as(Type{}, pointers.offset, first);
    }
  }

 private:
  using Type = Loader::Type;
  static constexpr int64_t kBits = StorageFormat<Type>::kBits;

  int64_t width_;
  int64_t line_bytes_;
  int64_t stride_;
};

}  // namespace treadle::cpu::TREADLE_ISA
