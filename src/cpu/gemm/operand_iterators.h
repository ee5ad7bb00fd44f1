// How the GEMM microkernel advances through its operands along K. Each iterator minimizes its registers and
// its instructions per iteration, because with few rows the loop is bound by instruction issue.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

// One pointer per row, and a shared offset.
template <int Rows, int Fold = 1>
struct RowMajorA {
  std::array<const std::byte*, Rows> rows;
  int64_t offset = 0;

  TREADLE_INLINE RowMajorA(const OperandA& a, int64_t first_row) {
    TREADLE_UNROLL
    for (int i = 0; i < Rows; ++i)
      rows[i] = a.rows.get_address(Fold == 1 ? first_row + i : std::min(first_row + i, a.rows.count - 1));
  }
  TREADLE_INLINE Floats broadcast_word(int row) const {
    return Fold == 1 ? splat(read<float>(rows[row] + offset)) : broadcast_word_pair(rows[row] + offset);
  }
  TREADLE_INLINE void advance() {
    offset += Fold * kWordBytes;
    asm("" : "+r"(offset));  // keeps GCC from incrementing each row pointer instead
  }
};

// One pointer for all rows.
template <int Rows, int Fold = 1>
struct ColumnMajorA {
  const std::byte* words;
  int64_t k_stride;

  TREADLE_INLINE ColumnMajorA(const OperandA& a, int64_t first_row)
      : words(a.rows.base + first_row * kWordBytes), k_stride(a.k_stride) {}
  TREADLE_INLINE Floats broadcast_word(int row) const { return splat(read<float>(words + row * kWordBytes)); }
  TREADLE_INLINE void advance() { words += k_stride; }
};

struct PackedBIterator {
  const float* words;
  int64_t k_stride;

  PackedBIterator(const PackedB& b, int64_t column)
      : words(b.words + column / kPanelColumns * b.panel_stride + column % kPanelColumns),
        k_stride(b.k_stride) {}

  template <size_t Vectors>
  TREADLE_INLINE void read_next(std::array<Floats, Vectors>& vectors) {
    TREADLE_UNROLL
    for (size_t j = 0; j < Vectors; ++j) vectors[j] = load(words + j * kLanes);
    words += k_stride;
  }
};

}  // namespace treadle::cpu::TREADLE_ISA
