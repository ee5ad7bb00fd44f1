// The query-major kernel of the general backward pass. A block iterates over keys as the forward pass does.

#include "cuda/kernels/general_backward.h"

namespace treadle::cuda {
namespace {

template <typename Element, int Dim>
struct QueryGradients {
  using Tiles = ScoreGradients<Element>;
  static constexpr int kMaxThreads = 256;
  static constexpr int kKeys = Tiles::kKeys;

  BackwardArguments arguments;  // dq is the slice from first_channel on
  int first_channel;
  TokenView dk_sums, dv_sums;  // optional
  TileScheduler scheduler;
  Tiles tiles;

  TREADLE_DEVICE void operator()() const {
    for_each_item(scheduler.count_items(), arguments.only_if, [&](uint32_t item) { run(scheduler[item]); });
  }

  TREADLE_DEVICE void run(const TileCoordinate& coordinate) const {
    const AttentionProblem& problem = arguments.problem;
    const Sequence sequence = get_checked_sequence(problem, coordinate.batch);
    if (coordinate.rows.empty()) return;
    tiles.scorer.query_tile.describe(problem, arguments.selections, sequence, coordinate);
    Accumulator<kTileSide, Dim> dq;
    run_mainloop(tiles.scorer.make_kv_iterator(), dq);
    dq.for_each([&](int, int, float& value) { value *= problem.scale; });
    tiles.scorer.query_tile.template store<Element>(dq, arguments.gradients.dq);
  }

  TREADLE_DEVICE void run_mainloop(const KvTileIterator<kKeys> kv_tiles,
                                   Accumulator<kTileSide, Dim>& dq) const {
    if (kv_tiles.size() == 0) return;
    const AttentionProblem& problem = arguments.problem;
    const QueryTile& query_tile = tiles.scorer.query_tile;
    const Span common_keys = query_tile.find_common_keys<kTileSide>();
    const auto stats = tiles.load_rows(arguments);
    std::array<float, 2> dscore_sums{};  // of this lane's columns
    kv_tiles[0].locate(problem, query_tile, kv_tiles.keys.end);
    sync_block();
    tiles.load_keys(kv_tiles[0]);
    for (int index = 0; index < kv_tiles.size(); ++index) {
      const bool has_next = index + 1 < kv_tiles.size();
      wait_copies();
      sync_block();
      if (has_next) kv_tiles[index + 1].locate(problem, query_tile, kv_tiles.keys.end);
      const auto dscores = tiles.compute(
          problem, kv_tiles[index], common_keys, stats, static_cast<bool>(dk_sums),
          [](int, int) { return true; },
          [&](auto& values) {
            values.for_each([&](int r, int, float value) { dscore_sums[r] += value; });
            add_to_bias(kv_tiles[index], values);
          });
      multiply(dq, dscores, tiles.scorer.keys.offset_columns(first_channel));
      sync_block();
      if (has_next) tiles.load_keys(kv_tiles[index + 1]);
      if (dk_sums) add_to_keys(kv_tiles[index]);
    }
    if (!problem.sinks) return;
    TREADLE_UNROLL
    for (int r = 0; r < dq.kOwnRows; ++r)
      add_sink_share(r, stats[r].softmax, sum_lanes<kRowLanes>(dscore_sums[r]));
  }

  TREADLE_DEVICE void add_sink_share(int r, SoftmaxStats stats, float dscore_sum) const {
    const QueryTile& query_tile = tiles.scorer.query_tile;
    const QueryRow& row = tiles.scorer.get_row(r);
    if (!row.exists() || get_lane_index() % kRowLanes != 0) return;
    const float share = get_sink_probability(arguments.problem, stats, row.head) * dscore_sum;
    if (arguments.sink_shares)
      *reinterpret_cast<float*>(
          query_tile.get_tensor_row(arguments.sink_shares, tiles.scorer.get_row_index(r)).data) += share;
    if (arguments.gradients.dbias.get_width() == 1) atomic_add(get_bias_sum(row, 0), share);
  }

  TREADLE_DEVICE float* get_bias_sum(const QueryRow& row, int key) const {
    const int64_t batch = tiles.scorer.query_tile.get_header().sequence.batch;
    return reinterpret_cast<float*>(
        arguments.gradients.dbias.get_row(batch, row.head, row.query).offset_by(key).data);
  }

  TREADLE_DEVICE void add_to_bias(const KvTile<kKeys>& tile, typename Tiles::Scores& dscores) const {
    if (arguments.gradients.dbias.get_width() <= 1) return;
    dscores.for_each([&](int r, int c, float value) {
      const QueryRow& row = tiles.scorer.get_row(r);
      if (value != 0 && row.exists()) atomic_add(get_bias_sum(row, tile.first + get_lane_column(c)), value);
    });
  }

  TREADLE_DEVICE void add_to_keys(const KvTile<kKeys>& tile) const {
    for (int index = get_warp_index(); index < tiles.count_panels(); index += get_warp_count()) {
      typename Tiles::ColumnPanel panel;
      tiles.add_to_panel(panel, index);
      const TokenView& view = index < tiles.count_dk_panels() ? dk_sums : dv_sums;
      tiles.reduce_panel(panel, index, view.get_width(),
                         [&](int key) { return tile.get_tensor_row(view, tiles.scorer.query_tile, key); });
    }
  }
};

// The first slice also computes all that is not dQ.
template <typename Element, int Dim>
void launch_slice(const BackwardArguments& arguments, int64_t first_channel, const KeyGradientSums& sums) {
  using Kernel = QueryGradients<Element, Dim>;
  const AttentionProblem& problem = arguments.problem;
  const bool is_first = first_channel == 0;
  const bool has_token_tiles = arguments.only_if != nullptr || problem.block_indices;
  Kernel kernel{arguments, static_cast<int>(first_channel), is_first ? sums.dk.view : TokenView{},
                sums.dv.view};
  kernel.arguments.gradients.dq = slice_channels(arguments.gradients.dq, first_channel);
  if (!is_first) kernel.arguments.gradients.dbias = kernel.arguments.sink_shares = {};
  const BlockShape block =
      fit_block(has_token_tiles ? problem.get_group_size() : count_rows_sharing_keys(problem), kTileSide,
                Kernel::kMaxThreads, [&](SharedLayout& layout, int warps) {
                  kernel.tiles = Kernel::Tiles::allocate(
                      layout, arguments, warps, std::max(first_channel + Dim, problem.q.get_width()));
                });
  const int rows = block.warps * kTileSide;
  kernel.scheduler = TileScheduler(problem, rows, has_token_tiles ? problem.get_group_size() : rows);
  launch(kernel, count_blocks(kernel.scheduler.count_items(), arguments.only_if), block.warps * kWarpLanes,
         block.shared_bytes);
}

}  // namespace

void compute_query_gradients(const BackwardArguments& arguments, bool adds_to_keys) {
  const TokenView& q = arguments.problem.q;
  const KeyGradientSums sums = adds_to_keys ? KeyGradientSums(arguments.gradients) : KeyGradientSums();
  for (int64_t first = 0; first < q.get_width(); first += kMaxSliceChannels) {
    dispatch_head_dim(q.dtype, slice_channels(q, first).get_width(), [&]<typename Element, int Dim>() {
      launch_slice<Element, Dim>(arguments, first, sums);
    });
  }
  sums.write(arguments.gradients, arguments.problem.scale);
}

}  // namespace treadle::cuda
