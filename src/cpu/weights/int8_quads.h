// The int8-quads compute type, for ActivationFormat::kInt8: its activations, and its instructions.
//
// An `Instruction` sums the products of one group of columns exactly. It defines:
//   kOffset                                  added to each weight code, to make it unsigned
//   Sums                                     the accumulator
//   multiply_add(sums, weights, activations)
//   widen(sums)                              the sum of each 32-bit lane
#pragma once

#include "cpu/gemm/pack.h"
#include "cpu/processor.h"
#include "cpu/simd/math.h"
#include "cpu/storage/mxfp4.h"
#include "cpu/weights/weight_kernel.h"

namespace treadle::cpu::TREADLE_ISA {

static_assert(kActivationBlockColumns == kGroupColumns);

// One group of activations in each lane.
using GroupValues = std::array<Floats, kGroupColumns>;

struct RoundedGroups {
  std::array<Ints, kGroupColumns> integers;  // in the low bits of each lane
  Floats scales;
};

// Returns up to kLanes rows of up to kGroupColumns, padded with zeros.
inline GroupValues transpose_groups(const RowSet& rows) {
  GroupValues values;
  if (rows.width < kGroupColumns) values = {};
  transpose_rows(rows, reinterpret_cast<float*>(values.data()), kLanes);
  return values;
}

inline Floats find_max_abs(const GroupValues& values) {
  Floats max_abs{};
  for (const Floats value : values) max_abs = max_magnitude(max_abs, abs(value));
  return max_abs;
}

// ActivationFormat::kInt8: select_scale and Int8::round, in every lane.
inline RoundedGroups round_to_int8(const GroupValues& values) {
  const Floats max_abs = find_max_abs(values);
  const Floats divisors = max(max_abs / Int8::kMax, splat(FLT_MIN));
  RoundedGroups rounded;
  rounded.scales = max_abs <= FLT_MAX ? (max_abs == 0 ? Floats{} : divisors) : splat(NAN);
  for (int64_t i = 0; i < kGroupColumns; ++i)
    rounded.integers[i] = bit_cast_vector<Ints>(values[i] / divisors + kRoundingBias);
  return rounded;
}

// Returns the low bytes of four vectors, `stride` apart, as one word per lane.
TREADLE_INLINE Bytes pack_low_bytes(const Ints* integers, int64_t stride) {
  Words word{};
  TREADLE_UNROLL
  for (int i = 0; i < 4; ++i) word |= (bit_cast_vector<Words>(integers[i * stride]) & 0xff) << 8 * i;
  return bit_cast_vector<Bytes>(word);
}

#ifdef TREADLE_HAS_INT8_QUADS
// vpdpbusd or sdot.
struct QuadInstruction {
  static constexpr int kOffset = kInt8QuadOffset;
  using Sums = Ints;

  static TREADLE_INLINE Sums multiply_add(Sums sums, Bytes weights, Bytes activations) {
    return dot_int8_quads(sums, weights, activations);
  }
  static TREADLE_INLINE Ints widen(Sums sums) { return sums; }
};
#endif

#ifdef TREADLE_HAS_INT8_PAIRS
// vpmaddubsw with 16-bit sums, only for MXFP4. The sums may wrap on the way, but a lane's 16 products of a
// group end within 16 * 12 * 128.
struct PairInstruction {
  static constexpr int kOffset = kMaxMxfp4Code;
  using Sums = uint16_t __attribute__((vector_size(kVectorBytes)));

  static TREADLE_INLINE Sums multiply_add(Sums sums, Bytes weights, Bytes activations) {
    return dot_int8_pairs(sums, weights, activations);
  }
  static TREADLE_INLINE Ints widen(Sums sums) {
    return multiply_int16_pairs(bit_cast_vector<Halfwords>(sums), Halfwords{} + 1);
  }
};
#endif

// Returns the initial sums that cancel what the offset of the weights adds for a group of `activations`.
template <typename Instruction>
TREADLE_INLINE Instruction::Sums cancel_offset(std::span<const Bytes> activations) {
  typename Instruction::Sums sums{};
  for (const Bytes codes : activations)
    sums = Instruction::multiply_add(sums, Bytes{} + static_cast<int8_t>(Instruction::kOffset), codes);
  return -sums;
}

// Returns get_kernel(the best Instruction of this processor for MXFP4), or null if it has none.
template <typename GetKernel>
const WeightKernel* dispatch_mxfp4_instruction([[maybe_unused]] GetKernel get_kernel) {
#ifdef TREADLE_HAS_INT8_QUADS
  if (has_int8_dot_product()) return get_kernel(QuadInstruction{});
#endif
#ifdef TREADLE_HAS_INT8_PAIRS
  return get_kernel(PairInstruction{});
#else
  return nullptr;
#endif
}

}  // namespace treadle::cpu::TREADLE_ISA
