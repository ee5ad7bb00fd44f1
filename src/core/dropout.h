// Dropout from a counter-based generator: whether a probability is kept is a pure function of the seed and
// its coordinates, so the backward pass repeats the pattern without a stored mask.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/host_device.h"

namespace treadle {

struct Dropout {
  uint64_t seed = 0;
  const uint64_t* seed_offset = nullptr;  // optional
  uint32_t threshold = 0;                 // a draw below it is dropped
  float kept_scale = 1;

  Dropout() = default;
  Dropout(double probability, uint64_t seed)
      : seed(seed),
        threshold(static_cast<uint32_t>(std::min(probability * 0x1p32, 0x1p32 - 1))),
        kept_scale(probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0) {}

  TREADLE_HOST_DEVICE explicit operator bool() const { return threshold != 0; }

  // The 64-bit key of one row's stream.
  TREADLE_HOST_DEVICE uint64_t get_stream(int64_t batch, int64_t head, int64_t query) const {
    return mix64(mix64(mix64(mix64(seed + (seed_offset != nullptr ? *seed_offset : 0)) + batch) + head) +
                 query);
  }

  // Draw number `key` of the stream with these halves. `Bits` is uint32_t or a vector of them.
  template <typename Bits>
  TREADLE_HOST_DEVICE static Bits draw(Bits stream_low, Bits stream_high, Bits key) {
    return mix32(mix32(key + stream_low) ^ stream_high);
  }

 private:
  // The multipliers and shifts are those of SplitMix64's and MurmurHash3's finalizers.
  TREADLE_HOST_DEVICE static uint64_t mix64(uint64_t bits) {
    bits += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }
  template <typename Bits>
  TREADLE_HOST_DEVICE static Bits mix32(Bits bits) {
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    return bits ^ (bits >> 16);
  }
};

}  // namespace treadle
