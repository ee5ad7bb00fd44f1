// The PackKernels whose K runs along the source rows, for any compute type of 32-bit words.
//
// `WordReader::dispatch(rows, function)` calls `function` with a callable that maps (row, word index) to the
// kLanes words there. The loops take their RowSet by value, so that the stores cannot alias it.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

template <typename ReadWords>
void transpose_words(const RowSet rows, ReadWords read_words, const PackedB& layout, float* buffer) {
  for (int64_t first = 0; first < layout.columns; first += kLanes) {
    float* out = buffer + first / kPanelColumns * layout.panel_stride + first % kPanelColumns;
    const int64_t count = rows.count - first;
    const int64_t k_stride = layout.k_stride;
    for (int64_t word = 0; word < layout.k_words; word += kLanes) {
      SquareTile square;
      TREADLE_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = i < count ? read_words(rows[first + i], word) : Floats{};
      transpose(square);
      TREADLE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(out + (word + i) * k_stride, square[i]);
    }
  }
}

// The folded layout is [word / kFold][row][word % kFold].
template <typename ReadWords>
void fold_words(const RowSet rows, ReadWords read_words, const PackedB& layout, float* buffer) {
  for (int64_t row = 0; row < kLanes; ++row) {
    for (int64_t word = 0; word < layout.k_words; word += kLanes) {
      const auto words = bit_cast_vector<std::array<float, kLanes>>(
          row < rows.count ? read_words(rows[row], word) : Floats{});
      TREADLE_UNROLL
      for (int i = 0; i < kLanes; i += kFold)
        __builtin_memcpy(buffer + (word + i) * kLanes + row * kFold, &words[i], kFold * kWordBytes);
    }
  }
}

template <typename WordReader>
void pack_copied_words(const RowSet& rows, int64_t stride, float* buffer) {
  WordReader::dispatch(rows, [rows, stride, buffer](auto read_words) {
    for (int64_t index = 0; index < rows.count; ++index) {
      const Row row = rows[index];
      for (int64_t word = 0; word < stride; word += kLanes)
        store(buffer + index * stride + word, read_words(row, word));
    }
  });
}

template <typename WordReader>
void pack_transposed_words(const RowSet& rows, const PackedB& layout, float* buffer) {
  WordReader::dispatch(rows, [&](auto read_words) { transpose_words(rows, read_words, layout, buffer); });
}

template <typename WordReader>
void pack_folded_words(const RowSet& rows, const PackedB& layout, float* buffer) {
  WordReader::dispatch(rows, [&](auto read_words) { fold_words(rows, read_words, layout, buffer); });
}

}  // namespace treadle::cpu::TREADLE_ISA
