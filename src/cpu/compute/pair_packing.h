// Packing for the compute types with two 16-bit elements per word. It copies bits, and converts nothing.
#pragma once

#include "cpu/gemm/pack_loops.h"

namespace treadle::cpu::TREADLE_ISA {

// Calls `function` with a 16-bit element tag for `rows`, which are read 2 * kLanes elements at a time.
template <typename Function>
TREADLE_INLINE auto dispatch_pair_access(const RowSet& rows, Function function) {
  return rows.has_full_vectors(2 * kLanes) ? function(Unchecked<BFloat16>{}) : function(BFloat16{});
}

struct PairReader {
  template <typename Function>
  static TREADLE_INLINE void dispatch(const RowSet& rows, Function function) {
    const int64_t width = rows.width;
    dispatch_pair_access(rows, [&]<typename Element>(Element) {
      function([width](Row row, int64_t word) { return load_raw<Floats, Element>(row, 2 * word, width); });
    });
  }
};

// Interleaves the 16-bit elements in the low (Half = 0) or high half of two vectors.
template <int Half>
TREADLE_INLINE Floats interleave(Floats first, Floats second) {
  return shuffle_shorts<[](int i) { return Half * kLanes + i / 2 + i % 2 * 2 * kLanes; }>(first, second);
}

// Packs rows 2i and 2i + 1 into word i of each column. Unless `Microkernel` is void, squares[row] receives a
// vector whose lanes sum to the row's squared norm.
template <typename Element, typename Microkernel = void>
void interleave_rows(const RowSet rows, const PackedB layout, float* buffer, Floats* squares = nullptr) {
  for (int64_t pair = 0; pair < layout.k_words; ++pair) {
    const bool has_odd = 2 * pair + 1 < rows.count;
    const Row even = rows[2 * pair];
    const Row odd = rows[2 * pair + (has_odd ? 1 : 0)];
    std::array<Floats, 2> sums{};
    for (uint64_t column = 0; column < static_cast<uint64_t>(layout.columns); column += 2 * kLanes) {
      const auto first = load_raw<Floats, Element>(even, column, rows.width);
      const auto second = has_odd ? load_raw<Floats, Element>(odd, column, rows.width) : Floats{};
      float* out = buffer + column / kPanelColumns * layout.panel_stride + pair * layout.k_stride +
                   column % kPanelColumns;
      store(out, interleave<0>(first, second));
      store(out + kLanes, interleave<1>(first, second));
      if constexpr (!std::is_void_v<Microkernel>) {
        sums[0] = Microkernel::multiply_add(sums[0], first, first);
        sums[1] = Microkernel::multiply_add(sums[1], second, second);
      }
    }
    if constexpr (!std::is_void_v<Microkernel>) {
      squares[2 * pair] = sums[0];
      squares[2 * pair + 1] = sums[1];
    }
  }
}

// The part of a GEMV loader for axpy, which sums over rows: a word holds the same channel of two streams. The
// shuffles stay within 128-bit lanes, where they are cheapest.
struct StreamPairing {
  using Vectors = std::array<Floats, 2>;
  static constexpr int kStreamsPerWord = 2;

  static TREADLE_INLINE Vectors pair_streams(Floats first, Floats second) {
    return {
        shuffle_shorts<[](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes; }>(first, second),
        shuffle_shorts<[](int i) { return i / 8 * 8 + i % 8 / 2 + i % 2 * 2 * kLanes + 4; }>(first, second)};
  }
  static TREADLE_INLINE Vectors restore_order(Vectors sums) {
    return {shuffle<[](int i) { return i / 8 * 4 + i % 4 + i % 8 / 4 * kLanes; }>(sums[0], sums[1]),
            shuffle<[](int i) { return (kLanes + i) / 8 * 4 + i % 4 + (kLanes + i) % 8 / 4 * kLanes; }>(
                sums[0], sums[1])};
  }
};

inline void pack_row_pairs(const RowSet& rows, const PackedB& layout, float* buffer) {
  dispatch_pair_access(rows,
                       [&]<typename Element>(Element) { interleave_rows<Element>(rows, layout, buffer); });
}

}  // namespace treadle::cpu::TREADLE_ISA
