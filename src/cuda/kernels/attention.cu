// The forward pass: the selection of a kernel, and the general one, for every GPU, dtype and option.

#include "cuda/kernels/attention_output.h"
#include "cuda/kernels/attention_plan.h"
#include "cuda/kernels/block_selection.h"
#include "cuda/kernels/decode.h"
#include "cuda/kernels/hopper.h"
#include "cuda/kernels/kernels.h"

namespace treadle::cuda {
namespace {

// A warp has `Rows` rows. With 32, each fragment of K and V feeds two MMAs; that takes 128 registers for the
// output at dimension 128, and so leaves room for the scores of 32 keys.
template <typename Element, int Dim, int Rows, bool IsQuantized>
struct GeneralForward {
  static constexpr int kMaxThreads = 128;
  static constexpr int kKeys = Dim * sizeof(Element) >= 512 ? 16 : (Rows > kTileSide) && Dim == 64 ? 64 : 32;
  using State = SoftmaxState<Element, Rows, Dim>;

  AttentionProblem problem;
  Selections selections;
  const int* only_if;  // optional: a NonFiniteFlag
  TileScheduler scheduler;
  SplitStates states;
  Scorer<Element, Rows, kKeys, IsQuantized> scorer;
  TensorTile<Element> values;

  TREADLE_DEVICE void operator()() const {
    if constexpr (Rows == kTileSide) {
      for_each_item(scheduler.count_items(), only_if, [&](uint32_t item) { run(scheduler[item]); });
    } else {
      run(scheduler[get_block_index()]);
    }
  }

  TREADLE_DEVICE void run(const TileCoordinate& coordinate) const {
    const Sequence sequence = get_checked_sequence(problem, coordinate.batch);
    if (coordinate.rows.empty()) return;
    const QueryTile& query_tile = scorer.query_tile;
    query_tile.describe(problem, selections, sequence, coordinate);
    State state;
    run_mainloop(scorer.make_kv_iterator().split(coordinate.split, scheduler.splits), state);
    if (states.rows) return save_split(states, coordinate.split, query_tile, state);
    finish_rows(problem, query_tile, state, [&](bool is_residual) {
      query_tile.store<Element>(state.out, is_residual ? problem.residual : problem.out);
    });
  }

