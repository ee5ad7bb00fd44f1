// NSA's importance scores and top-k on Hopper, for groups of 4, 8 or 16 heads. A warp's rows are then whole
// tokens, so it sums their heads and chooses their blocks alone.

#include "cuda/kernels/block_selection.h"
#include "cuda/kernels/hopper.h"
#include "cuda/kernels/hopper_query_major.h"
#include "cuda/tile/top_k.h"

namespace treadle::cuda::hopper {
namespace {

constexpr int kKeys = 128;
constexpr int kSelectionRows = 2 * kWarpgroupRows;
constexpr int kMinHeads = 4;

// Sums values over pairs of rows that are `Distance` lanes apart. Each lane keeps half of the sums.
template <int Distance, size_t Count>
TREADLE_DEVICE std::array<float, Count / 2> fold_rows(const std::array<float, Count>& values) {
  const bool keeps_upper = (get_lane_index() & Distance) != 0;
  std::array<float, Count / 2> sums;
  TREADLE_UNROLL
  for (size_t i = 0; i < sums.size(); ++i) {
    const float lower = values[i];
    const float upper = values[i + sums.size()];
    sums[i] =
        (keeps_upper ? upper : lower) + shuffle(keeps_upper ? lower : upper, get_lane_index() ^ Distance);
  }
  return sums;
}

template <typename Element, int Dim>
struct HopperSelection : QueryMajor<2, kKeys> {
  static constexpr int kRegisters = 208;
  static constexpr int kLoaders = 2;
  static constexpr int kWorkStages = 2;
  static constexpr int kKeyStages = Dim <= 128 ? 4 : 2;
  using Columns = std::array<float, WarpgroupAccumulator<kKeys>::kOwnColumns>;

  struct Buffers {
    Staged<Tile<kRows, Dim>, 2> q;
    Staged<Tile<kKeys, Dim>, kKeyStages> k;
    Pipeline<2> q_pipeline;
    Pipeline<kKeyStages> k_pipeline;

    TREADLE_DEVICE void init() {
      q_pipeline.init(kWarps);
      k_pipeline.init(kWarps);
    }
  };

  View<4> totals, ranks;  // of a TopKScratch, with a slot for each block
  int heads;

  HopperSelection(const AttentionProblem& original, const TopKScratch& scratch)
      : QueryMajor(original),
        totals(scratch.totals.view),
        ranks(scratch.ranks.view),
        heads(static_cast<int>(original.get_group_size())) {}

  template <int Loader>
  TREADLE_DEVICE void load(const WorkTile& work, Buffers& buffers, WorkState state) const {
    Loader == 0 ? load_queries(work, buffers, state.work)
                : load_kv_tiles(k, work, buffers.k, buffers.k_pipeline, nullptr, state.step);
  }

  TREADLE_DEVICE void consume(const WorkTile& work, Buffers& buffers, WorkState state, int warpgroup) const {
    const QueryTile query_tile = work.get_query_tile();
    const std::array<SoftmaxStats, 2> rows = {
        SoftmaxStats::load(query_tile.get_tensor_row(problem.stats, QueryTile::get_row_index<kTileSide>(0))),
        SoftmaxStats::load(query_tile.get_tensor_row(problem.stats, QueryTile::get_row_index<kTileSide>(1)))};
    WarpgroupAccumulator<kKeys> scores;
    buffers.q_pipeline.wait_full(state.work);
    for (int first = work.keys.begin; first < work.keys.end; first += kKeys, ++state.step) {
      buffers.k_pipeline.wait_full(state.step);
      Order::sync(warpgroup);
      issue_gemm<Element, Dim, Update::kAssign>(scores,
                                                buffers.q[state.work].as_k_major(warpgroup * kWarpgroupRows),
                                                buffers.k[state.step].as_k_major());
      Order::arrive(warpgroup);
      wait_gemms<0>(scores);
      buffers.k_pipeline.release(state.step);
      // There is no mask, since a token's totals are read only for its visible entries.
      std::array<Columns, 2> probabilities;
      scores.for_each([&](int r, int c, float score) {
        probabilities[r][c] = rows[r].compute_probability(multiply_rounded(score, problem.scale));
      });
      sum_heads(probabilities, first);
    }
    buffers.q_pipeline.release(state.work);
    for (int index = get_warp_index() * kTileSide; index < (get_warp_index() + 1) * kTileSide;
         index += heads) {
      if (!query_tile.rows[index].exists()) break;
      select_top_k(problem, work.header.sequence, work.rows[index].query, work.header.kv_head,
                   totals.get_row(get_block_index(), index / heads, 0),
                   ranks.get_row(get_block_index(), index / heads, 0));
    }
    sync_warp();
  }

  TREADLE_DEVICE void sum_heads(std::array<Columns, 2>& probabilities, int first) const {
    if (heads < kTileSide) {
      sum_rows(probabilities[1], 1, first);
    } else {
      TREADLE_UNROLL
      for (size_t c = 0; c < probabilities[0].size(); ++c) probabilities[0][c] += probabilities[1][c];
    }
    sum_rows(probabilities[0], 0, first);
  }

  // Over the heads among each lane's row r.
  TREADLE_DEVICE void sum_rows(const Columns& values, int r, int first) const {
    auto* to = reinterpret_cast<float*>(
        totals.get_row(get_block_index(), QueryTile::get_row_index<kTileSide>(r) / heads, 0).data);
    const auto of_four = fold_rows<2 * kRowLanes>(fold_rows<kRowLanes>(values));
    const int column = (get_lane_row(0) & 1) * 16 + (get_lane_row(0) & 2) * 4;
    if (heads == kMinHeads) return store(of_four, to, first + get_lane_column(column));
    store(fold_rows<4 * kRowLanes>(of_four), to, first + get_lane_column(column + (get_lane_row(0) & 4)));
  }

  template <size_t Count>
  TREADLE_DEVICE void store(const std::array<float, Count>& sums, float* to, int first) const {
    TREADLE_UNROLL
    for (int c = 0; c < static_cast<int>(Count); ++c) {
      const int entry = first + get_column_offset(c);
      if (entry < totals.get_width()) to[entry] = sums[c];
    }
  }
};

int64_t count_tile_tokens(const AttentionProblem& problem) {
  return kSelectionRows / problem.get_group_size();
}

}  // namespace

// With few query tiles, the general kernel does better by splitting the entries.
bool supports_selection(const AttentionProblem& problem) {
  const int64_t heads = problem.get_group_size();
  const int64_t blocks = get_device_limits().multiprocessors;
  return fits_pipeline(problem, {problem.q, problem.k}) && problem.q.get_width() <= 192 &&
         heads >= kMinHeads && kTileSide % heads == 0 &&
         2 * TileScheduler(problem, kSelectionRows, kSelectionRows).count_items() >= blocks &&
         TopKScratch::get_max_slots(problem, count_tile_tokens(problem)) >= blocks;
}

void select_blocks(const AttentionProblem& problem) {
  const TopKScratch scratch(problem, get_device_limits().multiprocessors, count_tile_tokens(problem));
  const auto run = [&](const auto& op) {
    launch_persistent(op, op.scheduler.count_items(), choose_assignment(problem, op.scheduler.count_items()));
  };
  dispatch_half(problem.q.dtype, [&]<typename Element>(Element) {
    if (problem.q.get_width() <= 64) return run(HopperSelection<Element, 64>(problem, scratch));
    if (problem.q.get_width() <= 128) return run(HopperSelection<Element, 128>(problem, scratch));
    run(HopperSelection<Element, 192>(problem, scratch));
  });
}

}  // namespace treadle::cuda::hopper
