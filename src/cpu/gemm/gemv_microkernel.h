// The GEMV microkernels. pack_gemv_rows, compute_dots, compute_axpy and add_partial_sums implement
// GemvKernels for a `Loader`, which converts the storage format of B into operands of one compute type.
//
// A Loader defines:
//   Type                               the tag of the storage format
//   kElements                          channels per read: kLanes or 2 * kLanes
//   read<Accessed>(row, first, width)  those channels, as an array of vectors in any fixed order
//   multiply_add(sum, a, b)            the instruction of the compute type
//   to_floats(sums)                    only for dot products with integer accumulators
//   Vectors                            the array of accumulators for one read
//   restore_order(vectors)             for axpy: the accumulators in channel order
//   kStreamsPerWord                    1, or 2 if axpy interleaves streams with pair_streams(first, second)
#pragma once

#include "cpu/gemm/read_streams.h"

namespace treadle::cpu::TREADLE_ISA {

template <typename Loader>
constexpr int kVectors = std::tuple_size_v<typename Loader::Vectors>;

// A loader that divides the elements by a power of two specializes this as that divisor.
template <typename Loader>
constexpr float kResultFactor = 1;

// The accumulators of a dot product's register block, or the weights of an axpy's.
constexpr int kBlockRegisters = kRegisters / 2;

// Rows of A per block. Each block decodes B again, so with 16 registers, whose blocks would have two rows, a
// dot product takes all rows and fewer streams instead.
template <typename Loader>
constexpr int kDotRows =
    kRegisters == 16 && Loader::kElements > kLanes ? kMaxGemvRows : kBlockRegisters / kStreams;

// The same for axpy, which then broadcasts the weights from memory for each read.
template <typename Loader>
constexpr int kAxpyRows =
    Loader::kStreamsPerWord == 1 ? kDotRows<Loader> : kBlockRegisters / kStreams * Loader::kStreamsPerWord;

// Calls visit(row, first channel, address of its vectors) for each read in one head of `buffer`. Buffers are
// laid out as [head][block][read][row], so that a loop needs one pointer into them.
template <typename Loader, int BlockRows, typename Visit>
TREADLE_INLINE void for_each_in_buffer(float* buffer, int64_t count, int64_t width, Visit visit) {
  for (int64_t block = 0; block < count; block += BlockRows) {
    const int64_t end = std::min(count, block + BlockRows);
    for (int64_t first = 0; first < width; first += Loader::kElements) {
      for (int64_t row = block; row < end; ++row, buffer += kVectors<Loader> * kLanes)
        visit(row, first, buffer);
    }
  }
}

// Returns the accumulators as [stream][row], and advances `a` to the next block.
template <typename Loader, int Rows, int Streams, typename Reader>
TREADLE_INLINE auto dot_block(const Reader& reader, const RowPointers& pointers, int first_stream,
                              const float*& a) {
  std::array<Floats, Streams * Rows> sums{};
  reader.template read<Streams>(pointers, first_stream,
                                [&](const auto& b_vectors) __attribute__((always_inline)) {
                                  TREADLE_UNROLL
                                  for (int i = 0; i < kVectors<Loader>; ++i) {
                                    TREADLE_UNROLL
                                    for (int row = 0; row < Rows; ++row) {
                                      const Floats a_vector = load(a + (row * kVectors<Loader> + i) * kLanes);
                                      TREADLE_UNROLL
                                      for (int stream = 0; stream < Streams; ++stream) {
                                        Floats& sum = sums[stream * Rows + row];
                                        sum = Loader::multiply_add(sum, a_vector, b_vectors[stream][i]);
                                      }
                                    }
                                  }
                                  a += Rows * kVectors<Loader> * kLanes;
                                });
  if constexpr (requires { Loader::to_floats(Floats{}); }) {
    TREADLE_UNROLL
    for (Floats& sum : sums) sum = Loader::to_floats(sum);
  }
  return sums;
}

template <typename Loader, bool FullCacheLines, int Rows = kDotRows<Loader>>
__attribute__((noinline)) void run_dot_loop(const StreamedRows& b, const StreamTable& table, const float* a,
                                            const GemvMatrix dots, float scale) {
  if constexpr (Rows > 1) {
    if (dots.lanes < Rows) return run_dot_loop<Loader, FullCacheLines, Rows / 2>(b, table, a, dots, scale);
  }
  constexpr int kBlockStreams = std::min(kStreams, kBlockRegisters / Rows);
  constexpr int kSums = kBlockStreams * Rows;
  constexpr int kSumsPerVector = std::min(kSums, kLanes);
  constexpr bool kHasMoreBlocks = Rows == kDotRows<Loader> && Rows < kMaxGemvRows;
  const int64_t head_floats = count_gemv_floats(dots.lanes, b.rows.width);
  const StreamReader<Loader, FullCacheLines> reader(b.rows);
  table.for_each_row_group(
      b.heads, b.head_stride, [&](const RowPointers& pointers) __attribute__((always_inline)) {
        const int64_t stream_stride = pointers.stream_spacing * dots.lanes;
        _Pragma("GCC unroll 1") for (int first_stream = 0; first_stream < kStreams;
                                     first_stream += kBlockStreams) {
          const float* a_block = a + pointers.head * head_floats;
          float* out = dots.get_address(pointers.head, pointers.first_row) + first_stream * stream_stride;
          const float* end = out + dots.lanes;
          do {
            const auto sums = dot_block<Loader, Rows, kBlockStreams>(reader, pointers, first_stream, a_block);
            std::array<float, std::max(kSums, kLanes)> totals;
            TREADLE_UNROLL
            for (int first = 0; first < kSums; first += kSumsPerVector)
              store(&totals[first],
                    scale * reduce_vectors<kSumsPerVector>([&](int i) { return sums[first + i]; }));
            TREADLE_UNROLL
            for (int stream = 0; stream < kBlockStreams; ++stream)
              __builtin_memcpy(out + stream * stream_stride, &totals[stream * Rows], Rows * sizeof(float));
          } while (kHasMoreBlocks && (out += Rows) != end);
        }
      });
}

// Returns one operand of multiply_add per Loader::kStreamsPerWord streams.
template <typename Loader>
TREADLE_INLINE auto make_axpy_terms(const auto& b_vectors) {
  if constexpr (Loader::kStreamsPerWord == 1) {
    return b_vectors;
  } else {
    std::array<typename Loader::Vectors, kStreams / 2> terms;
    TREADLE_UNROLL
    for (int term = 0; term < kStreams / 2; ++term)
      terms[term] = Loader::pair_streams(b_vectors[2 * term][0], b_vectors[2 * term + 1][0]);
    return terms;
  }
}

// Advances `sums` to the next block.
template <typename Loader, int Rows, typename Reader>
TREADLE_INLINE void axpy_block(const Reader& reader, const RowPointers& pointers, const float* weight_data,
                               int64_t stream_stride, float*& sums) {
  constexpr int kTerms = kStreams / Loader::kStreamsPerWord;
  constexpr bool kHoldsWeights = Rows * kTerms <= kBlockRegisters;
  const auto broadcast_weight = [=](int row, int term) {
    return splat(weight_data[term * Loader::kStreamsPerWord * stream_stride + row]);
  };
  std::array<std::array<Floats, kTerms>, Rows> weights;
  TREADLE_UNROLL
  for (int i = 0; kHoldsWeights && i < Rows * kTerms; ++i)
    weights[i % Rows][i / Rows] = broadcast_weight(i % Rows, i / Rows);
  reader.read(pointers, 0, [&](const auto& b_vectors) __attribute__((always_inline)) {
    const auto values = make_axpy_terms<Loader>(b_vectors);
    TREADLE_UNROLL
    for (int row = 0; row < Rows; ++row, sums += kVectors<Loader> * kLanes) {
      typename Loader::Vectors row_sums;
      TREADLE_UNROLL
      for (int i = 0; i < kVectors<Loader>; ++i) row_sums[i] = load(sums + i * kLanes);
      TREADLE_UNROLL
      for (int term = 0; term < kTerms; ++term) {
        const Floats weight = kHoldsWeights ? weights[row][term] : broadcast_weight(row, term);
        TREADLE_UNROLL
        for (int i = 0; i < kVectors<Loader>; ++i)
          row_sums[i] = Loader::multiply_add(row_sums[i], weight, values[term][i]);
      }
      TREADLE_UNROLL
      for (int i = 0; i < kVectors<Loader>; ++i) store(sums + i * kLanes, row_sums[i]);
    }
  });
}

// Every block has kAxpyRows rows, except the last, which has LastRows.
template <typename Loader, bool FullCacheLines, int LastRows = kAxpyRows<Loader>>
__attribute__((noinline)) void run_axpy_loop(const StreamedRows& b, const StreamTable& table,
                                             const GemvMatrix weights, int64_t count, float* buffer) {
  if constexpr (LastRows > 1) {
    if ((count - 1) % kAxpyRows<Loader> + 1 < LastRows)
      return run_axpy_loop<Loader, FullCacheLines, LastRows - 1>(b, table, weights, count, buffer);
  }
  const int64_t head_floats = count_gemv_floats(count, b.rows.width);
  const StreamReader<Loader, FullCacheLines> reader(b.rows);
  table.for_each_row_group(
      b.heads, b.head_stride, [&](const RowPointers& pointers) __attribute__((always_inline)) {
        const float* weight_data = weights.get_address(pointers.head, pointers.first_row);
        const int64_t stream_stride = pointers.stream_spacing * weights.lanes;
        float* sums = buffer + pointers.head * head_floats;
        if constexpr (kAxpyRows<Loader> < kMaxGemvRows * Loader::kStreamsPerWord) {
          for (const float* last = weight_data + count - LastRows; weight_data != last;
               weight_data += kAxpyRows<Loader>)
            axpy_block<Loader, kAxpyRows<Loader>>(reader, pointers, weight_data, stream_stride, sums);
        }
        axpy_block<Loader, LastRows>(reader, pointers, weight_data, stream_stride, sums);
      });
}

// Adds convert(row, partial sums) to `sums`.
template <typename Loader, typename Convert>
void add_head_sums(float* buffer, int64_t count, int64_t width, float* sums, Convert convert) {
  const int64_t stride = pad_to_vectors(width);
  for_each_in_buffer<Loader, kAxpyRows<Loader>>(
      buffer, count, width, [=](int64_t row, int64_t first, const float* vectors) {
        const auto ordered = Loader::restore_order(load_as<typename Loader::Vectors>(vectors));
        TREADLE_UNROLL
        for (int i = 0; i < kVectors<Loader>; ++i) {
          float* sum = sums + row * stride + first + i * kLanes;
          if (first + i * kLanes < width) store(sum, load(sum) + convert(row, ordered[i]));
        }
      });
}

// Lanes past a.count repeat the last row.
template <typename Loader>
void pack_gemv_rows(const RowSet a, float* buffer) {
  for_each_in_buffer<Loader, kDotRows<Loader>>(
      buffer, count_lanes(a.count), a.width, [&](int64_t row, int64_t first, float* to) {
        store_as(to,
                 Loader::template read<typename Loader::Type>(a[std::min(row, a.count - 1)], first, a.width));
      });
}

template <typename Loader>
void compute_dots(const StreamedRows& b, const StreamTable& table, const float* a, const GemvMatrix& dots,
                  float scale) {
  (has_full_cache_lines<Loader>(b.rows)
       ? run_dot_loop<Loader, true>
       : run_dot_loop<Loader, false>)(b, table, a, dots, scale * kResultFactor<Loader>);
}

template <typename Loader>
void compute_axpy(const StreamedRows& b, const StreamTable& table, const GemvMatrix& weights, int64_t count,
                  float* partial_sums) {
  (has_full_cache_lines<Loader>(b.rows)
       ? run_axpy_loop<Loader, true>
       : run_axpy_loop<Loader, false>)(b, table, weights, count, partial_sums);
}

template <typename Loader>
void add_partial_sums(const StreamedRows& b, float* partial_sums, const GemvAccumulator& sums) {
  const int64_t head_floats = count_gemv_floats(sums.count, b.rows.width);
  for (int64_t head = 0; head < b.heads; ++head)
    add_head_sums<Loader>(partial_sums + head * head_floats, sums.count, b.rows.width,
                          sums.data + head * sums.head_stride,
                          [](int64_t /*row*/, Floats values) { return values * kResultFactor<Loader>; });
}

}  // namespace treadle::cpu::TREADLE_ISA
