// Conversions between float tensors and QuantizedTensor.

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"
#include "cuda/tile/quantized_weight.h"
#include "cuda/tile/shared_tile.h"

namespace treadle::cuda {
namespace {

// The threads of a team find one block's scale, then read the block again, from the cache, to encode it.
struct QuantizeBlocks {
  static constexpr int kMaxThreads = 256;
  static constexpr int kSharedBytes = kWarpLanes * sizeof(uint32_t);

  ConversionProblem problem;
  int64_t row_blocks, column_blocks;  // of one matrix
  int64_t block_count;
  int team_threads;  // a power of two up to kWarpLanes, or kMaxThreads

  TREADLE_DEVICE void operator()() const {
    const int64_t own_block = (int64_t{get_block_index()} * kMaxThreads + get_thread_index()) / team_threads;
    const int64_t block = std::min(own_block, block_count - 1);  // every thread takes part in the reduction
    const int64_t row_block = block / column_blocks % row_blocks;
    const int64_t column_block = block % column_blocks;
    const int64_t matrix = block / column_blocks / row_blocks;
    const WeightMatrix weight = problem.quantized[matrix];
    const Interval rows = Interval{0, weight.get_row_count()}.get_tile(row_block, weight.block_rows);
    const Interval columns =
        Interval{0, weight.get_column_count()}.get_tile(column_block, weight.block_columns);
    const Matrix values = get_matrix(problem.values, matrix).get_block(rows, columns);

    uint32_t max_bits = 0;
    visit_packs(values, [&](int64_t, int64_t, const Pack& pack) {
      max_bits = find_max_magnitude_bits(pack, max_bits);
    });
    float scale = select_scale(std::bit_cast<float>(reduce_max(max_bits)), weight.data.dtype);
    if (own_block >= block_count) return;
    const bool is_e8m0 = weight.scales.dtype != DType::kFloat32;
    const E8M0 rounded = E8M0::round_up(scale);
    if (is_e8m0) scale = static_cast<float>(rounded);
    std::byte* scale_address = weight.scales.get_row(row_block).offset_by(column_block).data;
    if (get_thread_index() % team_threads == 0)
      is_e8m0 ? write(scale_address, rounded) : write(scale_address, scale);

    const int codes_per_byte = weight.is_mxfp4() ? 2 : 1;
    visit_packs(values, [&](int64_t row, int64_t first, const Pack& pack) {
      store_codes(weight.data.get_row(rows.begin + row).offset_by((columns.begin + first) / codes_per_byte),
                  encode(pack, get_divisor(scale), weight.data.dtype),
                  static_cast<int>(std::min<int64_t>(values.columns - first, +kPackFloats)) / codes_per_byte);
    });
  }

  // Calls visit(row, first_column, pack) on this thread's packs of a block.
  template <typename Visit>
  TREADLE_DEVICE void visit_packs(const Matrix& values, Visit visit) const {
    const int64_t row_packs = ceil_div(values.columns, kPackFloats);
    TREADLE_NO_UNROLL
    for (int64_t index = get_thread_index() % team_threads; index < values.rows * row_packs;
         index += team_threads) {
      const int64_t row = index / row_packs;
      const int64_t first = (index - row * row_packs) * kPackFloats;
      visit(row, first, load_pack(values.get_row(row), first, values.columns));
    }
  }

  TREADLE_DEVICE uint32_t reduce_max(uint32_t bits) const {
    for (int distance = 1; distance < std::min(team_threads, +kWarpLanes); distance *= 2)
      bits = std::max(bits, shuffle(bits, get_lane_index() ^ distance));
    if (team_threads <= kWarpLanes) return bits;
    const SharedArray<uint32_t> warp_bits;
    if (get_lane_index() == 0) warp_bits[get_warp_index()] = bits;
    sync_block();
    for (int warp = 0; warp < kMaxThreads / kWarpLanes; ++warp) bits = std::max(bits, warp_bits[warp]);
    return bits;
  }

