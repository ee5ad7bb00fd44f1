// Addresses and decodes a quantized weight whose rows can be loaded in 16-byte chunks.
#pragma once

#include <optional>

#include "core/linear_problems.h"
#include "cuda/tile/dequantize.h"
#include "cuda/tile/packs.h"

namespace treadle::cuda {

// The fewest consecutive columns that share a scale in a ChunkedWeight.
constexpr int kScaleGroupColumns = 32;

// Calls `function` with a value of the code type of a quantized weight.
template <typename Function>
void dispatch_weight_code(DType dtype, Function function) {
  dtype == DType::kUInt8 ? function(Float4{}) : dispatch_code(dtype, function);
}

// Converts eight Float4 codes exactly. Pair i holds codes i and i + 4.
template <typename Element>
TREADLE_DEVICE std::array<uint32_t, 4> convert_float4_codes(uint32_t codes) {
  std::array<uint32_t, 4> pairs;
  TREADLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    // The code's fields in those of Element are its value times 2^-14 in fp16, or 2^-126 in bf16.
    const uint32_t bytes = codes >> i / 2 * 8;
    const int position = i % 2 * 4;
    if constexpr (std::is_same_v<Element, Float16>) {
      const uint32_t fields =
          (bytes << (12 - position) & 0x80008000) | (bytes << (9 - position) & 0x0e000e00);
      pairs[i] = fma_pairs<Float16>(fields, 0x74007400, 0x80008000);
    } else {
      // The shifted copies for the sign and for the magnitude do not overlap, so one product makes both.
      const uint32_t copies = (bytes & 0x000f000fU << position) * (0x1040U >> position);
      pairs[i] = fma_pairs<BFloat16>(copies & 0x81c081c0, 0x7e807e80, 0x80008000);
    }
  }
  return pairs;
}

// The codes of 16 consecutive columns, and their scale as it is stored. MXFP4 uses two of the words.
struct WeightSegment {
  static constexpr int kColumns = 2 * kPackFloats;

  Chunk codes{};
  uint32_t scale_bits = 0;

  // Returns the unscaled values of pack 0 or 1.
  template <typename Code>
  TREADLE_DEVICE Pack decode_pack(int pack_index) const {
    Pack pack;
    if constexpr (std::is_same_v<Code, Float4>) {
      const std::array<uint32_t, 4> pairs = convert_float4_codes<Float16>(codes.words[pack_index]);
      TREADLE_UNROLL
      for (int i = 0; i < kPackFloats; ++i) pack[i] = widen_pair<Float16>(pairs[i % 4])[i / 4];
    } else {
      const std::array<float, 4> low = convert_to_floats<Code>(codes.words[2 * pack_index]);
      const std::array<float, 4> high = convert_to_floats<Code>(codes.words[2 * pack_index + 1]);
      pack = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
    }
    return pack;
  }

  // Returns the values of both packs times `scale`.
  template <typename Code>
  TREADLE_DEVICE std::array<Pack, 2> decode_packs(float scale) const {
    return {scale_pack(decode_pack<Code>(0), scale), scale_pack(decode_pack<Code>(1), scale)};
  }
  TREADLE_DEVICE std::array<Pack, 2> decode(DType dtype, float scale) const {
    if (dtype == DType::kUInt8) return decode_packs<Float4>(scale);
    return dtype == DType::kInt8 ? decode_packs<Int8>(scale) : decode_packs<Float8>(scale);
  }
};

// The base-2 logarithms of a weight's block shape, which replace the divisions by it.
struct BlockShifts {
  int rows = 0;
  int columns = 0;

