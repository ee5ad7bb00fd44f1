// Lane and warp indices, and warp-level reductions and scans.
#pragma once

#include <numbers>
#include <utility>

#include "core/integers.h"
#include "cuda/ptx/device.h"

namespace treadle::cuda {

constexpr int kWarpLanes = 32;
constexpr float kLog2E = std::numbers::log2e_v<float>;

TREADLE_DEVICE int get_lane_index() { return get_thread_index() & (kWarpLanes - 1); }
TREADLE_DEVICE int get_warp_index() { return get_thread_index() >> 5; }
TREADLE_DEVICE int get_warp_count() { return get_thread_count() >> 5; }

// For a value that all lanes share. The compiler then knows that, and keeps it and what follows from it in
// uniform registers.
TREADLE_DEVICE int make_uniform(int value) { return static_cast<int>(warp_or(value)); }

// Over each aligned run of `Lanes` lanes; all of them get the result.
template <int Lanes, typename T>
TREADLE_DEVICE T sum_lanes(T value) {
  TREADLE_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2)
    value += shuffle(value, get_lane_index() ^ distance);
  return value;
}

template <int Lanes>
TREADLE_DEVICE float max_lanes(float value) {
  TREADLE_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2)
    value = fmaxf(value, shuffle(value, get_lane_index() ^ distance));
  return value;
}

// The bits from `begin` to `end`, which may lie outside the word.
TREADLE_DEVICE uint32_t make_bit_range(int begin, int end) {
  return make_low_bits(std::max(end, 0)) & ~make_low_bits(std::max(begin, 0));
}

// An inclusive prefix sum over the lanes.
template <typename T>
TREADLE_DEVICE T scan_lanes(T value) {
  TREADLE_UNROLL
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const T lower = shuffle(value, (get_lane_index() - distance) & (kWarpLanes - 1));
    if (get_lane_index() >= distance) value += lower;
  }
  return value;
}

// Writes `first` plus the index of each set bit, lane after lane, and returns how many the warp has written.
TREADLE_DEVICE int list_bits(uint32_t bits, int first, int32_t* to) {
  const int end = scan_lanes(count_ones(bits));
  for (; bits != 0; bits &= bits - 1) to[end - count_ones(bits)] = first + count_ones(~bits & (bits - 1));
  return shuffle(end, kWarpLanes - 1);
}

TREADLE_DEVICE int count_lower_lanes(uint32_t votes) {
  return count_ones(votes & ((1U << get_lane_index()) - 1));
}

TREADLE_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// What to subtract from scores: their max, unless there is none.
TREADLE_DEVICE float get_softmax_shift(float max) { return max == -kInfinity ? 0 : max; }

}  // namespace treadle::cuda