  static TREADLE_DEVICE uint64_t encode(const Pack& pack, float divisor, DType dtype) {
    uint64_t codes = 0;
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) {
      const float value = pack[i] / divisor;
      if (dtype == DType::kUInt8) {
        codes |= uint64_t{Float4::round(value).bits} << 4 * i;
      } else {
        const uint8_t code =
            dtype == DType::kInt8 ? static_cast<uint8_t>(Int8::round(value).bits) : Float8::round(value).bits;
        codes |= uint64_t{code} << 8 * i;
      }
    }
    return codes;
  }

  static TREADLE_DEVICE void store_codes(Row to, uint64_t codes, int byte_count) {
    const auto address = reinterpret_cast<uintptr_t>(to.data);
    if (to.stride == 1 && byte_count == 8 && address % 8 == 0) return write(to.data, codes);
    if (to.stride == 1 && byte_count == 4 && address % 4 == 0)
      return write(to.data, static_cast<uint32_t>(codes));
    TREADLE_NO_UNROLL
    for (int i = 0; i < byte_count; ++i, codes >>= 8)
      write(to.offset_by(i).data, static_cast<uint8_t>(codes));
  }
};

// A PackCoordinate has the matrix as its batch, and the row as its token. Each "pack" is a WeightSegment.
struct DequantizeSegments {
  ConversionProblem problem;
  BlockShifts shifts;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t outer = coordinate.batch / problem.values.shape[1];
    const int64_t inner = coordinate.batch - outer * problem.values.shape[1];
    const ChunkedWeight weight(problem.quantized, shifts, outer, inner);
    const auto column = static_cast<int>(2 * coordinate.first);
    const WeightSegment segment = weight.load_segment(static_cast<int>(coordinate.token), column);
    const std::array<Pack, 2> packs =
        segment.decode(problem.quantized.data.dtype, weight.convert_scale(segment.scale_bits));
    const Row row = problem.values.get_row(outer, inner, coordinate.token);
    store_pack(row, column, problem.values.get_width(), packs[0]);
    store_pack(row, column + kPackFloats, problem.values.get_width(), packs[1]);
  }
};

// For any strides and block shape, and for an fp64 result, which is exact.
struct DequantizeElements {
  ConversionProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const WeightMatrix weight = problem.quantized[coordinate.batch];
    const Row row = get_matrix(problem.values, coordinate.batch).get_row(coordinate.token);
    const int64_t end = std::min(coordinate.first + kPackFloats, problem.values.get_width());
    TREADLE_NO_UNROLL
    for (int64_t column = coordinate.first; column < end; ++column) {
      const float element = weight.get_unscaled(coordinate.token, column);
      const float scale = weight.get_scale(coordinate.token, column);
      row.dtype == DType::kFloat64 ? write(row.offset_by(column).data, double{element} * scale)
                                   : row.set(column, element * scale);
    }
  }
};

}  // namespace

void quantize_tensor(const ConversionProblem& problem) {
  const WeightView& weight = problem.quantized;
  const int64_t row_blocks = ceil_div(problem.values.shape[2], weight.block_rows);
  // Without a block shape, a row of no columns still has a scale.
  const int64_t column_blocks = weight.scales.get_width();
  const int64_t block_count = weight.count_matrices() * row_blocks * column_blocks;
  const auto block_packs =
      static_cast<uint64_t>(weight.block_rows * ceil_div(weight.block_columns, kPackFloats));
  const int team_threads = block_packs >= QuantizeBlocks::kMaxThreads
                               ? QuantizeBlocks::kMaxThreads
                               : std::min(static_cast<int>(std::bit_ceil(block_packs)), +kWarpLanes);
  launch(QuantizeBlocks{problem, row_blocks, column_blocks, block_count, team_threads},
         ceil_div(block_count * team_threads, QuantizeBlocks::kMaxThreads), QuantizeBlocks::kMaxThreads,
         QuantizeBlocks::kSharedBytes);
}

void dequantize_tensor(const ConversionProblem& problem) {
  const Sequences rows{.count = problem.quantized.count_matrices(), .tokens = problem.values.shape[2]};
  const std::optional<BlockShifts> shifts = BlockShifts::find(problem.quantized);
  if (shifts && problem.values.dtype != DType::kFloat64)
    return for_each_pack(rows, 1, problem.values.get_width() / 2, DequantizeSegments{problem, *shifts});
  for_each_pack(rows, 1, problem.values.get_width(), DequantizeElements{problem});
}

}  // namespace treadle::cuda
