// A quantized weight times a few rows. The codes stream through shared memory with cp.async, and are decoded
// in registers, without their scales, into the A operand of mma.sync; the rows of x are its B operand. Each
// scale multiplies the fp32 sum of its 32 columns. The warps of a block split K, and are added in order.

#include "cuda/kernels/quantized_tiles.h"
#include "cuda/ptx/launch.h"

namespace treadle::cuda {
namespace {

struct GemvConfig {
  TileShape tile;
  int step_bytes;  // of each weight row
  int stages;
};

template <typename Element, typename Code, GemvConfig Config>
struct QuantizedGemv : QuantizedTiles {
  static constexpr int kThreads = 256;
  static constexpr int kMaxThreads = 2 * kThreads;  // limits the registers to those of two resident blocks
  static constexpr int kRows = Config.tile.rows;
  static constexpr int kColumns = Config.tile.columns;
  static constexpr int kStages = Config.stages;
  static constexpr int kStepBytes = Config.step_bytes;
  static constexpr int kSplits = 4;  // of K, each with two warps
  static constexpr int kWarpColumns = kColumns / 2;
  static constexpr int kWarpTiles = kWarpColumns / kTileSide;
  static constexpr int kRowTiles = kRows / 8;

  static constexpr bool kIsMxfp4 = std::is_same_v<Code, Float4>;
  static constexpr int kCodesPerByte = kIsMxfp4 ? 2 : 1;
  static constexpr int kStepK = kStepBytes * kCodesPerByte;
  static constexpr int kWarpK = kStepK / kSplits;
  static constexpr int kStepScales = kStepK / kScaleGroupColumns;  // of each weight row
  static constexpr int kWarpScales = kStepScales / kSplits;

  // The padding is the part of a row that one load of four lanes covers, which avoids bank conflicts.
  static constexpr int kXStride = 2 * (kStepK + kChunkBytes * kCodesPerByte);
  static constexpr int kScaleStride = kStepScales | 4;  // an odd multiple of 4, for the same reason
  static constexpr int kCodeBytes = kColumns * (kStepBytes + kChunkBytes);
  static constexpr int kStageBytes = kCodeBytes + kRows * kXStride;
  static constexpr int kSharedBytes = kStages * kStageBytes + 2 * kColumns * kScaleStride * sizeof(float);

  // A row of x is a column of these.
  using Sums = Accumulator<kWarpColumns, kRows>;

  // This thread's items of a tile of `Height` x `Width` items. They lie in one row, so it keeps one pointer.
  template <int Height, int Width>
  struct Share {
    static constexpr int kRowThreads = kThreads / Height;
    static constexpr int kCount = Width / kRowThreads;

    const std::byte* source;  // of the row

    static TREADLE_DEVICE int get_row() { return get_thread_index() / kRowThreads; }
    static TREADLE_DEVICE int get_column(int i) { return get_thread_index() % kRowThreads + i * kRowThreads; }
  };
  using CodeShare = Share<kColumns, kStepBytes / kChunkBytes>;
  using XShare = Share<kRows, 2 * kStepK / kChunkBytes>;
  using ScaleShare = Share<kColumns, kStepScales>;

  int term_count;

  TREADLE_DEVICE void operator()() const {
    // Consecutive blocks read the same weights, which then come from L2.
    const auto block = static_cast<uint32_t>(get_block_index());
    const auto row_tiles = static_cast<uint32_t>(row_tile_count);
    const OutputTile tile = get_tile(block % row_tiles, block / row_tiles);
    if (tile.row_count == 0) return;
    Sums sums;
    const float bias = accumulate(tile, sums);
    finish(tile, sums, bias);
  }

  static TREADLE_DEVICE SharedTile<Element> get_codes(int stage) {
    return {stage * kStageBytes, kStepBytes / 2};
  }
  static TREADLE_DEVICE std::byte* get_x(int stage, int row, int k) {
    return get_shared_memory() + (stage * kStageBytes + kCodeBytes + row * kXStride + 2 * k);
  }
  static TREADLE_DEVICE SharedArray<float> get_scales(int step) {
    return SharedArray<float>{kStages * kStageBytes}.offset_by((step & 1) * kColumns * kScaleStride);
  }

  // Returns null for an unused row of the tile, which stays unset: its sums are not stored.
  TREADLE_DEVICE const std::byte* find_x_source(const OutputTile& tile) const {
    const int row = XShare::get_row() / term_count;
    const int term = XShare::get_row() % term_count;
    if (row >= tile.row_count) return nullptr;
    return gemm.x.get_row(get_x_row(tile.first_row + row) * term_count + term).data;
  }

