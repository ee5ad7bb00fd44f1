// The GEMM microkernel for compute types that multiply in vector registers: an outer product of broadcast
// words of A and vectors of B. multiply_tile<Microkernel> implements GemmKernels::multiply.
//
// On large bf16 GEMMs it reaches 76 to 88% of the instruction's peak on Zen 5.
#pragma once

#include "core/attention_problem.h"
#include "cpu/gemm/operand_iterators.h"
#include "cpu/gemm/register_epilogues.h"

namespace treadle::cpu::TREADLE_ISA {

struct GemmArguments {
  const OperandA& a;
  const PackedB& b;
  const Accumulator& c;
  Prefetcher& prefetcher;
};

// The defaults of a `Microkernel`, which derives from this, hides what differs, and adds
// `static Floats multiply_add(Floats sum, Floats a, Floats b)`.
struct VectorMicrokernel {
  // With 32 registers the register tile is 6 rows x 4 vectors, plus 4 vectors of B and one broadcast: 10
  // loads for 24 multiply-adds. x86 has general registers for at most 10 row pointers.
  static constexpr int kMaxVectors = kRegisters / 8;
  static constexpr int get_tile_rows(int vectors) { return std::min(10, kRegisters * 3 / 4 / vectors); }

  // Up to kMaxGemvRows columns take a GEMV instead, so only wider vectors are ever folded.
  static constexpr bool kSupportsFolding = kLanes > kMaxGemvRows;

  template <int Rows, int Vectors>
  static TREADLE_INLINE void finish_tile(RegisterTile<Rows, Vectors>& sums, const GemmArguments& gemm,
                                         int64_t row, int64_t column) {
    store_tile<Rows, Vectors>(sums, gemm.c, row, column);
  }
};

// The K loop.
template <typename Microkernel, int Rows, int Vectors, typename IteratorA>
TREADLE_INLINE void accumulate_tile(IteratorA a, PackedBIterator b, int64_t k_words, Prefetcher& prefetcher,
                                    RegisterTile<Rows, Vectors>& sums) {
  while (k_words > 0) {
    prefetcher.prefetch_next();
    int64_t iterations = std::min(k_words, prefetcher.get_interval());
    k_words -= iterations;
    do {
      std::array<Floats, Vectors> b_vectors;
      b.read_next(b_vectors);
      TREADLE_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Floats word = a.broadcast_word(i);
        TREADLE_UNROLL
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = Microkernel::multiply_add(sums[i][j], word, b_vectors[j]);
      }
      a.advance();
    } while (--iterations != 0);
  }
}

// rows.size() is a multiple of Rows.
template <typename Microkernel, template <int, int> typename IteratorA, int Rows, int Vectors>
void multiply_register_tiles(const GemmArguments& gemm, Interval rows, int64_t column) {
  const PackedBIterator b(gemm.b, column);
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    RegisterTile<Rows, Vectors> sums{};
    accumulate_tile<Microkernel, Rows, Vectors>(IteratorA<Rows, 1>(gemm.a, row), b, gemm.b.k_words,
                                                gemm.prefetcher, sums);
    Microkernel::template finish_tile<Rows, Vectors>(sums, gemm, row, column);
  }
}

// Computes all rows of C for `Vectors` vectors of columns.
template <typename Microkernel, template <int, int> typename IteratorA, int Vectors>
void multiply_micropanel(const GemmArguments& gemm, int64_t column) {
  constexpr int kRows = Microkernel::get_tile_rows(Vectors);
  static constexpr auto kKernelsByRows = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{&multiply_register_tiles<Microkernel, IteratorA, Index + 1, Vectors>...};
  }(std::make_integer_sequence<int, kRows>{});

  // Tile heights differ by at most 1, because a short edge tile has too few accumulators to hide the latency.
  const int64_t rows = gemm.a.rows.count;
  const int64_t tile_count = ceil_div(rows, kRows);
  int64_t height = std::min<int64_t>(kRows, rows);
  while (rows <= tile_count * (height - 1)) --height;
  const int64_t tall_rows = (rows - tile_count * (height - 1)) * height;
  kKernelsByRows[height - 1](gemm, {0, tall_rows}, column);
  if (tall_rows < rows) kKernelsByRows[height - 2](gemm, {tall_rows, rows}, column);
}

template <typename Microkernel, int Vectors = Microkernel::kMaxVectors>
void multiply_micropanels(const GemmArguments& gemm, int64_t column = 0) {
  const bool is_row_major = gemm.a.k_stride == kWordBytes;
  for (; column + Vectors * kLanes <= gemm.b.columns; column += Vectors * kLanes) {
    is_row_major ? multiply_micropanel<Microkernel, RowMajorA, Vectors>(gemm, column)
                 : multiply_micropanel<Microkernel, ColumnMajorA, Vectors>(gemm, column);
  }
  if constexpr (Vectors > 1) {
    if (column < gemm.b.columns) multiply_micropanels<Microkernel, Vectors - 1>(gemm, column);
  }
}

// Returns a lower bound, over which the Prefetcher spreads its work.
template <typename Microkernel>
int64_t count_register_tiles(const OperandA& a, const PackedB& b) {
  constexpr int kColumns = Microkernel::kMaxVectors * kLanes;
  if (b.columns < kColumns) return ceil_div(a.rows.count, Microkernel::get_tile_rows(1));
  return ceil_div(a.rows.count, Microkernel::get_tile_rows(Microkernel::kMaxVectors)) *
         (b.columns / kColumns);
}

// With a folded B, each word of A is used too briefly to hide the latency of the L2 cache.
TREADLE_INLINE void prefetch_row_starts(const GemmArguments& gemm, Interval rows) {
  const int64_t bytes = std::min(8 * kCacheLine, gemm.b.k_words * kWordBytes);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const std::byte* start = gemm.a.rows.get_address(row);
    for (int64_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(start + offset);
  }
}

template <typename Microkernel>
void multiply_folded(const GemmArguments& gemm) {
  const PackedBIterator b(gemm.b, 0);
  for (int64_t row = 0; row < gemm.a.rows.count; row += kFoldedRows) {
    prefetch_row_starts(gemm, {row + kFoldedRows, std::min(row + 2 * kFoldedRows, gemm.a.rows.count)});
    RegisterTile<kFoldedRows, kFold> sums{};
    accumulate_tile<Microkernel, kFoldedRows, kFold>(RowMajorA<kFoldedRows, kFold>(gemm.a, row), b,
                                                     gemm.b.k_words / kFold, gemm.prefetcher, sums);
    RegisterTile<kFoldedRows, 1> unfolded;
    TREADLE_UNROLL
    for (int i = 0; i < kFoldedRows; ++i) unfolded[i][0] = add_adjacent_lanes(sums[i][0], sums[i][1]);
    store_tile<kFoldedRows, 1>(unfolded, gemm.c, row, 0);
  }
}

template <typename Microkernel>
void multiply_tile(const OperandA& a, const PackedB& b, const Accumulator& c, PrefetchList prefetch) {
  if constexpr (Microkernel::kSupportsFolding) {
    if (b.fold > 1) {
      Prefetcher prefetcher(prefetch, ceil_div(a.rows.count, kFoldedRows), b.k_words / kFold);
      return multiply_folded<Microkernel>({a, b, c, prefetcher});
    }
  }
  Prefetcher prefetcher(prefetch, count_register_tiles<Microkernel>(a, b), b.k_words);
  multiply_micropanels<Microkernel>({a, b, c, prefetcher});
}

}  // namespace treadle::cpu::TREADLE_ISA
