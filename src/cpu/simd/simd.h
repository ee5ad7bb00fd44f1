// Loads, stores, shuffles and reductions, written once on top of the header of the ISA being compiled.
#pragma once

#include <array>

#include <utility>

#include TREADLE_ISA_HEADER

namespace treadle::cpu::TREADLE_ISA {

constexpr int64_t kVectorBytes = sizeof(Floats);

// Loops over registers must unroll completely, or their arrays live on the stack.
#define TREADLE_UNROLL _Pragma("GCC unroll 32")

TREADLE_INLINE Floats load(const float* address) { return load_as<Floats>(address); }
TREADLE_INLINE void store(float* address, Floats value) { store_as(address, value); }

// Two words from memory, repeated to fill a vector.
TREADLE_INLINE Floats broadcast_word_pair(const std::byte* address) {
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  return bit_cast_vector<Floats>(read<uint64_t>(address) + Pairs{});
}

// The first and the second bf16 of each lane.
TREADLE_INLINE Floats unpack_even_bf16(Words pairs) { return bit_cast_vector<Floats>(pairs << 16); }
TREADLE_INLINE Floats unpack_odd_bf16(Words pairs) { return bit_cast_vector<Floats>(pairs & 0xffff0000); }

// Lane i of the result is lane SourceIndex(i) of a and b laid end to end.
template <auto SourceIndex>
TREADLE_INLINE Floats shuffle(Floats a, Floats b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
    return __builtin_shufflevector(a, b, SourceIndex(Lane)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// The same for 16-bit elements.
template <auto SourceIndex>
TREADLE_INLINE Floats shuffle_shorts(Floats a, Floats b) {
  using Elements = uint16_t __attribute__((vector_size(kVectorBytes)));
  return [&]<int... Index>(std::integer_sequence<int, Index...>) {
    return bit_cast_vector<Floats>(__builtin_shufflevector(
        bit_cast_vector<Elements>(a), bit_cast_vector<Elements>(b), SourceIndex(Index)...));
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

// Lane i of vector j of the result is element i * Count + j of `vectors` laid end to end.
template <size_t Count>
TREADLE_INLINE std::array<Floats, Count> deinterleave(const std::array<Floats, Count>& vectors) {
  if constexpr (Count == 1) {
    return vectors;
  } else {
    std::array<std::array<Floats, Count / 2>, 2> halves;
    TREADLE_UNROLL
    for (size_t i = 0; i < Count / 2; ++i) {
      halves[0][i] = shuffle<[](int lane) { return 2 * lane; }>(vectors[2 * i], vectors[2 * i + 1]);
      halves[1][i] = shuffle<[](int lane) { return 2 * lane + 1; }>(vectors[2 * i], vectors[2 * i + 1]);
    }
    halves = {deinterleave(halves[0]), deinterleave(halves[1])};
    std::array<Floats, Count> result;
    TREADLE_UNROLL
    for (size_t i = 0; i < Count; ++i) result[i] = halves[i % 2][i / 2];
    return result;
  }
}

TREADLE_INLINE Floats abs(Floats x) {
  return bit_cast_vector<Floats>(bit_cast_vector<Words>(x) & 0x7fffffff);
}

// For non-negative arguments, compared by their bits, which order NaN above infinity.
TREADLE_INLINE Floats max_magnitude(Floats a, Floats b) {
  const auto a_bits = bit_cast_vector<Ints>(a);
  const auto b_bits = bit_cast_vector<Ints>(b);
  return bit_cast_vector<Floats>(a_bits > b_bits ? a_bits : b_bits);
}

inline Ints get_lane_indices() {
  Ints indices{};
  TREADLE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Returns the sums of adjacent lanes of a, followed by those of b.
TREADLE_INLINE Floats add_adjacent_lanes(Floats a, Floats b) {
  return shuffle<[](int lane) { return 2 * lane; }>(a, b) +
         shuffle<[](int lane) { return 2 * lane + 1; }>(a, b);
}

// One level of the tree in reduce_vectors, which merges the sums of Count vectors. The first two levels stay
// within 128-bit lanes, where shuffles are cheapest, and the others move whole 128-bit lanes.
template <int Count>
TREADLE_INLINE Floats merge_partial_sums(Floats a, Floats b) {
  if constexpr (Count <= 4) {
    return shuffle<[](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes; }>(a, b) +
           shuffle<[](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes + 1; }>(a, b);
  } else {
    return shuffle<[](int i) { return i / 4 * 8 + i % 4; }>(a, b) +
           shuffle<[](int i) { return i / 4 * 8 + i % 4 + 4; }>(a, b);
  }
}

// Lane i of the result is the sum of the lanes of vector(i), for i below VectorCount, a power of two.
template <int VectorCount = kLanes, int First = 0, int Count = kLanes, typename Vector>
TREADLE_INLINE Floats reduce_vectors(const Vector& vector) {
  if constexpr (Count == 1) {
    return vector(First);
  } else {
    const Floats low = reduce_vectors<VectorCount, First, Count / 2>(vector);
    if constexpr (Count > VectorCount) return merge_partial_sums<Count>(low, low);
    return merge_partial_sums<Count>(low, reduce_vectors<VectorCount, First + Count / 2, Count / 2>(vector));
  }
}

// Combines all lanes whose indices are equal modulo `period`, a power of two, and leaves the result in each.
template <int Distance = kLanes / 2, typename Combine>
TREADLE_INLINE Floats reduce_lanes(Floats value, int64_t period, Combine combine) {
  if constexpr (Distance > 0) {
    if (Distance >= period) {
      const Floats partner = shuffle<[](int lane) { return lane ^ Distance; }>(value, value);
      return reduce_lanes<Distance / 2>(combine(value, partner), period, combine);
    }
  }
  return value;
}

TREADLE_INLINE Floats reduce_sum(Floats value, int64_t period = 1) {
  return reduce_lanes(value, period, [](Floats a, Floats b) { return a + b; });
}

TREADLE_INLINE Floats reduce_max(Floats value, int64_t period = 1) {
  return reduce_lanes(value, period, [](Floats a, Floats b) { return max(a, b); });
}

using SquareTile = std::array<Floats, kLanes>;

// Swaps the off-diagonal blocks at every scale.
template <int Block = kLanes / 2>
TREADLE_INLINE void transpose(SquareTile& rows) {
  TREADLE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & Block) != 0) continue;
    const Floats upper = rows[row];
    const Floats lower = rows[row + Block];
    rows[row] = shuffle<[](int i) { return (i & Block) != 0 ? kLanes + i - Block : i; }>(upper, lower);
    rows[row + Block] =
        shuffle<[](int i) { return (i & Block) != 0 ? kLanes + i : i + Block; }>(upper, lower);
  }
  if constexpr (Block > 1) transpose<Block / 2>(rows);
}

}  // namespace treadle::cpu::TREADLE_ISA