  // Commits one group of copies, which is empty after the last step.
  TREADLE_DEVICE void load_stage(int step, int stage, CodeShare codes, XShare x) const {
    const int remaining_k = get_k() - step * kStepK;
    if (remaining_k > 0) {
      const std::byte* from = codes.source + static_cast<uint32_t>(step * kStepBytes);
      TREADLE_UNROLL
      for (int i = 0; i < CodeShare::kCount; ++i) {
        const int byte = CodeShare::get_column(i) * kChunkBytes;
        copy_async(get_codes(stage).at(CodeShare::get_row(), 0) + byte, from + byte,
                   byte * kCodesPerByte < remaining_k ? kChunkBytes : 0);
      }
    }
    if (remaining_k > 0 && x.source != nullptr) {
      const std::byte* from = x.source + static_cast<uint32_t>(2 * step * kStepK);
      TREADLE_UNROLL
      for (int i = 0; i < XShare::kCount; ++i) {
        const int k = XShare::get_column(i) * kPackFloats;
        copy_async(get_x(stage, XShare::get_row(), k), from + 2 * k, k < remaining_k ? kChunkBytes : 0);
      }
    }
    commit_copies();
  }

  // Returns the bias of the column that this thread finishes, whose load the mainloop hides.
  TREADLE_DEVICE float accumulate(const OutputTile& tile, Sums& sums) const {
    const ChunkedWeight weight(gemm.weight, shifts, 0, tile.group);
    // Columns past the last repeat it.
    const int weight_row =
        get_weight_row(std::min(tile.first_column + CodeShare::get_row(), column_count - 1));
    const CodeShare codes{weight.get_codes(weight_row)};
    const ScaleShare scales{weight.get_scales(weight_row)};
    const XShare x{find_x_source(tile)};
    TREADLE_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load_stage(step, step, codes, x);

    // Rows of scales are not aligned for cp.async, so they pass through registers, one step ahead.
    std::array<uint32_t, ScaleShare::kCount> scale_bits;
    const auto load_scales = [&](int step) {
      TREADLE_UNROLL
      for (int i = 0; i < ScaleShare::kCount; ++i) {
        // Past K the codes are zero, and the last scale repeats.
        const int k = std::min(step * kStepK + ScaleShare::get_column(i) * kScaleGroupColumns, get_k() - 1);
        scale_bits[i] = weight.load_scale_bits(scales.source, k);
      }
    };
    load_scales(0);
    const float bias = load_bias(tile, get_thread_index() % kColumns);

    TREADLE_NO_UNROLL
    for (int step = 0, stage = 0; step * kStepK < get_k();
         ++step, stage = stage + 1 < kStages ? stage + 1 : 0) {
      TREADLE_UNROLL
      for (int i = 0; i < ScaleShare::kCount; ++i)
        get_scales(step)[ScaleShare::get_row() * kScaleStride + ScaleShare::get_column(i)] =
            weight.convert_scale(scale_bits[i]);
      load_scales(step + 1);
      wait_older_copies(kStages - 2);
      sync_block();
      load_stage(step + kStages - 1, stage > 0 ? stage - 1 : kStages - 1, codes, x);
      multiply_stage(step, stage, sums);
    }
    wait_copies();
    return bias;
  }

  // Returns this lane's 8 of the 32 columns from `k` on, as the B operands of two MMAs. Their order is that
  // of decode_codes().
  static TREADLE_DEVICE Fragment load_x(int stage, int row, int k) {
    const int lane = get_lane_index() % kRowLanes;
    if constexpr (kIsMxfp4) {
      const auto [a, b, c, d] = read<Chunk>(get_x(stage, row, k + 8 * lane)).words;
      return {permute_bytes(a, c, 0x5410), permute_bytes(a, c, 0x7632), permute_bytes(b, d, 0x5410),
              permute_bytes(b, d, 0x7632)};
    } else {
      const auto low = read<uint64_t>(get_x(stage, row, k + 4 * lane));
      const auto high = read<uint64_t>(get_x(stage, row, k + 16 + 4 * lane));
      return {static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32), static_cast<uint32_t>(high),
              static_cast<uint32_t>(high >> 32)};
    }
  }

  // Returns the A operands of two MMAs. `codes` is 32 bytes of 16 rows, which in MXFP4 is two scale groups.
  static TREADLE_DEVICE std::array<Fragment, 2> decode_codes(const Fragment& codes, int group) {
    if constexpr (kIsMxfp4) {
      const auto top = convert_float4_codes<Element>(group == 0 ? codes[0] : codes[2]);
      const auto bottom = convert_float4_codes<Element>(group == 0 ? codes[1] : codes[3]);
      return {Fragment{top[0], bottom[0], top[1], bottom[1]}, Fragment{top[2], bottom[2], top[3], bottom[3]}};
    } else {
      const auto decode_chunk = [&](int chunk) {
        const auto top = convert_to_pairs<Element, Code>(codes[2 * chunk]);
        const auto bottom = convert_to_pairs<Element, Code>(codes[2 * chunk + 1]);
        return Fragment{top[0], bottom[0], top[1], bottom[1]};
      };
      return {decode_chunk(0), decode_chunk(1)};
    }
  }

