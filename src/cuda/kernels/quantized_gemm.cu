// A quantized weight times many rows, on mma.sync. Two blocks fit on a multiprocessor, so that one can decode
// while the other multiplies.

#include "cuda/kernels/weight_tile_loader.h"
#include "cuda/ptx/launch.h"

namespace treadle::cuda {
namespace {

template <typename Element>
constexpr TileShape kTileShape{kGemmTile.rows,
                               sizeof(Element) == 2 ? kGemmTile.columns : kGemmTile.columns / 2};

// The warps are 2 x 2.
template <typename Element, Major How>
struct GeneralQuantizedGemm : WeightTileLoader<Element, How, kTileShape<Element>> {
  using Loader = WeightTileLoader<Element, How, kTileShape<Element>>;
  using Loader::kColumns, Loader::kRows, Loader::kStepK, Loader::kWeightColumns, Loader::kWeightRows;
  using Sums = Accumulator<kRows / 2, kColumns / 2>;

  static constexpr bool kIsFloat = std::is_same_v<Element, float>;
  static constexpr int kTilesOffset = sizeof(typename Loader::TileMetadata);
  static constexpr int kXBytes = kRows * SharedTile<Element>{0, kStepK}.get_stride();
  static constexpr int kStageBytes =
      kXBytes + kWeightRows * SharedTile<Element>{0, kWeightColumns}.get_stride();
  static constexpr int kSharedBytes = kTilesOffset + 2 * kStageBytes;

  bool is_chunked;  // whether `shifts` are valid; always so with 16-bit operands

  TREADLE_DEVICE void operator()() const {
    const OutputTile tile = this->get_own_tile();
    if (tile.row_count == 0) return;
    const ChunkedWeight weight(this->gemm.weight, this->shifts, 0, tile.group);
    this->write_metadata(tile, weight);
    Sums sums;
    accumulate(tile, weight, sums);
    finish(tile, sums);
  }

  static TREADLE_DEVICE SharedTile<Element> get_x_tile(int step) {
    return {kTilesOffset + (step & 1) * kStageBytes, kStepK};
  }
  static TREADLE_DEVICE SharedTile<Element> get_weight_tile(int step) {
    return {get_x_tile(step).offset + kXBytes, kWeightColumns};
  }
  static TREADLE_DEVICE int get_warp_row() { return get_warp_index() / 2 * (kRows / 2); }
  static TREADLE_DEVICE int get_warp_column() { return get_warp_index() % 2 * (kColumns / 2); }

  TREADLE_DEVICE void load_x(int step) const {
    const int64_t offset = int64_t{step} * kStepK * sizeof(Element);
    const RowFormat format{std::min(this->get_k() - step * kStepK, +kStepK), sizeof(Element), true};
    get_x_tile(step).fill(kRows, format, [&](int row) {
      const std::byte* source = Loader::get_metadata().x_rows[row];
      return source != nullptr ? source + offset : nullptr;
    });
  }

  // For any strides and block shape, and for float weights.
  TREADLE_DEVICE void decode_elements(const OutputTile& tile, int step) const {
    const WeightMatrix matrix = this->gemm.weight[tile.group];
    const auto read_weight = [&](int row, int column) {
      return matrix.get_unscaled(row, column) * (matrix.is_quantized() ? matrix.get_scale(row, column) : 1);
    };
    TREADLE_NO_UNROLL
    for (int index = get_thread_index(); index < kWeightRows * kWeightColumns; index += Loader::kMaxThreads) {
      const int row = index / kWeightColumns;
      const int column = index % kWeightColumns;
      write(get_weight_tile(step).at(row, column),
            this->read_tile_element(tile, step, row, column, read_weight));
    }
  }

  TREADLE_DEVICE void accumulate(const OutputTile& tile, const ChunkedWeight& weight, Sums& sums) const {
    const auto step_count = static_cast<int>(ceil_div(this->get_k(), kStepK));
    const bool has_segments = !kIsFloat || is_chunked;
    typename Loader::Segments segments;
    TREADLE_NO_UNROLL
    for (int step = -1; step < step_count; ++step) {
      const SharedTile<Element> b = get_weight_tile(step);
      if (step >= 0) {
        if (has_segments) {
          this->store_segments(weight, segments, [&](int row, int column) { return b.at(row, column); });
        } else if constexpr (kIsFloat) {
          decode_elements(tile, step);
        }
        wait_copies();
        sync_block();
      }
      if (step + 1 < step_count) {
        load_x(step + 1);
        if (has_segments) segments = this->load_segments(tile, weight, step + 1);
      }
      if (step < 0 || get_warp_row() >= tile.row_count) continue;
      multiply<Major::kK, How>(
          sums, get_x_tile(step).offset_rows(get_warp_row()),
          How == Major::kK ? b.offset_rows(get_warp_column()) : b.offset_columns(get_warp_column()), kStepK);
    }
  }

  TREADLE_DEVICE void finish(const OutputTile& tile, Sums& sums) const {
    constexpr SharedTile<float> kResults{kTilesOffset, kColumns};
    static_assert(kResults.offset_rows(kRows).offset <= kSharedBytes);
    sums.for_each([](int, int c, float& sum) {
      sum = Loader::finish_sum(sum, get_warp_column() + get_lane_column(c));
    });
    sync_block();
    TREADLE_UNROLL
    for (int r = 0; r < Sums::kOwnRows; ++r)
      sums.store_floats(r, {kResults.at(get_warp_row() + get_lane_row(r), get_warp_column())}, kColumns / 2);
    sync_block();
    this->template store_tile<kColumns>(tile, kResults);
  }
};

template <Major How>
void launch_gemm(const WeightGemm& gemm, std::optional<BlockShifts> shifts) {
  dispatch_dtype(gemm.x.dtype, [&]<typename Element>(Element) {
    using Kernel = GeneralQuantizedGemm<Element, How>;
    const QuantizedTiles tiles(gemm, shifts.value_or(BlockShifts{}), kTileShape<Element>);
    launch(Kernel{{tiles}, shifts.has_value()}, tiles.count_blocks(), Kernel::kMaxThreads,
           Kernel::kSharedBytes);
  });
}

}  // namespace

void run_quantized_gemm(const WeightGemm& gemm, std::optional<BlockShifts> shifts) {
  gemm.is_backward ? launch_gemm<Major::kMn>(gemm, shifts) : launch_gemm<Major::kK>(gemm, shifts);
}

}  // namespace treadle::cuda
