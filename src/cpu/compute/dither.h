// The dither added before rounding to integers. Without it, a row's equal or tiny elements all round in the
// same direction, and a dot product's error grows linearly with K. With it, the errors are independent of the
// data and grow as sqrt(K). Integers stay exact.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace treadle::cpu {

constexpr int64_t kDitherPeriod = 1024;
// The variance of one rounding error for uniformly distributed values: twice that without a dither.
constexpr float kDitherVariance = 1.0F / 6;

// Each 256 consecutive entries are a permutation of 256 evenly spaced levels in (-1/2, 1/2).
alignas(64) inline constexpr auto kDither = [] {
  constexpr int kLevels = 256;
  std::array<float, 2 * kDitherPeriod + kLevels> dither{};
  uint64_t state = 1;
  for (size_t i = 0; i < dither.size(); ++i) {
    const size_t level = i % kLevels;
    state = state * 6364136223846793005U + 1442695040888963407U;  // Knuth's MMIX generator
    dither[i] = (static_cast<float>(level) + 0.5F) / kLevels - 0.5F;
    std::swap(dither[i], dither[i - (state >> 33) % (level + 1)]);
  }
  return dither;
}();

// Returns the dither from element `index` on: enough for kDitherPeriod elements and their padding.
inline const float* get_dither(int64_t index) { return kDither.data() + index % kDitherPeriod; }

}  // namespace treadle::cpu
