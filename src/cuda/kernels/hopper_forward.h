// The forward pass on Hopper: FlashAttention-3's mainloop, with ping-pong between warpgroups and each tile's
// softmax overlapped with the previous tile's P @ V.
#pragma once

#include "cuda/kernels/hopper_query_major.h"

namespace treadle::cuda::hopper {

enum class ForwardKind : uint8_t { kPlain, kWithOptions, kSparse };

// A consumer thread holds value_dim / 2 registers of output, keys / 2 of scores and keys / 4 of
// probabilities.
struct ForwardConfig {
  int dim;
  int value_dim;
  int keys;
  int kv_stages;
  int q_stages;
  int work_stages = 2;
  int warpgroups = 2;
};

template <typename Element, ForwardKind Kind, ForwardConfig Config>
struct HopperForward : QueryMajor<Config.warpgroups, Config.keys, Kind == ForwardKind::kSparse> {
  static constexpr int kDim = Config.dim;
  static constexpr int kValueDim = Config.value_dim;
  static constexpr int kKeys = Config.keys;
  static constexpr int kKvStages = Config.kv_stages;
  static constexpr int kQStages = Config.q_stages;
  static constexpr int kWorkStages = Config.work_stages;
  static constexpr int kRegisters = Config.warpgroups == 2 ? 224 : 152;
  static constexpr int kLoaders = 3;
  static constexpr bool kHasOptions = Kind == ForwardKind::kWithOptions;
  static constexpr bool kIsSparse = Kind == ForwardKind::kSparse;

  using Base = QueryMajor<Config.warpgroups, kKeys, kIsSparse>;
  using Base::problem;
  using typename Base::Order;
  using typename Base::WorkTile;
  using State = SoftmaxState<Element, kTileSide, kValueDim>;

  struct Buffers {
    Staged<Tile<Base::kRows, kDim>, kQStages> q;  // also stages the output
    Staged<Tile<kKeys, kDim>, kKvStages> k;
    Staged<Tile<kKeys, kValueDim>, kKvStages> v;
    std::array<BiasTile<kTileSide, kKeys>, kHasOptions ? Base::kWarps : 0> bias;
    Staged<TileMetadata<kKeys>, kKvStages> metadata;
    Pipeline<kQStages> q_pipeline;
    Pipeline<kKvStages> k_pipeline, v_pipeline;

    TREADLE_DEVICE void init() {
      q_pipeline.init(Base::kWarps);
      k_pipeline.init(Base::kWarps);
      v_pipeline.init(Base::kWarps);
    }
  };

  TmaTensor v, out, residual;
  SplitStates states;

  explicit HopperForward(const AttentionProblem& original)
      : Base(original),
        v(TmaTensor::for_tokens(original.v, kKeys, original.keys)),
        out(TmaTensor::for_query_rows(original.out, kTileSide, original.get_group_size())),
        residual(TmaTensor::for_query_rows(original.residual, kTileSide, original.get_group_size())) {}

  template <int Loader>
  TREADLE_DEVICE void load(const WorkTile& work, Buffers& buffers, WorkState state) const {
    if (Loader == 0) this->load_queries(work, buffers, state.work);
    if (Loader == 1)
      this->load_kv_tiles(this->k, work, buffers.k, buffers.k_pipeline, &buffers.metadata, state.step);
    if (Loader == 2) this->load_kv_tiles(v, work, buffers.v, buffers.v_pipeline, nullptr, state.step);
  }

  TREADLE_DEVICE void consume(const WorkTile& work, Buffers& buffers, WorkState state, int warpgroup) const {
    const QueryTile query_tile = work.get_query_tile();
    Mainloop mainloop{*this, work, buffers, state.work, warpgroup};
    buffers.q_pipeline.wait_full(state.work);
    mainloop.run(state.step);
    State& softmax = mainloop.softmax;
    if (states.rows) {
      save_split(states, work.coordinate.split, query_tile, softmax);
    } else {
      finish_rows(problem, query_tile, softmax, [&](bool is_residual) {
        const int first_row = get_warp_index() * kTileSide;
        auto& tile = buffers.q[state.work];
        const StoreStaging<kDim / kSlabColumns> staging{tile.get_row(0, first_row), tile.kSlabBytes};
        store_query_rows<Element>(softmax.out, staging, is_residual ? residual : out, query_tile, first_row,
                                  work.row_count);
      });
      wait_staging();
    }
    buffers.q_pipeline.release(state.work);
  }

  struct Mainloop {
    const HopperForward& op;
    const WorkTile& work;
    Buffers& buffers;
    uint32_t work_state;
    int warpgroup;
    State softmax;
    WarpgroupAccumulator<kKeys> scores;
    RegisterOperand<kKeys> probabilities;
    std::array<Span, 2> visible_columns;  // of the first KV tile