  static TREADLE_DEVICE void multiply_stage(int step, int stage, Sums& sums) {
    const int split = get_warp_index() / 2;
    const int first_column = get_warp_index() % 2 * kWarpColumns;
    std::array<Fragment, kWarpTiles> codes{};
    TREADLE_UNROLL_BY(kRowTiles == 1 ? kWarpScales : 1)  // two groups of the large tile at once would spill
    for (int group = 0; group < kWarpScales; ++group) {
      const int k = split * kWarpK + group * kScaleGroupColumns;
      std::array<Fragment, kRowTiles> x;
      TREADLE_UNROLL
      for (int j = 0; j < kRowTiles; ++j) x[j] = load_x(stage, get_lane_row(j), k);
      TREADLE_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) {
        if (group % kCodesPerByte == 0)
          codes[i] = load_fragment<MmaOperand::kA, Major::kK>(get_codes(stage), first_column + i * kTileSide,
                                                              k / (2 * kCodesPerByte));
        const std::array<Fragment, 2> a = decode_codes(codes[i], group % kCodesPerByte);
        const auto get_scale = [&](int r) {
          return get_scales(
              step)[(first_column + get_lane_row(2 * i + r)) * kScaleStride + k / kScaleGroupColumns];
        };
        const std::array scales = {get_scale(0), get_scale(1)};
        TREADLE_UNROLL
        for (int j = 0; j < kRowTiles; ++j) {
          std::array<float, 4> partial{};
          mma<Element>(partial, a[0], x[j][0], x[j][1]);
          mma<Element>(partial, a[1], x[j][2], x[j][3]);
          TREADLE_UNROLL
          for (int c = 0; c < 4; ++c) sums.tiles[i][j][c] += scales[c / 2] * partial[c];
        }
      }
    }
  }

  TREADLE_DEVICE void finish(const OutputTile& tile, Sums& sums, float bias) const {
    constexpr SharedTile<float> kPartials{0, kColumns};  // kRows rows for each split
    constexpr SharedTile<float> kResults = kPartials.offset_rows(kSplits * kRows);
    static_assert(kResults.offset_rows(kRows).offset <= kSharedBytes);
    sync_block();
    const SharedTile<float> own = kPartials.offset_rows(get_warp_index() / 2 * kRows)
                                      .offset_columns(get_warp_index() % 2 * kWarpColumns);
    sums.for_each([&](int r, int c, float sum) { write(own.at(get_lane_column(c), get_lane_row(r)), sum); });
    sync_block();
    const int column = get_thread_index() % kColumns;
    TREADLE_NO_UNROLL
    for (int row = get_thread_index() / kColumns; row < tile.row_count; row += kThreads / kColumns) {
      float sum = 0;
      TREADLE_NO_UNROLL
      for (int term = term_count - 1; term >= 0; --term) {
        TREADLE_UNROLL
        for (int split = 0; split < kSplits; ++split)
          sum += read<float>(kPartials.at(split * kRows + row * term_count + term, column));
      }
      write(kResults.at(row, column), sum + bias);
    }
    sync_block();
    store_tile<kColumns>(tile, kResults);
  }
};

template <GemvConfig Config>
void launch_gemv(const WeightGemm& gemm, BlockShifts shifts, int term_count) {
  const QuantizedTiles tiles(gemm, shifts, {Config.tile.rows / term_count, Config.tile.columns});
  dispatch_half(gemm.x.dtype, [&]<typename Element>(Element) {
    dispatch_weight_code(gemm.weight.data.dtype, [&]<typename Code>(Code) {
      using Kernel = QuantizedGemv<Element, Code, Config>;
      launch(Kernel{tiles, term_count}, tiles.count_blocks(), Kernel::kThreads, Kernel::kSharedBytes);
    });
  });
}

}  // namespace

void run_quantized_gemv(const WeightGemm& gemm, BlockShifts shifts, int term_count, bool uses_large_tile) {
  uses_large_tile ? launch_gemv<GemvConfig{kLargeGemvTile, 128, 3}>(gemm, shifts, term_count)
                  : launch_gemv<GemvConfig{kSmallGemvTile, 256, 4}>(gemm, shifts, term_count);
}

}  // namespace treadle::cuda
