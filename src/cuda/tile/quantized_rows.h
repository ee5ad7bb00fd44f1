// Rows of a quantized KV cache: int8 or fp8 codes of any stride, with one fp32 scale.
#pragma once

#include "cuda/tile/dequantize.h"
#include "cuda/tile/packs.h"

namespace treadle::cuda {

// Returns four codes from `first` on. Those at or past `width` are zero.
TREADLE_DEVICE uint32_t load_code_word(Row codes, int64_t first, int64_t width) {
  const std::byte* from = codes.offset_by(first).data;
  if (first + 4 <= width && codes.stride == 1 && reinterpret_cast<uintptr_t>(from) % 4 == 0)
    return read<uint32_t>(from);
  uint32_t word = 0;
  TREADLE_NO_UNROLL
  for (int i = 0; i < 4 && first + i < width; ++i)
    word |= uint32_t{read<uint8_t>(from + i * codes.stride)} << 8 * i;
  return word;
}

// Codes at or past `width` are not written.
TREADLE_DEVICE void store_code_word(Row codes, int64_t first, int64_t width, uint32_t word) {
  std::byte* to = codes.offset_by(first).data;
  if (first + 4 <= width && codes.stride == 1 && reinterpret_cast<uintptr_t>(to) % 4 == 0)
    return write(to, word);
  TREADLE_NO_UNROLL
  for (int i = 0; i < 4 && first + i < width; ++i)
    write(to + i * codes.stride, static_cast<uint8_t>(word >> 8 * i));
}

TREADLE_DEVICE Pack load_quantized_pack(Row codes, Row scale, int64_t first, int64_t width) {
  Pack pack;
  TREADLE_UNROLL
  for (int part = 0; part < kPackFloats; part += 4) {
    const uint32_t word = load_code_word(codes, first + part, width);
    const std::array<float, 4> values =
        codes.dtype == DType::kInt8 ? convert_to_floats<Int8>(word) : convert_to_floats<Float8>(word);
    TREADLE_UNROLL
    for (int i = 0; i < 4; ++i) pack[part + i] = values[i];
  }
  return scale_pack(pack, read<float>(scale.data));
}

// With one warp, in which each aligned run of `Lanes` lanes has a row: writes the codes and the scale of the
// `width` values that get_pack(first) returns. It is called twice for each pack.
template <int Lanes, typename GetPack>
TREADLE_DEVICE void quantize_row(Row codes, Row scale, int64_t width, GetPack get_pack) {
  const int own_first = get_lane_index() % Lanes * kPackFloats;
  float max_abs = 0;
  TREADLE_NO_UNROLL
  for (int first = own_first; first < width; first += Lanes * kPackFloats) {
    const Pack pack = get_pack(first);
    TREADLE_UNROLL
    for (const float value : pack) max_abs = fmaxf(max_abs, std::isnan(value) ? kInfinity : fabsf(value));
  }
  const float row_scale = select_scale(max_lanes<Lanes>(max_abs), codes.dtype);
  if (own_first == 0) write(scale.data, row_scale);
  TREADLE_NO_UNROLL
  for (int first = own_first; first < width; first += Lanes * kPackFloats) {
    const Pack pack = get_pack(first);
    std::array<uint32_t, 2> words{};
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) {
      const float value = pack[i] / get_divisor(row_scale);
      const uint8_t code = codes.dtype == DType::kInt8 ? static_cast<uint8_t>(Int8::round(value).bits)
                                                       : Float8::round(value).bits;
      words[i / 4] |= uint32_t{code} << 8 * (i % 4);
    }
    store_code_word(codes, first, width, words[0]);
    store_code_word(codes, first + 4, width, words[1]);
  }
}

}  // namespace treadle::cuda
