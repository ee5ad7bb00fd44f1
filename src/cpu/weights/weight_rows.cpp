#include "cpu/weights/weight_rows.h"

#include "cpu/gemm/pack.h"
#include "cpu/storage/gemm_block.h"
#include "cpu/storage/mxfp4.h"
#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Writes one scale per `Unit` columns, where `Unit` divides the block's width unless that is the whole row.
// Returns the end of the rows that share them. The commonest blocks take no division.
template <int64_t Unit>
int64_t expand_scales(const WeightMatrix& weight, int64_t row, Interval columns, float* scales) {
  const int64_t block_row = weight.block_rows == 1 ? row : row / weight.block_rows;
  const Row stored = weight.scales.get_row(block_row);
  const int64_t count = ceil_div(columns.size(), Unit);
  const int64_t units_per_block = ceil_div(weight.block_columns, Unit);
  int64_t block = columns.begin < weight.block_columns ? 0 : columns.begin / weight.block_columns;
  int64_t end = (block + 1) * units_per_block - columns.begin / Unit;
  for (int64_t index = 0; index < count; index = std::exchange(end, end + units_per_block), ++block)
    fill(scales + index, std::min(end, count) - index,
         read_scale(stored.offset_by(block).data, stored.dtype));
  return (block_row + 1) * weight.block_rows;
}

void decode_mxfp4_block(const WeightMatrix& weight, Interval rows, Interval columns, float* values) {
  const Matrix block = get_stored_block(weight, rows, columns);
  for (int64_t row = 0; row < block.rows; ++row, values += kBlockK) {
    alignas(kCacheLine) std::array<int8_t, kBlockK> codes;
    unpack_mxfp4_row<encode_sign_magnitude>(block.get_row(row), columns.size(), codes.data());
    const Row scales = weight.scales.get_row(rows.begin + row).offset_by(columns.begin / kGroupColumns);
    for (int64_t group = 0; group < columns.size() / kGroupColumns; ++group) {
      const float scale = kMxfp4CodeValue * look_up_e8m0(*scales.offset_by(group).data);
      TREADLE_UNROLL
      for (int64_t i = 0; i < kGroupColumns; i += kLanes) {
        const int64_t column = group * kGroupColumns + i;
        const Ints widened = widen_int8s(load_as<Int8s>(&codes[column]));
        const Floats magnitudes = __builtin_convertvector(widened & 0x7f, Floats) * scale;
        store_as(values + column, bit_cast_vector<Ints>(magnitudes) | (widened & INT32_MIN));
      }
    }
  }
}

// Returns 2 * kLanes contiguous elements.
template <typename Element>
TREADLE_INLINE std::array<Floats, 2> load_pair(const std::byte* address) {
  using Format = StorageFormat<Element>;
  if constexpr (std::is_same_v<Element, Float8>) {
    const auto [low, high] = Format::to_reduced_floats(load_as<HalfBytes>(address));
    return {low * Format::kFloat16Factor, high * Format::kFloat16Factor};
  } else {
    return {Format::to_floats(load_as<Int8s>(address)), Format::to_floats(load_as<Int8s>(address + kLanes))};
  }
}

// Handles any block shape and strides, with one scale per column.
template <typename Element>
void decode_byte_block(const WeightMatrix& weight, Interval rows, Interval columns, float* values) {
  const RowSet block = RowSet::from_matrix(get_stored_block(weight, rows, columns));
  const int64_t unchecked_width = block.is_contiguous() ? round_down(block.width, 2 * kLanes) : 0;
  alignas(kCacheLine) std::array<float, kBlockK + kLanes> scales;
  int64_t scaled_row_end = 0;  // `scales` is valid for the rows below this
  for (int64_t row = rows.begin; row < rows.end; ++row, values += kBlockK) {
    if (row >= scaled_row_end) scaled_row_end = expand_scales<1>(weight, row, columns, scales.data());
    const Row stored = block[row - rows.begin];
    int64_t i = 0;
    for (; i < unchecked_width; i += 2 * kLanes) {
      const auto [low, high] = load_pair<Element>(stored.data + i);
      store(values + i, low * load(&scales[i]));
      store(values + i + kLanes, high * load(&scales[i + kLanes]));
    }
    for (; i < block.width; i += kLanes)
      store(values + i, load<Element>(stored, i, block.width) * load(&scales[i]));
  }
}

}  // namespace

int64_t load_group_scales(const WeightMatrix& weight, int64_t row, Interval columns, float* scales) {
  return expand_scales<kGroupColumns>(weight, row, columns, scales);
}

void decode_weight_block(const WeightMatrix& weight, Interval rows, Interval columns, float* values) {
  if (weight.is_mxfp4()) return decode_mxfp4_block(weight, rows, columns, values);
  if (weight.is_quantized()) {
    return dispatch_format<ByteFormats>(weight.data.dtype, [&]<typename Element>(Element) {
      decode_byte_block<Element>(weight, rows, columns, values);
    });
  }
  const Matrix block = get_stored_block(weight, rows, columns);
  if (is_transposed(block)) return transpose_rows(RowSet::from_matrix(block.transposed()), values, kBlockK);
  for (int64_t row = 0; row < block.rows; ++row)
    load_row(block.get_row(row), block.columns, values + row * kBlockK);
}

void dequantize_block(const WeightMatrix& weight, Interval rows, Interval columns, const Matrix& out) {
  if (out.dtype == DType::kFloat64) {  // the product needs more bits than fp32 has
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        write(out.get_row(row - rows.begin).offset_by(column - columns.begin).data,
              double{weight.get_unscaled(row, column)} * weight.get_scale(row, column));
      }
    }
    return;
  }
  alignas(kCacheLine) std::array<float, kLanes * kBlockK> values;
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    const Interval row_range = Interval{row, rows.end}.get_tile(0, kLanes);
    for (int64_t column = columns.begin; column < columns.end; column += kBlockK) {
      const Interval column_range = Interval{column, columns.end}.get_tile(0, kBlockK);
      decode_weight_block(weight, row_range, column_range, values.data());
      for (int64_t i = 0; i < row_range.size(); ++i) {
        store_row(&values[i * kBlockK], column_range.size(), 1,
                  out.get_row(row - rows.begin + i).offset_by(column - columns.begin));
      }
    }
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