  // Each buffer is refilled as soon as it has been read, so loads of K and V are in flight together.
  TREADLE_DEVICE void run_mainloop(const KvTileIterator<kKeys> tiles, State& state) const {
    if (tiles.size() == 0) return;
    const Span common_keys = scorer.query_tile.template find_common_keys<Rows>();
    ValueScaler<Rows> value_scaler;
    scorer.start(problem, tiles);
    for (int index = 0; index < tiles.size(); ++index) {
      const bool has_next = index + 1 < tiles.size();
      if constexpr (IsQuantized) {
        load_codes(values, tiles[index], &KvPointers::v, problem.v_scales, scorer.query_tile);
      } else {
        tiles[index].load_values(values);
      }
      commit_copies();
      if (has_next) tiles[index + 1].locate(problem, scorer.query_tile, tiles.keys.end);
      wait_older_copies();
      scorer.convert_keys(problem);
      sync_block();
      auto scores = scorer.compute(problem, tiles[index], common_keys);
      sync_block();
      if (has_next) scorer.load_keys(problem, tiles[index + 1]);
      commit_copies();
      const auto factors = state.exponentiate(scores);
      if constexpr (!IsQuantized) state.rescale(factors);
      apply_dropout(problem.dropout, scorer.query_tile.template get_warp_rows<Rows>(), tiles[index].first,
                    scores);
      wait_older_copies();
      const SharedTile<Element> value_tile{values.offset, Dim};
      if constexpr (IsQuantized) convert_codes(value_tile, kKeys, problem.v.dtype);
      sync_block();
      if constexpr (IsQuantized) state.rescale(value_scaler.fold_scales(scores, value_tile, factors));
      multiply(state.out, scores, value_tile);
      sync_block();
    }
    if constexpr (IsQuantized) value_scaler.restore_unit(state.out);
  }
};

// With `only_if`, a query tile is a single token.
template <typename Element, int Dim, int Rows, bool IsQuantized = false>
void launch_general(const AttentionProblem& problem, const Selections& selections, const int* only_if) {
  using Kernel = GeneralForward<Element, Dim, Rows, IsQuantized>;
  const bool has_token_tiles = only_if != nullptr || problem.block_indices;
  Kernel kernel{problem, selections, only_if};
  const BlockShape block = fit_block(
      has_token_tiles ? problem.get_group_size() : count_rows_sharing_keys(problem), Rows,
      Kernel::kMaxThreads, [&](SharedLayout& layout, int warps) {
        kernel.scorer = decltype(kernel.scorer)::allocate(layout, problem, warps, problem.q.get_width());
        kernel.values = layout.tile<Element>(Kernel::kKeys, Dim, problem.v);
      });
  const int rows = block.warps * Rows;
  kernel.scheduler = TileScheduler(problem, rows, has_token_tiles ? problem.get_group_size() : rows);
  if (only_if == nullptr)
    kernel.scheduler.splits = choose_key_splits(problem, kernel.scheduler.count_items() * block.warps);
  const SplitMerger merger(problem, kernel.scheduler.splits);
  kernel.states = merger.get_states();
  launch(kernel, count_blocks(kernel.scheduler.count_items(), only_if), block.warps * kWarpLanes,
         block.shared_bytes);
  merger.merge(problem);
}

void run_general(const AttentionProblem& whole, const Selections& selections, const int* only_if = nullptr) {
  for (int64_t first = 0; first < whole.v.get_width(); first += kMaxSliceChannels) {
    AttentionProblem problem = whole;
    for (TokenView* view : {&problem.v, &problem.out, &problem.residual})
      *view = slice_channels(*view, first);
    // The widest bucket also has the smallest KV tile, which wide keys need to fit in shared memory.
    const int64_t width = whole.q.get_width() > kMaxSliceChannels ? kMaxSliceChannels : problem.v.get_width();
    dispatch_head_dim(problem.q.dtype, width, [&]<typename Element, int Dim>() {
      if (problem.k_scales)
        return launch_general<Element, Dim, kTileSide, true>(problem, selections, only_if);
      if constexpr (sizeof(Element) == 2 && Dim <= 128) {
        if (only_if == nullptr && count_rows_sharing_keys(problem) > 4 * kTileSide)
          return launch_general<Element, Dim, 2 * kTileSide>(problem, selections, nullptr);
      }
      launch_general<Element, Dim, kTileSide>(problem, selections, only_if);
    });
  }
}

void run_forward(const AttentionProblem& problem) {
  const bool has_float_cache = !problem.k_scales;  // which every Hopper kernel requires
  if (has_float_cache && hopper::supports_forward(problem)) return hopper::run_forward(problem);
  const ScratchTensor selections = sort_selections(problem);
  if (has_float_cache && hopper::supports_sparse_forward(problem))
    return hopper::run_sparse_forward(problem, selections.view);
  if (has_float_cache && hopper::supports_latent_forward(problem))
    return hopper::run_latent_forward(problem, selections.view);
  supports_decode(problem) ? run_decode(problem, selections.view) : run_general(problem, selections.view);
}

void isolate_documents(const AttentionProblem& problem) {
  const NonFiniteFlag flag;
  flag.scan(problem.queries, problem.out ? problem.out : problem.residual);
  run_general(problem, {}, flag.get());
}

void fill_padding_rows(const AttentionProblem& problem) {
  const Compression compression = problem.compression.value_or(Compression{});
  fill_padding(problem.queries, {{{problem.out, 0},
                                  {problem.residual, 0},
                                  {problem.lse, -kInfinity},
                                  {problem.stats, -kInfinity},
                                  {compression.block_indices, -1},
                                  {compression.scores, 0}}});
}

}  // namespace

void attention(const AttentionProblem& original) {
  check_attention(original);
  if (original.get_head_count() == 0) return;
  AttentionProblem problem = original;
  const bool needs_selection =
      problem.compression && problem.compression->block_indices && !decode_selects_blocks(problem);
  ScratchTensor stats;
  if (needs_selection && !problem.stats) {
    stats =
        ScratchTensor(DType::kFloat32, {problem.q.shape[0], problem.q.shape[1], problem.get_head_count(), 2});
    problem.stats = stats.view;
  }
  run_forward(problem);
  if (problem.mask.key_range) isolate_documents(problem);
  if (needs_selection) select_blocks(problem);
  fill_padding_rows(original);
}

}  // namespace treadle::cuda
