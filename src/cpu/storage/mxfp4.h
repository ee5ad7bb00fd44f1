// The storage format MXFP4. Its elements decode to int8 codes, which are twice their values: from -12 to 12.
#pragma once

#include "core/quantized_elements.h"
#include "cpu/storage/row_access.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kMaxMxfp4Code = 12;
constexpr float kMxfp4CodeValue = 0.5F;

// The byte encodings of a code. Only the second keeps the sign of zero.
template <int Offset>
constexpr int encode_with_offset(int magnitude, bool is_negative) {
  return Offset + (is_negative ? -magnitude : magnitude);
}
constexpr int encode_sign_magnitude(int magnitude, bool is_negative) {
  return magnitude | (is_negative ? 0x80 : 0);
}

// Returns the encoded code for each byte of `nibbles`, which is from 0 to 15.
template <auto Encode>
TREADLE_INLINE Bytes look_up_mxfp4_codes(Bytes nibbles) {
  static constexpr auto kTable = [] {
    constexpr std::array kMagnitudes = {0, 1, 2, 3, 4, 6, 8, kMaxMxfp4Code};
    std::array<int8_t, sizeof(Bytes)> table{};
    for (size_t i = 0; i < table.size(); ++i)
      table[i] = static_cast<int8_t>(Encode(kMagnitudes[i % 8], i % 16 >= 8));
    return table;
  }();
  return look_up_bytes(load_as<Bytes>(kTable.data()), nibbles);
}

// Returns the codes of the even and of the odd elements of `packed`. Each 128-bit lane is one block.
template <auto Encode = encode_with_offset<0>>
TREADLE_INLINE std::array<Bytes, 2> split_mxfp4(Bytes packed) {
  const auto shifted = bit_cast_vector<Bytes>(bit_cast_vector<Words>(packed) >> 4);
  return {look_up_mxfp4_codes<Encode>(packed & 15), look_up_mxfp4_codes<Encode>(shifted & 15)};
}

// Returns the codes of `packed` in the order of their elements.
template <auto Encode = encode_with_offset<0>>
TREADLE_INLINE Bytes unpack_mxfp4(HalfBytes packed) {
  const auto widened = bit_cast_vector<Words>(widen_half_bytes(packed));
  const Words low_bytes = widened & 0x00ff00ff;
  return look_up_mxfp4_codes<Encode>(bit_cast_vector<Bytes>(low_bytes | low_bytes << 4) & 15);
}

// Writes the codes of `count` elements of `row`, a multiple of the block size, padded to full vectors.
template <auto Encode = encode_with_offset<0>>
TREADLE_INLINE void unpack_mxfp4_row(Row row, int64_t count, int8_t* codes) {
  const int64_t unchecked_bytes = row.stride == 1 ? round_down(count / 2, sizeof(HalfBytes)) : 0;
  int64_t byte = 0;
  for (; byte < unchecked_bytes; byte += sizeof(HalfBytes))
    store_as(codes + 2 * byte, unpack_mxfp4<Encode>(load_as<HalfBytes>(row.data + byte)));
  for (; byte < count / 2; byte += sizeof(HalfBytes))
    store_as(codes + 2 * byte, unpack_mxfp4<Encode>(load_raw<HalfBytes, uint8_t>(row, byte, count / 2)));
}

// Returns the value of the E8M0 in the low byte of each lane.
TREADLE_INLINE Floats convert_from_e8m0(Words bytes) {
  const Floats powers = max_magnitude(bit_cast_vector<Floats>(bytes << 24 >> 1), splat(0x1p-127F));
  return fused_multiply_add(powers, powers, Floats{});  // turns the infinity of 255 into NaN
}

// The value of each E8M0 byte. A broadcast load from here takes no vector instruction.
inline constexpr auto kE8M0Values = [] {
  std::array<float, 256> values{0x1p-127F};
  for (size_t byte = 1; byte < 255; ++byte) values[byte] = 2 * values[byte - 1];
  values.back() = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

TREADLE_INLINE float look_up_e8m0(std::byte byte) { return kE8M0Values[std::to_integer<size_t>(byte)]; }

}  // namespace treadle::cpu::TREADLE_ISA