  // Returns nothing unless `weight` can be read as a ChunkedWeight: it is quantized, its rows are whole
  // aligned chunks, and each side of its blocks is a power of two or spans the matrix.
  static std::optional<BlockShifts> find(const WeightView& weight) {
    const auto find_shift = [](int64_t block, int64_t size) {
      const auto side = static_cast<uint64_t>(block);
      return block >= size ? 31 : std::has_single_bit(side) ? std::countr_zero(side) : -1;
    };
    if (weight.count_matrices() == 0) return std::nullopt;
    const WeightMatrix matrix = weight[0];
    const int64_t row_count = matrix.get_row_count();
    const int64_t column_count = matrix.get_column_count();
    const BlockShifts shifts{find_shift(weight.block_rows, row_count),
                             find_shift(weight.block_columns, column_count)};
    const int64_t scale_span = matrix.scales.columns * matrix.scales.column_stride;
    const bool is_supported = matrix.is_quantized() && has_chunked_rows(weight.data) &&
                              weight.data.get_width() % kChunkBytes == 0 && row_count > 0 &&
                              column_count > 0 && std::max(row_count, column_count) <= INT32_MAX &&
                              scale_span >= 0 && scale_span <= INT32_MAX && shifts.rows >= 0 &&
                              int64_t{1} << std::max(shifts.columns, 0) >= kScaleGroupColumns;
    return is_supported ? std::optional(shifts) : std::nullopt;
  }
};

// Matrix (outer, inner) of a weight that has BlockShifts. `view` must be a kernel argument, so that its
// strides stay in the constant bank.
class ChunkedWeight {
 public:
  TREADLE_DEVICE ChunkedWeight(const WeightView& view, BlockShifts shifts, int64_t outer, int64_t inner)
      : view_(view),
        shifts_(shifts),
        data_(view.data.get_row(outer, inner, 0).data),
        scales_(view.scales.get_row(outer, inner, 0).data) {}

  TREADLE_DEVICE const std::byte* get_codes(int row) const { return data_ + row * view_.data.strides[2]; }
  TREADLE_DEVICE const std::byte* get_scales(int row) const {
    return scales_ + (row >> shifts_.rows) * view_.scales.strides[2];
  }

  // Loading is separate from convert_scale(), so that a mainloop need not wait for the load.
  TREADLE_DEVICE uint32_t load_scale_bits(const std::byte* row_scales, int column) const {
    const std::byte* address =
        row_scales + (column >> shifts_.columns) * static_cast<uint32_t>(view_.scales.strides[3]);
    return view_.scales.dtype == DType::kFloat32 ? read<uint32_t>(address) : read<uint8_t>(address);
  }
  TREADLE_DEVICE float convert_scale(uint32_t bits) const {
    // As E8M0's conversion, in half the instructions: 255 gives infinity, and infinity * 0 is NaN.
    const auto power = std::bit_cast<float>(std::max(bits << 23, 0x400000U));
    return view_.scales.dtype == DType::kFloat32 ? std::bit_cast<float>(bits) : std::fma(power, 0.0F, power);
  }

  // `column` is a multiple of WeightSegment::kColumns.
  TREADLE_DEVICE WeightSegment load_segment(int row, int column) const {
    const uint32_t scale_bits = load_scale_bits(get_scales(row), column);
    if (view_.data.dtype != DType::kUInt8) return {read<Chunk>(get_codes(row) + column), scale_bits};
    const auto codes = read<uint64_t>(get_codes(row) + column / 2);
    return {{static_cast<uint32_t>(codes), static_cast<uint32_t>(codes >> 32), 0, 0}, scale_bits};
  }

 private:
  const WeightView& view_;
  BlockShifts shifts_;
  const std::byte* data_;
  const std::byte* scales_;
};

// Returns the bits of the largest magnitude, which compare as integers with NaN above infinity.
TREADLE_DEVICE uint32_t find_max_magnitude_bits(const Pack& pack, uint32_t max_bits) {
  TREADLE_UNROLL
  for (const float value : pack) max_bits = std::max(max_bits, std::bit_cast<uint32_t>(value) & 0x7fffffff);
  return max_bits;
}

}  // namespace treadle::cuda
