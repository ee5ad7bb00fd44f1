// A warp's GEMM on mma.sync, for the general attention and grouped GEMM kernels.
#pragma once

#include "cuda/tile/shared_tile.h"

namespace treadle::cuda {

constexpr int kTileSide = 16;  // of an operand's fragment, in rows or columns
constexpr int kRowLanes = 4;   // lanes that share each row of Accumulator

// A warp's fp32 matrix in registers. A lane holds kOwnRows x kOwnColumns of it, numbered r and c.
template <int Rows, int Columns>
struct Accumulator {
  static constexpr int kOwnRows = Rows / 8;
  static constexpr int kOwnColumns = Columns / 4;

  std::array<std::array<std::array<float, 4>, Columns / 8>, Rows / kTileSide> tiles{};

  TREADLE_DEVICE float& operator()(int r, int c) { return tiles[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  TREADLE_DEVICE float operator()(int r, int c) const { return tiles[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls visit(r, c, value) on what this lane holds.
  template <typename Visit>
  TREADLE_DEVICE void for_each(Visit visit) {
    TREADLE_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      TREADLE_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) visit(r, c, (*this)(r, c));
    }
  }

  // Writes this lane's part of row r, up to `width`.
  template <typename Element>
  TREADLE_DEVICE void store_row(int r, Row to, int width) const;
  // The same, to floats that are aligned and padded to whole packs.
  TREADLE_DEVICE void store_floats(int r, Row to, int width) const;
};

TREADLE_DEVICE int get_lane_row(int r) { return r * 8 + get_lane_index() / kRowLanes; }
TREADLE_DEVICE int get_column_offset(int c) { return c / 2 * 8 + c % 2; }  // from the lane's first column
TREADLE_DEVICE int get_lane_column(int c) { return get_lane_index() % kRowLanes * 2 + get_column_offset(c); }

template <typename Element>
TREADLE_DEVICE void store_pair(std::byte* to, float first, float second) {
  if constexpr (sizeof(Element) == 2) {
    write(to, round_pair<Element>(first, second));
  } else {
    write(to, first);
    write(to + sizeof(float), second);
  }
}

template <int Rows, int Columns>
template <typename Element>
TREADLE_DEVICE void Accumulator<Rows, Columns>::store_row(int r, Row to, int width) const {
  const bool has_pairs =
      to.stride == sizeof(Element) && width % 2 == 0 && reinterpret_cast<uintptr_t>(to.data) % 4 == 0;
  const int a = width - get_lane_column(0);
  std::byte* own = to.offset_by(get_lane_column(0)).data;
  if (has_pairs) {
    TREADLE_UNROLL
    for (int c = 0; c < kOwnColumns; c += 2) {
      if (4 * c < a) store_pair<Element>(own + 4 * c * sizeof(Element), (*this)(r, c), (*this)(r, c + 1));
    }
    return;
  }
  TREADLE_UNROLL
  for (int c = 0; c < kOwnColumns; own += (c % 2 == 0 ? 1 : 7) * to.stride, ++c) {
    if (get_column_offset(c) >= a) continue;
    if constexpr (sizeof(Element) == 2) {
      write(own, static_cast<uint16_t>(round_pair<Element>((*this)(r, c), 0)));
    } else {
      write(own, (*this)(r, c));
    }
  }
}

template <int Rows, int Columns>
TREADLE_DEVICE void Accumulator<Rows, Columns>::store_floats(int r, Row to, int width) const {
  struct alignas(8) Pair {
    float first, second;
  };
  std::byte* own = to.data + get_lane_column(0) * sizeof(float);
  TREADLE_UNROLL
  for (int c = 0; c < kOwnColumns; c += 2) {
    if (4 * c < width) write(own + 4 * c * sizeof(float), Pair{(*this)(r, c), (*this)(r, c + 1)});
  }
}

// The contiguous axis of an operand's tile in shared memory: K, or M or N.
enum class Major : uint8_t { kK, kMn };

template <typename Element>
constexpr int kMmaK = 32 / sizeof(Element);

enum class MmaOperand : uint8_t { kA, kB };

// 16 of M or N by one K step: one A fragment of mma(), or two B fragments, each in neighboring
// registers. Floats take their K indices in the order 0 2 4 6 1 3 5 7, which is how Accumulator holds its
// columns.
template <MmaOperand Which, Major How, typename Element>
TREADLE_DEVICE Fragment load_fragment(SharedTile<Element> tile, int index, int k) {
  const auto get_index_half = [](int word) { return Which == MmaOperand::kA ? word % 2 : word / 2; };
  const auto get_k_half = [](int word) { return Which == MmaOperand::kA ? word / 2 : word % 2; };
  if constexpr (sizeof(Element) == 4) {
    Fragment fragment;
    TREADLE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int own_index = index + get_lane_row(get_index_half(word));
      const int own_k = k + get_lane_column(get_k_half(word));
      fragment[word] =
          read<uint32_t>(How == Major::kK ? tile.at(own_index, own_k) : tile.at(own_k, own_index));
    }
    return fragment;
  } else {
    index += 8 * get_index_half(get_lane_index() / 8);
    k += 8 * get_k_half(get_lane_index() / 8);
    const int row = get_lane_index() % 8;
    return load_matrices<How == Major::kMn>(How == Major::kK ? tile.at(index + row, k)
                                                             : tile.at(k + row, index));
  }
}

// tf32 keeps 11 bits, so a float is split into a high part and a residual, and takes three MMAs (3xTF32).
// They are added outside the tensor core, whose truncation would build up over a long sum.
TREADLE_DEVICE void mma_floats(std::array<float, 4>& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  const auto get_high = [](uint32_t bits) { return bits & 0xffffe000; };
  const auto get_residual = [&](uint32_t bits) {
    return std::bit_cast<uint32_t>(std::bit_cast<float>(bits) - std::bit_cast<float>(get_high(bits)));
  };
  const Fragment high_parts = {get_high(a[0]), get_high(a[1]), get_high(a[2]), get_high(a[3])};

  std::array<float, 4> partial{};

  mma<float>(partial, high_parts, get_residual(b0), get_residual(b1));
  mma<float>(partial, {get_residual(a[0]), get_residual(a[1]), get_residual(a[2]), get_residual(a[3])},
             get_high(b0), get_high(b1));
  TREADLE_UNROLL
  for (float& value : partial) value = std::isnan(value) ? 0 : value;  // inf has no residual
  mma<float>(partial, high_parts, get_high(b0), get_high(b1));
  TREADLE_UNROLL
  for (int i = 0; i < 4; ++i) sums[i] += partial[i];
}

// One K step of sums += a @ b.
template <Major How, typename Element, int Rows, int Columns>
TREADLE_DEVICE void multiply_step(Accumulator<Rows, Columns>& sums,
                                  const std::array<Fragment, Rows / kTileSide>& a, SharedTile<Element> b,
                                  int k) {
  TREADLE_UNROLL
  for (int j = 0; j < Columns / kTileSide; ++j) {
    // A branch that is never taken, or the compiler starts all of a wide GEMM of floats at once, and
    // spills.
    if (sizeof(Element) == 4 && j % 2 == 1) require(b.offset >= 0, "a tile must lie in shared memory");
    const Fragment b_fragment = load_fragment<MmaOperand::kB, How>(b, j * kTileSide, k);
    TREADLE_UNROLL
    for (int i = 0; i < Rows / kTileSide; ++i) {
      TREADLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if constexpr (sizeof(Element) == 4) {
          mma_floats(sums.tiles[i][2 * j + half], a[i], b_fragment[2 * half], b_fragment[2 * half + 1]);
        } else {
          mma<Element>(sums.tiles[i][2 * j + half], a[i], b_fragment[2 * half], b_fragment[2 * half + 1]);
        }
      }
    }
  }
}

// sums += a @ b, both in shared memory.
template <Major MajorA, Major MajorB, typename Element, int Rows, int Columns>
TREADLE_DEVICE void multiply(Accumulator<Rows, Columns>& sums, SharedTile<Element> a, SharedTile<Element> b,
                             int k) {
  constexpr int kStep = kMmaK<Element>;
  const auto step = [&](int first) {
    std::array<Fragment, Rows / kTileSide> fragments;
    TREADLE_UNROLL
    for (int i = 0; i < Rows / kTileSide; ++i)
      fragments[i] = load_fragment<MmaOperand::kA, MajorA>(a, i * kTileSide, first);
    multiply_step<MajorB>(sums, fragments, b, first);
  };
  // Several steps at once let their loads run ahead of their MMAs.
  constexpr int kRun = sizeof(Element) == 2 ? 4 * kStep : kStep;
  int first = 0;
  TREADLE_NO_UNROLL
  for (; first + kRun <= k; first += kRun) {
    TREADLE_UNROLL
    for (int i = 0; i < kRun; i += kStep) step(first + i);
  }
  TREADLE_NO_UNROLL
  for (; first < k; first += kStep) step(first);
}

// Rows 16 `tile` and on of `sums`, and one step of its columns, as an A fragment.
template <typename Element, int Rows, int Columns>
TREADLE_DEVICE Fragment make_fragment(const Accumulator<Rows, Columns>& sums, int tile, int first) {
  Fragment fragment;
  TREADLE_UNROLL
  for (int word = 0; word < 4; ++word) {
    const int r = 2 * tile + word % 2;
    if constexpr (sizeof(Element) == 4) {
      fragment[word] = std::bit_cast<uint32_t>(sums(r, first / 4 + word / 2));
    } else {
      const int c = first / 4 + word / 2 * 2;
      fragment[word] = round_pair<Element>(sums(r, c), sums(r, c + 1));
    }
  }
  return fragment;
}

// sums += a @ b, where `a` is in registers and `b` is N-major.
template <typename Element, int Rows, int K, int Columns>
TREADLE_DEVICE void multiply(Accumulator<Rows, Columns>& sums, const Accumulator<Rows, K>& a,
                             SharedTile<Element> b) {
  TREADLE_UNROLL
  for (int first = 0; first < K; first += kMmaK<Element>) {
    std::array<Fragment, Rows / kTileSide> fragments;
    TREADLE_UNROLL
    for (int i = 0; i < Rows / kTileSide; ++i) fragments[i] = make_fragment<Element>(a, i, first);
    multiply_step<Major::kMn>(sums, fragments, b, first);
  }
}

}  // namespace treadle::cuda
