// Converts four Int8 or Float8 codes, packed in a word, to bf16, fp16 or fp32. Every conversion is exact, and
// the NaN codes of Float8 give NaN. Scales are left to the caller.
// fp16 takes the fewest instructions: one for a pair of Float8 from sm_89 on, and about three for Int8.
#pragma once

#include "core/quantized_elements.h"
#include "cuda/ptx/device.h"

namespace treadle::cuda {

// Calls `function` with a value of the code type of kInt8 or kFloat8E4M3.
template <typename Function>
void dispatch_code(DType dtype, Function function) {
  dtype == DType::kInt8 ? function(Int8{}) : function(Float8{});
}

// Which bytes of a word form the two pairs.
enum class ByteOrder : uint8_t {
  kAdjacent,    // (0, 1) and (2, 3)
  kInterleaved  // (0, 2) and (1, 3): the two columns that a transposed ldmatrix returns
};

// Converts the low byte of each half of `halves`. The high bytes are ignored.
template <typename Element>
TREADLE_DEVICE uint32_t convert_int8_pair(uint32_t halves) {
  if constexpr (std::is_same_v<Element, Float16>) {
    // With 128 + code as its mantissa, 1024 becomes 1152 + code.
    return fma_pairs<Float16>((halves & 0x00ff00ff) ^ 0x64806480, 0x3c003c00, 0xe480e480);
  } else {
    // The mantissa has 7 bits: (128 + the low 7 bits) - (256 if the code is negative, else 128).
    return fma_pairs<BFloat16>((halves & 0x007f007f) | 0x43004300, 0x3f803f80,
                               (halves & 0x00800080) | 0xc300c300);
  }
}

// Converts the code in each half of `halves`, which is sign-extended to 16 bits.
template <typename Element>
TREADLE_DEVICE uint32_t convert_float8_pair(uint32_t halves) {
  constexpr bool kIsFloat16 = std::is_same_v<Element, Float16>;
  // The code's fields in those of Element: its value times 2^-8 in fp16, or 2^-120 in bf16.
  const uint32_t fields = kIsFloat16 ? halves << 7 & 0xbf80bf80 : halves << 4 & 0x87f087f0;
  const uint32_t values = fma_pairs<Element>(fields, kIsFloat16 ? 0x5c005c00 : 0x7b807b80, 0x80008000);
  // The NaN code is now 480. Times 140, or 1.125 * 2^119, only it overflows, and infinity * 0 is NaN.
  const uint32_t overflows = fma_pairs<Element>(values, kIsFloat16 ? 0x58605860 : 0x7b107b10, 0x80008000);
  return fma_pairs<Element>(overflows, 0, values);
}

// Returns two words of Element, each with its first element in the low half, as mma() takes them.
template <typename Element, typename Code, ByteOrder Order = ByteOrder::kAdjacent>
TREADLE_DEVICE std::array<uint32_t, 2> convert_to_pairs(uint32_t codes) {
  constexpr bool kIsAdjacent = Order == ByteOrder::kAdjacent;
  if constexpr (std::is_same_v<Code, Int8>) {
    return {convert_int8_pair<Element>(kIsAdjacent ? permute_bytes(codes, 0, 0x1100) : codes),
            convert_int8_pair<Element>(permute_bytes(codes, 0, kIsAdjacent ? 0x3322 : 0x3311))};
  } else {
    if (!has_float8_conversion()) {
      return {convert_float8_pair<Element>(permute_bytes(codes, 0, kIsAdjacent ? 0x9180 : 0xa280)),
              convert_float8_pair<Element>(permute_bytes(codes, 0, kIsAdjacent ? 0xb3a2 : 0xb391))};
    }
    const auto convert = [](uint32_t two_codes) {
      const uint32_t pair = widen_float8_pair(static_cast<uint16_t>(two_codes));
      if (std::is_same_v<Element, Float16>) return pair;
      return round_pair<Element>(widen_pair<Float16>(pair)[0], widen_pair<Float16>(pair)[1]);
    };
    const uint32_t ordered = kIsAdjacent ? codes : permute_bytes(codes, 0, 0x3120);
    return {convert(ordered), convert(ordered >> 16)};
  }
}

template <typename Code>
TREADLE_DEVICE std::array<float, 4> convert_to_floats(uint32_t codes) {
  const std::array<uint32_t, 2> pairs = convert_to_pairs<Float16, Code>(codes);
  const std::array<float, 2> low = widen_pair<Float16>(pairs[0]);
  const std::array<float, 2> high = widen_pair<Float16>(pairs[1]);
  return {low[0], low[1], high[0], high[1]};
}

}  // namespace treadle::cuda
