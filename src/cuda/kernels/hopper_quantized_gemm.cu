// A quantized weight times many rows on Hopper. Decoding needs the issue slots of all warps, so none is
// specialized: each decodes the next weight tile while its asynchronous wgmma runs. The weight is the A
// operand, 64 columns of the result for each warpgroup, so that a decoded tile serves up to 256 rows of x.

#include "cuda/hopper/pipeline.h"
#include "cuda/kernels/weight_tile_loader.h"

namespace treadle::cuda::hopper {
namespace {

template <typename Element, Major How>
struct HopperQuantizedGemm : WeightTileLoader<Element, How, kLargeGemmTile> {
  using Loader = WeightTileLoader<Element, How, kLargeGemmTile>;
  using Loader::kColumns, Loader::kMaxThreads, Loader::kRows, Loader::kStepK;

  // Of x, two stages are being loaded and two are read by wgmma.
  static constexpr int kStages = 4;

  struct Memory {
    Loader::TileMetadata metadata;
    Staged<Tile<kRows, kStepK>, kStages> x;
    Staged<Tile<Loader::kWeightRows, Loader::kWeightColumns>, kStages> weight;
  };

  static TREADLE_DEVICE Memory& get_memory() { return SharedArray<Memory>{}[0]; }

  TREADLE_DEVICE void operator()() const {
    const OutputTile tile = this->get_own_tile();
    const int row_count = make_uniform(tile.row_count);
    if (row_count == 0) return;
    const ChunkedWeight weight(this->gemm.weight, this->shifts, 0, tile.group);
    this->write_metadata(tile, weight);
    constexpr SharedTile<float> kResults{sizeof(Memory::metadata), kColumns};
    static_assert(kResults.offset_rows(kRows).offset <= static_cast<int>(sizeof(Memory)));
    row_count <= kRows / 2 ? compute_results<kRows / 2>(tile, weight, kResults)
                           : compute_results<kRows>(tile, weight, kResults);
    sync_block();
    this->template store_tile<kColumns>(tile, kResults);
  }

  // Commits one group of copies, which is empty after the last step. Rows past the tile's stay unset.
  template <int Rows>
  TREADLE_DEVICE void load_x(int step) const {
    constexpr int kRowStride = kMaxThreads / kSlabChunks;
    const int chunk = get_thread_index() % kSlabChunks;
    const int first_row = get_thread_index() / kSlabChunks;
    const int k = step * kStepK + chunk * kPackFloats;
    const int byte_count = 2 * std::clamp(this->get_k() - k, 0, +kPackFloats);
    std::byte* to = get_chunk(get_memory().x[step].get_row(0, 0), first_row, chunk);
    if (step * kStepK < this->get_k()) {
      std::array<const std::byte*, Rows / kRowStride>
          sources;  // read first, since a copy orders memory accesses
      TREADLE_UNROLL
      for (int i = 0; i < Rows / kRowStride; ++i)
        sources[i] = Loader::get_metadata().x_rows[first_row + i * kRowStride];
      TREADLE_UNROLL
      for (int i = 0; i < Rows / kRowStride; ++i) {
        if (sources[i] != nullptr)
          copy_async(to + i * kRowStride * kSlabRowBytes, sources[i] + static_cast<uint32_t>(2 * k),
                     byte_count);
      }
    }
    commit_copies();
  }

  template <int Rows>
  TREADLE_DEVICE void compute_results(const OutputTile& tile, const ChunkedWeight& weight,
                                      SharedTile<float> results) const {
    const int first_column = make_uniform(get_warp_index() / kWarpgroupWarps) * kWarpgroupRows;
    load_x<Rows>(0);
    load_x<Rows>(1);
    auto segments = this->load_segments(tile, weight, 0);
    WarpgroupAccumulator<Rows> sums;  // a row of x is a column of these
    fence_operand(sums);
    TREADLE_NO_UNROLL
    for (int step = 0; step * kStepK < this->get_k(); ++step) {
      auto& weight_tile = get_memory().weight[step];
      this->store_segments(weight, segments, [&](int row, int column) {
        return get_chunk(weight_tile.get_row(column / kSlabColumns, 0), row,
                         column % kSlabColumns / kPackFloats);
      });
      segments = this->load_segments(tile, weight, step + 1);
      wait_older_copies();
      fence_proxy_async();
      sync_block();  // after it, every warp's wgmma of step - 2 has completed
      const auto x = get_memory().x[step].as_k_major();
      if constexpr (How == Major::kK) {
        issue_gemm<Element, kStepK, Update::kAdd>(sums, weight_tile.as_k_major(first_column), x);
      } else {
        issue_gemm<Element, kStepK, Update::kAdd>(sums, weight_tile.as_mn_major(first_column), x);
      }
      load_x<Rows>(step + 2);
      wait_gemms<1>();
    }
    wait_gemms<0>(sums);
    wait_copies();
    const auto get_column = [](int r) { return get_warp_index() * kTileSide + get_lane_row(r); };
    sums.for_each([&](int r, int, float& sum) { sum = Loader::finish_sum(sum, get_column(r)); });
    sync_block();
    sums.for_each(
        [&](int r, int c, float sum) { write(results.at(get_lane_column(c), get_column(r)), sum); });
  }
};

template <Major How>
void launch_gemm(const QuantizedTiles& tiles) {
  dispatch_half(tiles.gemm.x.dtype, [&]<typename Element>(Element) {
    using Kernel = HopperQuantizedGemm<Element, How>;
    launch(Kernel{{tiles}}, tiles.count_blocks(), Kernel::kMaxThreads, sizeof(typename Kernel::Memory));
  });
}

}  // namespace

void run_quantized_gemm(const WeightGemm& gemm, BlockShifts shifts, bool uses_large_tile) {
  const QuantizedTiles tiles(gemm, shifts, uses_large_tile ? kLargeGemmTile : kGemmTile);
  gemm.is_backward ? launch_gemm<Major::kMn>(tiles) : launch_gemm<Major::kK>(tiles);
}

}  // namespace treadle::cuda::hopper
