#include "cuda/kernels/hopper_backward_tiles.h"

#include "cuda/ptx/launch.h"
#include "cuda/tile/softmax.h"

namespace treadle::cuda::hopper {
namespace {

// A block for each entry.
template <int Queries>
struct PrepareTiles {
  static constexpr int kMaxThreads = 128;

  AttentionProblem problem;
  TokenView deltas;
  BackwardTiles<Queries> tiles;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile tile = tiles.index[get_block_index() / tiles.heads];
    if (tile.rows.empty()) return;
    auto* sums = reinterpret_cast<Chunk*>(tiles.get_dq_sums(get_block_index(), 0, 0));
    for (int i = get_thread_index(); i < Queries * tiles.dim / 4; i += kMaxThreads) sums[i] = {};
    if (get_warp_index() == 0)
      write_stats(tile, get_block_index() % tiles.heads, tiles.stats[get_block_index()]);
  }

  TREADLE_DEVICE void write_stats(const VarlenTile& tile, int head, QueryTileStats<Queries>& stats) const {
    constexpr int kMax = std::numeric_limits<int>::max();
    const Sequence sequence = problem.get_sequence(tile.batch);
    Span common{0, kMax};
    Span range{kMax, 0};
    bool has_shift = false;
    TREADLE_UNROLL
    for (int first = 0; first < Queries; first += kWarpLanes) {
      const int row = first + get_lane_index();
      const int64_t query = std::min(tile.rows.begin + row, tile.rows.end - 1);
      const Row saved = problem.stats.get_row(tile.batch, tile.extent.start + query, head);
      const auto max = read<float>(saved.data);
      const auto log_sum = read<float>(saved.offset_by(1).data);
      const auto delta = read<float>(deltas.get_row(tile.batch, tile.extent.start + query, head).data);
      const Span visible =
          row < tile.rows.size() ? Span::from_interval(problem.mask.get_key_range(sequence, query)) : Span{};
      const bool is_live = visible.end != 0 && max != -kInfinity;
      const float shift = is_live && fabsf(max) > kMaxFoldedScore ? max : 0;
      stats.offsets[row] = is_live ? (max - shift + log_sum) * kLog2E : kInfinity;
      stats.shifts[row] = shift;
      stats.deltas[row] = is_live ? delta : 0;
      stats.visible[row] = visible;
      stats.live_rows[first / kWarpLanes] = ballot(is_live);
      has_shift |= shift != 0;
      if (is_live) common = {std::max(common.begin, visible.begin), std::min(common.end, visible.end)};
      if (visible.end != 0) range = {std::min(range.begin, visible.begin), std::max(range.end, visible.end)};
    }
    stats.common_keys = {warp_max(common.begin), warp_min(common.end)};
    stats.key_range = {warp_min(range.begin), warp_max(range.end)};
    stats.sink = problem.sinks ? problem.sinks.get_row().get(head) : 0;
    stats.has_shifts = ballot(has_shift) != 0 ? 1 : 0;
  }
};

// A block for each entry. A thread reads what 4 lanes held: 8 columns of two rows.
template <typename Element, int Queries>
struct WriteDq {
  static constexpr int kMaxThreads = 256;

  BackwardTiles<Queries> tiles;
  TokenView dq;
  float scale;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile tile = tiles.index[get_block_index() / tiles.heads];
    const int packs = tiles.dim / kPackFloats;
    for (int i = get_thread_index(); i < Queries / 2 * packs; i += kMaxThreads) {
      const int column = i % packs * kPackFloats;
      const int row_block = i / packs / 8 * kTileSide;
      const int row = i / packs % 8;
      if (row_block + row >= tile.rows.size() || column >= dq.get_width()) continue;
      const auto* from = reinterpret_cast<const std::byte*>(
          tiles.get_dq_sums(get_block_index(), row_block, column) + 16 * row);
      const Pack low = scale_pack(load_whole_pack<float>(from), scale);
      const Pack high = scale_pack(load_whole_pack<float>(from + sizeof(Pack)), scale);
      TREADLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int64_t query = tile.rows.begin + row_block + row + 8 * half;
        const int c = 2 * half;
        if (query >= tile.rows.end) continue;
        store_pack<Element>(
            dq.get_row(tile.batch, tile.extent.start + query, get_block_index() % tiles.heads), column,
            dq.get_width(),
            {low[c], low[c + 1], low[c + 4], low[c + 5], high[c], high[c + 1], high[c + 4], high[c + 5]});
      }
    }
  }
};

}  // namespace

template <int Queries>
BackwardScratch<Queries>::BackwardScratch(const AttentionProblem& problem, const SoftmaxBackwardStats& stats,
                                          int dim) {
  const VarlenTileIndex index{problem.queries, Queries};
  const int64_t entries = index.count() * problem.get_head_count();
  stats_ = allocate<QueryTileStats<Queries>>(entries);
  dq_sums_ = allocate<float>(entries * Queries * dim);
  tiles_ = {index, static_cast<int>(problem.get_head_count()), dim, stats_.get(), dq_sums_.get()};
  launch(PrepareTiles<Queries>{problem, stats.get_deltas(), tiles_}, entries,
         PrepareTiles<Queries>::kMaxThreads);
}

template <int Queries>
void BackwardScratch<Queries>::write_dq(const TokenView& dq, float scale) const {
  dispatch_half(dq.dtype, [&]<typename Element>(Element) {
    using Kernel = WriteDq<Element, Queries>;
    launch(Kernel{tiles_, dq, scale}, tiles_.index.count() * tiles_.heads, Kernel::kMaxThreads);
  });
}

template class BackwardScratch<64>;
template class BackwardScratch<128>;

}  // namespace treadle::cuda::hopper
