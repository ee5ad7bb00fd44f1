#include "cpu/kernels/quantize.h"

#include "cpu/kernels/kernels.h"
#include "cpu/parallel_ranges.h"
#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

template <typename Source>
TREADLE_INLINE float find_max_abs(const Matrix& values, Interval columns) {
  Floats max_abs{};
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t i = columns.begin; i < columns.end; i += kLanes)
      max_abs = max_magnitude(max_abs, abs(load<Source>(values.get_row(row), i, columns.end)));
  }
  return reduce_lanes(max_abs, 1, [](Floats a, Floats b) { return max_magnitude(a, b); })[0];
}

// Returns the value of the scale as stored.
TREADLE_INLINE float store_scale(float scale, Row to) {
  if (to.dtype == DType::kFloat32) {
    write(to.data, scale);
    return scale;
  }
  const E8M0 rounded = E8M0::round_up(scale);
  write(to.data, rounded);
  return static_cast<float>(rounded);
}

// Matches Float4::round. A true comparison is -1.
TREADLE_INLINE Ints round_to_float4(Floats value) {
  const Floats magnitude = abs(value);
  const Ints code = -((magnitude > 0.25F) + (magnitude >= 0.75F) + (magnitude > 1.25F) +
                      (magnitude >= 1.75F) + (magnitude > 2.5F) + (magnitude >= 3.5F) + (magnitude > 5.0F));
  return code | ((bit_cast_vector<Ints>(value) >> 28) & 8);
}

template <typename Source, typename Target>
TREADLE_INLINE void round_elements(Row values, Interval columns, float divisor, Row data) {
  if constexpr (std::is_same_v<Target, Float4>) {
    for (int64_t i = columns.begin; i < columns.end; i += int64_t{2} * kLanes) {
      const auto [even, odd] = deinterleave<2>({load<Source>(values, i, columns.end) / divisor,
                                                load<Source>(values, i + kLanes, columns.end) / divisor});
      const Ints low = round_to_float4(even);
      const Ints high = round_to_float4(odd);
      store_raw<Int8>(data, i / 2, columns.end / 2, __builtin_convertvector(low | high << 4, Int8s));
    }
  } else {
    for (int64_t i = columns.begin; i < columns.end; i += kLanes)
      store<Target>(data, i, columns.end, load<Source>(values, i, columns.end) / divisor);
  }
}

// The matrices are copies, so that stores of bytes cannot alias their fields.
template <typename Source, typename Target>
void quantize_blocks_as(Matrix values, int64_t block_columns, int64_t block_count, Matrix data, Row scales) {
  for (int64_t block = 0; block < block_count; ++block) {
    const Interval columns = Interval{0, values.columns}.get_tile(block, block_columns);
    const float scale = select_scale(find_max_abs<Source>(values, columns), data.dtype);
    const float divisor = get_divisor(store_scale(scale, scales.offset_by(block)));
    for (int64_t row = 0; row < values.rows; ++row)
      round_elements<Source, Target>(values.get_row(row), columns, divisor, data.get_row(row));
  }
}

// Quantizes the range `blocks` of block row `block_row`.
void quantize_block_row(const Matrix& values, const WeightMatrix& out, int64_t block_row, Interval blocks) {
  const Interval rows = Interval{0, values.rows}.get_tile(block_row, out.block_rows);
  const int64_t first_column = blocks.begin * out.block_columns;
  quantize_blocks(
      values.get_block(rows, {first_column, values.columns}), out.block_columns, blocks.size(),
      out.data.get_block(rows, {out.is_mxfp4() ? first_column / 2 : first_column, out.data.columns}),
      out.scales.get_row(block_row).offset_by(blocks.begin));
}

}  // namespace

void quantize_blocks(const Matrix& values, int64_t block_columns, int64_t block_count, const Matrix& data,
                     Row scales) {
  const bool is_unchecked =
      has_full_vectors(values.get_row(0), values.columns) && block_columns % kLanes == 0;
  dispatch_format(values.dtype, is_unchecked, [&]<typename Source>(Source) {
    if (data.dtype == DType::kUInt8)
      return quantize_blocks_as<Source, Float4>(values, block_columns, block_count, data, scales);
    dispatch_format<ByteFormats>(data.dtype, [&]<typename Target>(Target) {
      quantize_blocks_as<Source, Target>(values, block_columns, block_count, data, scales);
    });
  });
}

void quantize_tensor(const ConversionProblem& problem) {
  const WeightView& out = problem.quantized;
  const int64_t block_row_count = out.scales.shape[2];  // per matrix
  const int64_t blocks_per_row = out.scales.shape[3];
  const auto get_blocks = [&](int64_t /*index*/) {
    return Interval{0, out.count_matrices() * block_row_count * blocks_per_row};
  };
  const int64_t block_bytes = out.block_rows * out.block_columns * int64_t{sizeof(float)};
  parallel_for_ranges(1, block_bytes, get_blocks, [&](int64_t /*index*/, Interval blocks) {
    for (int64_t row = blocks.begin / blocks_per_row; row * blocks_per_row < blocks.end; ++row) {
      const int64_t matrix = row / block_row_count;
      const int64_t first_block = row * blocks_per_row;
      quantize_block_row(
          get_matrix(problem.values, matrix), out[matrix], row % block_row_count,
          Interval{blocks.begin - first_block, blocks.end - first_block}.intersect({0, blocks_per_row}));
    }
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