    TREADLE_DEVICE void run(uint32_t state) {
      const uint32_t last_state = state + make_uniform(work.step_count) - 1;
      if (last_state + 1 == state) return;
      int first_key = work.keys.begin;
      const QueryRow* own_rows = &work.rows[get_warp_index() * kTileSide + get_lane_row(0)];
      visible_columns = {get_own_columns(own_rows[0].visible, first_key),
                         get_own_columns(own_rows[8].visible, first_key)};
      load_bias(first_key);
      issue_scores(state);
      Order::arrive(warpgroup);
      wait_gemms<0>(scores);
      exponentiate(state, first_key);
      probabilities.template convert<Element>(scores);
      buffers.v_pipeline.wait_full(state);
      for (; state != last_state; ++state) {
        issue_scores(state + 1);
        issue_values(state);
        Order::arrive(warpgroup);
        wait_gemms<1>(scores);
        const auto factors = exponentiate(state + 1, first_key += kKeys);
        // Its loop also keeps the assembler from moving the wait below ahead of the exponentials.
        buffers.v_pipeline.wait_full(state + 1);
        finish_values(state);
        softmax.rescale(factors);
        probabilities.template convert<Element>(scores);
      }
      issue_values(state);
      finish_values(state);
    }

    TREADLE_DEVICE void issue_scores(uint32_t state) {
      buffers.k_pipeline.wait_full(state);
      Order::sync(warpgroup);
      issue_gemm<Element, kDim, Update::kAssign>(scores,
                                                 buffers.q[work_state].as_k_major(warpgroup * kWarpgroupRows),
                                                 buffers.k[state].as_k_major());
    }

    TREADLE_DEVICE void issue_values(uint32_t state) {
      issue_gemm<Element, kKeys, Update::kAdd>(softmax.out, probabilities, buffers.v[state].as_mn_major());
    }

    TREADLE_DEVICE void finish_values(uint32_t state) {
      wait_gemms<0>(softmax.out);
      buffers.v_pipeline.release(state);
    }

    TREADLE_DEVICE void load_bias(int first_key) {
      if constexpr (kHasOptions) {
        if (!op.problem.bias || first_key >= work.keys.end) return;
        buffers.bias[get_warp_index()].load(op.problem.bias, first_key, [&](int index) {
          const QueryRow& row = work.rows[get_warp_index() * kTileSide + index];
          return row.exists() ? op.problem.bias.get_row(work.header.sequence.batch, row.head, row.query).data
                              : nullptr;
        });
      }
    }

    // Converts the scores into probabilities, and returns the factors for SoftmaxState::rescale().
    TREADLE_DEVICE auto exponentiate(uint32_t state, int first_key) {
      const AttentionProblem& problem = op.problem;
      const WarpRows rows{work.header.sequence, &work.rows[get_warp_index() * kTileSide]};
      if constexpr (kHasOptions) {
        transform_scores<Tanh::kFast>(problem, rows, first_key, scores, [](int, int, float) {});
        if (problem.bias) buffers.bias[get_warp_index()].template add_to<false>(scores, problem.bias.dtype);
        load_bias(first_key + kKeys);
      }
      kIsSparse ? mask_sparse(rows, buffers.metadata[state].sparse)
                : mask_dense(first_key, buffers.metadata[state]);
      buffers.k_pipeline.release(state);
      const auto factors = softmax.template exponentiate<!kHasOptions>(scores, problem.scale);
      if (kHasOptions) apply_dropout(problem.dropout, rows, first_key, scores);
      fence_operand(scores);
      return factors;
    }

    TREADLE_DEVICE void mask_dense(int first_key, const TileMetadata<kKeys>& metadata) {
      if (work.common_keys.covers(first_key, kKeys)) return;
      const int passed = (first_key - work.keys.begin) >> 2;
      mask_columns(
          scores,
          [&](int r) { return Span{visible_columns[r].begin - passed, visible_columns[r].end - passed}; },
          &metadata.unmasked[get_lane_index() % kRowLanes]);
    }

    TREADLE_DEVICE void mask_sparse(const WarpRows& rows, SparseKvTile tile) {
      apply_mask(tile.first_key, scores, [&](int r) {
        const auto token = static_cast<uint32_t>(rows[r].query - work.rows[0].query) % kWarpLanes;
        return (tile.token_mask >> token & 1) != 0 ? rows[r].visible : Span{};
      });
    }
  };
};

template <ForwardKind Kind, ForwardConfig Config>
void launch_forward(const AttentionProblem& problem) {
  dispatch_half(problem.q.dtype, [&]<typename Element>(Element) {
    launch_with_splits(HopperForward<Element, Kind, Config>(problem), 512);
  });
}

void run_forward_with_options(const AttentionProblem& original);
bool try_forward_variant(const AttentionProblem& problem);

}  // namespace treadle::cuda::hopper
