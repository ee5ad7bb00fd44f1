// The backward pass on Hopper: five GEMMs for each pair of a KV tile and a query tile. Scores are transposed,
// so that P and dS are operand A of the GEMMs for dV and dK. dS also goes through shared memory to the GEMM
// for dQ, whose result is added to fp32 sums in global memory.
#pragma once

#include "cuda/hopper/bias_tile.h"
#include "cuda/kernels/hopper_key_major.h"

namespace treadle::cuda::hopper {

struct BackwardConfig {
  int dim;
  int value_dim;
  int queries;
  int query_stages;
  int kv_stages = 1;
  bool has_options = false;
  bool reduces_in_bulk = false;  // dQ goes through shared memory and TMA, and not from the registers
  bool has_ping_pong = false;

  // Up to dimension 128 each warpgroup has 64 keys. Above, dK and dV of 64 keys fill the registers of both,
  // so they split the queries of the scores and the columns of dK and dV.
  constexpr bool shares_keys() const { return dim > 128; }
  constexpr int keys() const { return shares_keys() ? 64 : 128; }
};

template <typename Element, BackwardConfig Config>
struct HopperBackward : KeyMajor<Config.keys(), Config.queries> {
  static constexpr int kDim = Config.dim;
  static constexpr int kValueDim = Config.value_dim;
  static constexpr int kKeys = Config.keys();
  static constexpr int kQueries = Config.queries;
  static constexpr int kQueryStages = Config.query_stages;
  static constexpr int kKvStages = Config.kv_stages;
  static constexpr bool kHasOptions = Config.has_options;
  static constexpr bool kReducesInBulk = Config.reduces_in_bulk;
  static constexpr bool kHasPingPong = Config.has_ping_pong;
  static constexpr bool kSharesKeys = Config.shares_keys();
  static constexpr int kWarpgroups = 2;
  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kRegisters = 232;
  static constexpr int kLoaders = 3;
  static constexpr int kWorkStages = kSharesKeys && kHasOptions ? 1 : 2;  // as shared memory allows
  // What one warpgroup computes.
  static constexpr int kOwnQueries = kSharesKeys ? kQueries / 2 : kQueries;
  static constexpr int kOwnDim = kSharesKeys ? kDim / 2 : kDim;
  static constexpr int kOwnValueDim = kSharesKeys ? kValueDim / 2 : kValueDim;
  static constexpr bool kSplitsDqRows = kQueries == 2 * kWarpgroupRows;
  static constexpr int kOwnDqColumns = kSplitsDqRows ? kDim : kDim / 2;
  static constexpr int kDqColumns = std::min(kOwnDqColumns, 64);  // at a time

  using Base = KeyMajor<kKeys, kQueries>;
  using Base::problem;
  using typename Base::Step;
  using typename Base::WorkTile;
  using Stats = QueryTileStats<kQueries>;
  using Scores = WarpgroupAccumulator<kOwnQueries>;
  using DqTile = WarpgroupAccumulator<kDqColumns>;

  struct Buffers {
    Staged<Tile<kKeys, kDim>, kKvStages> k;
    Staged<Tile<kKeys, kValueDim>, kKvStages> v;
    Staged<Tile<kQueries, kDim>, kQueryStages> q;
    Staged<Tile<kQueries, kValueDim>, kQueryStages> dout;
    // Two stages of dS, or with shared keys dS and P. They also stage dK and dV.
    Staged<Tile<kKeys, kQueries>, 2> scores;
    std::array<std::array<Chunk, kDqColumns * 4>, kReducesInBulk ? kWarps : 0> dq;
    std::array<BiasTile<kOwnQueries, kTileSide, kSharesKeys ? 0 : kChunkBytes>, kHasOptions ? kWarps : 0>
        bias;
    Staged<Stats, kQueryStages> stats;
    Pipeline<kKvStages> kv_pipeline;
    Pipeline<kQueryStages> query_pipeline;
    Pipeline<kSharesKeys ? 1 : 2> score_pipeline;

    TREADLE_DEVICE void init() {
      kv_pipeline.init(kWarps, 2);
      query_pipeline.init(kWarps, 3);
      score_pipeline.init(kWarps, kWarps);
    }
  };

  TmaTensor dk, dv;  // with splits, fp32 parts that follow one another along the heads
  View<4> dbias_sums;
  float* sink_sums = nullptr;  // optional: [head][KV tile][warp]
  int sink_sum_count = 0;      // of a head
  DqOrder dq_order;

  using Base::Base;

  template <int Loader>
  TREADLE_DEVICE void load(const WorkTile& work, Buffers& buffers, WorkState state) const {
    if (Loader == 0)
      this->load_kv(work, buffers.k[state.work], buffers.v[state.work],
                    buffers.kv_pipeline.acquire(state.work));
    if (Loader == 1)
      this->load_query_tiles(this->q, work, buffers.q, buffers.query_pipeline, &buffers.stats, state.step);
    if (Loader == 2)
      this->load_query_tiles(this->dout, work, buffers.dout, buffers.query_pipeline, nullptr, state.step);
  }

  TREADLE_DEVICE void consume(const WorkTile& work, Buffers& buffers, WorkState state, int warpgroup) const {
    Mainloop mainloop{*this, work, buffers, state.work, warpgroup};
    buffers.kv_pipeline.wait_full(state.work);
    mainloop.run(state.step);
    buffers.kv_pipeline.release(state.work);
    mainloop.store_results();
  }

  struct Mainloop {
    const HopperBackward& op;
    const WorkTile& work;
    Buffers& buffers;
    uint32_t work_state;
    int warpgroup;
    int warp = make_uniform(get_warp_index());
    WarpgroupAccumulator<kOwnDim> dk;
    WarpgroupAccumulator<kOwnValueDim> dv;

    TREADLE_DEVICE int get_warpgroup_key() const { return kSharesKeys ? 0 : warpgroup * kWarpgroupRows; }
    TREADLE_DEVICE int get_warp_key() const { return (warp * kTileSide) & (kKeys - 1); }
    TREADLE_DEVICE int get_first_query() const { return kSharesKeys ? warpgroup * kOwnQueries : 0; }
    TREADLE_DEVICE bool is_key_visible(int r) const {
      const auto* warp_bits =
          reinterpret_cast<const std::byte*>(work.visible_keys.data()) + get_warp_key() / 8;
      return (read<uint16_t>(warp_bits) >> get_lane_row(r) & 1) != 0;
    }

    // With its own keys, a warpgroup computes dQ one step late. It then never waits for the other's dS, and
    // the two drift apart, so that one's GEMMs run during the other's softmax.
    TREADLE_DEVICE void run(uint32_t state) {
      const int step_count = make_uniform(work.step_count);
      Step step = Step::get_first(work);
      Step previous = step;
      if (step_count > 0) load_bias(step);
      fence_operand(dk);
      fence_operand(dv);
      TREADLE_NO_UNROLL
      for (int i = 0; i < step_count; ++i, ++state) {
        RegisterOperand<kOwnQueries> probabilities;
        RegisterOperand<kOwnQueries> dscores;
        compute_scores(state, step, probabilities, dscores);
        if (i + 1 < step_count) load_bias(step.get_next(work));
        issue_key_gradients(state, probabilities, dscores);
        if (kSharesKeys || i > 0) {
          add_to_dq(kSharesKeys ? state : state - 1, kSharesKeys ? step : previous,
                    [&] { finish_step(state); });
        } else {
          wait_gemms<0>();
          finish_step(state);
        }
        previous = std::exchange(step, step.get_next(work));
      }
      if (!kSharesKeys && step_count > 0) add_to_dq(state - 1, previous, [] {});
      if (op.dq_order.progress != nullptr)
        DqOrder::store_progress(get_progress(), step_count > 0 ? 2 * get_position(previous) + 1 : 1);
    }

    TREADLE_DEVICE void finish_step(uint32_t state) {
      fence_operand(dk);
      fence_operand(dv);
      buffers.query_pipeline.release(state);
    }

    TREADLE_DEVICE void compute_scores(uint32_t state, Step step, RegisterOperand<kOwnQueries>& probabilities,
                                       RegisterOperand<kOwnQueries>& dscores) {
      Scores s;
      Scores dp;
      const uint32_t keep_bits = kHasOptions && op.problem.dropout ? draw_keep_bits(step) : 0;
      buffers.query_pipeline.wait_full(state);
      if (kHasPingPong) PingPongBarrier<2>::sync(warpgroup);
      issue_gemm<Element, kDim, Update::kAssign>(s, buffers.k[work_state].as_k_major(get_warpgroup_key()),
                                                 buffers.q[state].as_k_major(get_first_query()));
      issue_gemm<Element, kValueDim, Update::kAssign>(dp,
                                                      buffers.v[work_state].as_k_major(get_warpgroup_key()),
                                                      buffers.dout[state].as_k_major(get_first_query()));
      if (kHasPingPong) PingPongBarrier<2>::arrive(warpgroup);
      const Stats& stats = buffers.stats[state];
      const int own = get_first_query() + get_lane_column(0);
      if constexpr (kHasOptions) {
        wait_gemms<0>(s, dp);
        apply_options(stats, step, keep_bits, s, dp);
      } else {
        wait_gemms<1>(s);
        float multiplier = op.problem.scale * kLog2E;
        if (stats.has_shifts != 0) {
          s.for_each([&](int, int c, float& score) {
            score = multiply_rounded(score, op.problem.scale) - stats.shifts[own + get_column_offset(c)];
          });
          multiplier = kLog2E;
        }
        mask(stats, s);
        s.for_each([&](int, int c, float& score) {
          score = fast_exp2(fmaf(score, multiplier, -stats.offsets[own + get_column_offset(c)]));
        });
        fence_operand(s);
        wait_gemms<0>(dp);
        dp.for_each([&](int r, int c, float& value) {
          value = s(r, c) * (value - stats.deltas[own + get_column_offset(c)]);
        });
      }
      if (op.sink_sums != nullptr) accumulate_sink_terms(stats, step.head, dp);
      TREADLE_UNROLL
      for (int k = 0; k < kOwnQueries;
           k += kTileSide) {  // interleaved, to free registers as they are converted
        probabilities.template convert_step<Element>(s, k);
        dscores.template convert_step<Element>(dp, k);
      }
    }

    // The second term of SoftmaxBackwardStats. Each lane computes the sink's probability in some queries for
    // all.
    TREADLE_DEVICE void accumulate_sink_terms(const Stats& stats, int head, const Scores& dscores) const {
      float sum = 0;
      TREADLE_UNROLL
      for (int run = 0; run < kOwnQueries; run += kWarpLanes) {
        const int query = get_first_query() + run + get_lane_index();
        const float own =
            fast_exp2(fminf(fmaf(stats.sink - stats.shifts[query], kLog2E, -stats.offsets[query]), 0));
        TREADLE_UNROLL
        for (int c = 0; c < kWarpLanes / kRowLanes; ++c)
          sum += shuffle(own, get_lane_column(c)) *
                 (dscores(0, run / kRowLanes + c) + dscores(1, run / kRowLanes + c));
      }
      sum = sum_lanes<kWarpLanes>(sum);
      // No other thread adds to this sum, so the order is fixed.
      if (get_lane_index() == 0)
        atomic_add(op.sink_sums + int64_t{head} * op.sink_sum_count + (work.index * kWarps + warp), sum);
    }

    TREADLE_DEVICE void mask(const Stats& stats, Scores& s) const {
      if (!work.has_masked_keys && stats.common_keys.covers(work.keys.begin + get_warp_key(), kTileSide))
        return;
      const Span* visible = &stats.visible[get_first_query() + get_lane_column(0)];
      const auto get_key = [&](int r) {
        return is_key_visible(r) ? work.keys.begin + get_warp_key() + get_lane_row(r) : -1;
      };
      const std::array keys = {get_key(0), get_key(1)};
      TREADLE_UNROLL
      for (int c = 0; c < s.kOwnColumns; ++c) {
        const Span span = visible[get_column_offset(c)];
        TREADLE_UNROLL
        for (int r = 0; r < s.kOwnRows; ++r) s(r, c) = span.contains(keys[r]) ? s(r, c) : -kInfinity;
      }
    }

    TREADLE_DEVICE void load_bias(Step step) {
      if constexpr (kHasOptions) {
        const View<4>& bias = op.problem.bias;
        if (!bias) return;
        buffers.bias[warp].load(bias, work.keys.begin + get_warp_key(), [&](int index) {
          const int query = step.tile * kQueries + get_first_query() + index;
          return query < work.queries.end ? bias.get_row(work.get_batch(), step.head, query).data : nullptr;
        });
      }
    }

    // Converts the dot products `s` into the probabilities that dropout keeps, and `dp` into dS.
    TREADLE_DEVICE void apply_options(const Stats& stats, Step step, uint32_t keep_bits, Scores& s,
                                      Scores& dp) {
      const AttentionProblem& problem = op.problem;
      const int own = get_first_query() + get_lane_column(0);
      const int first_query = step.tile * kQueries + own;
      const int first_key = work.keys.begin + get_warp_key() + get_lane_row(0);

      const auto drop = [&](int r, int c, float& value) {
        value = (keep_bits & 1U << (2 * c + r)) != 0 ? value * problem.dropout.kept_scale : 0;
      };
      if (problem.dropout) dp.for_each(drop);
      dp.for_each([&](int, int c, float& value) { value -= stats.deltas[own + get_column_offset(c)]; });
      scale_scores<Tanh::kFast>(problem, s, [&](int r, int c, float tanh) { dp(r, c) *= 1 - tanh * tanh; });
      if (problem.alibi_slopes) {
        const float slope = problem.alibi_slopes.get_row(work.get_batch()).get(step.head);
        apply_alibi(s, 0, slope, first_key - static_cast<int>(work.sequence.first_position) - first_query);
        apply_alibi(s, 1, slope,
                    first_key + 8 - static_cast<int>(work.sequence.first_position) - first_query);
      }
      if (problem.bias) buffers.bias[warp].template add_to<true>(s, problem.bias.dtype);

      mask(stats, s);
      s.for_each([&](int r, int c, float& score) {
        const int query = own + get_column_offset(c);
        score = fast_exp2(fmaf(score - stats.shifts[query], kLog2E, -stats.offsets[query]));
        dp(r, c) *= score;
      });
      if (op.dbias_sums) {
        auto* sums =
            reinterpret_cast<float*>(op.dbias_sums.get_row(work.get_batch(), step.head, first_query).data) +
            first_key;
        const int64_t stride = op.dbias_sums.strides[2] / sizeof(float);
        dp.for_each([&](int r, int c, float value) {
          if (s(r, c) != 0 && is_key_visible(r) &&
              stats.visible[own + get_column_offset(c)].contains(first_key + 8 * r))
            atomic_add(sums + get_column_offset(c) * stride + 8 * r, value);
        });
      }
      if (problem.dropout) s.for_each(drop);
    }

    // Bit 2c + r. Each lane computes the random streams of some queries for all.
    TREADLE_DEVICE uint32_t draw_keep_bits(Step step) const {
      const int first_key = work.keys.begin + get_warp_key() + get_lane_row(0);
      const Dropout& dropout = op.problem.dropout;
      uint32_t bits = 0;
      TREADLE_NO_UNROLL
      for (int run = 0; run < kOwnQueries; run += kWarpLanes) {
        const uint64_t own = dropout.get_stream(
            work.get_batch(), step.head, step.tile * kQueries + get_first_query() + run + get_lane_index());
        TREADLE_UNROLL_BY(2)
        for (int c = 0; c < kWarpLanes / kRowLanes; ++c) {
          const uint64_t stream = shuffle(own, get_lane_column(c));
          const uint32_t pair = (is_kept(dropout, stream, first_key) ? 1 : 0) |
                                (is_kept(dropout, stream, first_key + 8) ? 2 : 0);
          bits |= pair << (run / 2 + 2 * c);
        }
      }
      return bits;
    }

    TREADLE_DEVICE void issue_key_gradients(uint32_t state, const RegisterOperand<kOwnQueries>& probabilities,
                                            const RegisterOperand<kOwnQueries>& dscores) {
      const auto& q = buffers.q[state];
      const auto& dout = buffers.dout[state];
      if constexpr (!kSharesKeys)
        issue_gemm<Element, kQueries, Update::kAdd>(dv, probabilities, dout.as_mn_major());
      Barrier& full = buffers.score_pipeline.acquire(state);
      dscores.store(get_dscore_tile(state), get_warp_key(), get_first_query());
      if constexpr (kSharesKeys) probabilities.store(buffers.scores[1], get_warp_key(), get_first_query());
      fence_proxy_async();
      arrive_warp(full);
      if constexpr (kSharesKeys) {
        buffers.score_pipeline.wait_full(state);
        issue_gemm<Element, kQueries, Update::kAdd>(dv, buffers.scores[1].as_k_major(),
                                                    dout.as_mn_major(warpgroup * kOwnValueDim));
        issue_gemm<Element, kQueries, Update::kAdd>(dk, buffers.scores[0].as_k_major(),
                                                    q.as_mn_major(warpgroup * kOwnDim));
      } else {
        issue_gemm<Element, kQueries, Update::kAdd>(dk, dscores, q.as_mn_major());
      }
    }

    TREADLE_DEVICE auto& get_dscore_tile(uint32_t state) const {
      return buffers.scores[kSharesKeys ? 0 : state];
    }

    // after_wait() is called once all earlier GEMMs have finished.
    template <typename AfterWait>
    TREADLE_DEVICE void add_to_dq(uint32_t state, Step step, AfterWait after_wait) {
      const int first_row = kSplitsDqRows ? warpgroup * kWarpgroupRows : 0;
      if (!kSharesKeys) buffers.score_pipeline.wait_full(state);
      TREADLE_UNROLL
      for (int done = 0; done < kOwnDqColumns; done += kDqColumns) {
        const int column = (kSplitsDqRows ? 0 : warpgroup * kOwnDqColumns) + done;
        DqTile dq;
        issue_gemm<Element, kKeys, Update::kAssign>(dq, get_dscore_tile(state).as_mn_major(first_row),
                                                    buffers.k[work_state].as_mn_major(column));
        wait_gemms<0>(dq);
        if (done == 0) after_wait();
        if (done + kDqColumns == kOwnDqColumns) buffers.score_pipeline.release(state);
        if (done == 0 && op.dq_order.progress != nullptr)
          op.dq_order.wait(get_progress(), work.keys.begin / kKeys, get_position(step));
        reduce(dq, op.tiles.get_dq_sums(op.tiles.get_entry(work.first_tile + step.tile, step.head),
                                        first_row + get_warp_key() % kWarpgroupRows, column));
      }
      if (op.dq_order.progress != nullptr) DqOrder::store_progress(get_progress(), 2 * get_position(step));
    }

    TREADLE_DEVICE void reduce(const DqTile& dq, float* sums) {
      if constexpr (kReducesInBulk) {
        auto& staging = buffers.dq[warp];
        wait_staging();
        TREADLE_UNROLL
        for (int j = 0; j < kDqColumns / 8; ++j)
          staging[j * kWarpLanes + get_lane_index()] = std::bit_cast<Chunk>(dq.tiles[0][j]);
        fence_proxy_async();
        sync_warp();
        if (get_lane_index() == 0) reduce_bulk(sums, staging.data(), sizeof(staging));
      } else {
        TREADLE_UNROLL
        for (int j = 0; j < kDqColumns / 8; ++j)
          atomic_add_quad(sums + 4 * get_lane_index() + j * 4 * kWarpLanes, dq.tiles[0][j]);
      }
    }

    TREADLE_DEVICE int get_position(Step step) const {
      const auto tile_count = static_cast<int>(op.problem.queries.tokens / kQueries);
      return (tile_count - step.tile) * (work.heads.end - work.heads.begin) + step.head - work.heads.begin +
             1;
    }
    TREADLE_DEVICE int* get_progress() const {
      return op.dq_order.progress + int64_t{work.index} * op.dq_order.tile_stride +
             ((work.kv_head * op.scheduler.splits + work.split) * kWarps + warp);
    }

    static TREADLE_DEVICE void sync_consumers() { sync_named_barrier(3, kWarps * kWarpLanes); }

    TREADLE_DEVICE void store_results() {
      sync_consumers();  // the other warpgroup has read dS
      store(dk, op.problem.scale, op.dk);
      store(dv, 1, op.dv);
      wait_staging();
      if (kSharesKeys) sync_consumers();
    }

    // A key that is masked for all queries gets zeros, even beside a query that is not finite.
    template <int Columns>
    TREADLE_DEVICE void store(WarpgroupAccumulator<Columns>& sums, float scale,
                              const TmaTensor& target) const {
      const std::array is_visible = {is_key_visible(0), is_key_visible(1)};
      sums.for_each([&](int r, int, float& value) { value = is_visible[r] ? value * scale : 0; });
      const int first_key = work.keys.begin + get_warp_key();
      const int first_channel = kSharesKeys ? warpgroup * Columns : 0;
      if (op.scheduler.splits == 1) {
        const StoreStaging<kSharesKeys ? 1 : 2> staging{
            buffers.scores[kSharesKeys ? warpgroup : 0].get_row(0, get_warp_key()),
            sizeof(buffers.scores[0])};
        return store_tokens<Element>(sums, staging, target, work.get_key_run(first_key, first_channel),
                                     work.keys.end - first_key);
      }
      TREADLE_UNROLL
      for (int r = 0; r < sums.kOwnRows; ++r) {
        if (first_key + get_lane_row(r) >= work.keys.end) continue;
        const Row row =
            target.view.get_row(work.get_batch(), work.sequence.keys.start + first_key + get_lane_row(r),
                                work.split * op.problem.get_kv_head_count() + work.kv_head);
        sums.store_floats(r, row.offset_by(first_channel), target.get_width() - first_channel);
      }
    }
  };
};

// dK and dV of a call whose KV tiles are too few to fill the GPU, so that each takes only some of a group's
// heads.
class KeyGradientParts {
 public:
  KeyGradientParts(const AttentionProblem& problem, const GradientViews& gradients, int64_t item_count);

  int splits() const { return splits_; }
  TmaTensor get_target(int index) const;  // 0 for dK, 1 for dV
  // Queues the sum of the parts, if there are several.
  void sum(const Sequences& keys) const;

 private:
  int splits_;
  std::array<TokenView, 2> results_;
  std::array<ScratchTensor, 2> parts_;
};

// gradients.dbias is fp32 sums, or absent.
template <BackwardConfig Config>
void launch_backward(const AttentionProblem& problem, const GradientViews& gradients,
                     const SoftmaxBackwardStats& stats) {
  const BackwardScratch<Config.queries> scratch(problem, stats, Config.dim);
  dispatch_half(problem.q.dtype, [&]<typename Element>(Element) {
    HopperBackward<Element, Config> op(problem, gradients, scratch.tiles());
    const KeyGradientParts parts(problem, gradients, op.scheduler.count_items());
    op.scheduler.splits = parts.splits();
    op.dk = parts.get_target(0);
    op.dv = parts.get_target(1);
    op.dbias_sums = gradients.dbias;
    op.sink_sum_count = static_cast<int>(op.scheduler.tile_index.count() * op.kWarps);
    const Buffer<float> sink_sums = allocate_zeros<float>(gradients.dsinks.get_width() * op.sink_sum_count);
    op.sink_sums = sink_sums.get();
    const int64_t item_count = op.scheduler.count_items();
    const Buffer<int> progress = allocate_zeros<int>(gradients.is_deterministic ? item_count * op.kWarps : 0);
    op.dq_order = {progress.get(),
                   static_cast<int>(problem.get_kv_head_count() * parts.splits() * op.kWarps)};
    // Claimed in order, an item waits only for items that a running block has.
    launch_persistent(
        op, item_count,
        gradients.is_deterministic ? Assignment::kDynamic : choose_assignment(problem, item_count));
    parts.sum(problem.keys);
    stats.write_dsinks(gradients.dsinks, op.sink_sums, op.sink_sum_count);
  });
  scratch.write_dq(gradients.dq, problem.scale);
}

void run_backward_with_options(const AttentionProblem& original, const GradientViews& gradients,
                               const SoftmaxBackwardStats& stats);
bool try_backward_variant(const AttentionProblem& problem, const GradientViews& gradients,
                          const SoftmaxBackwardStats& stats);

}  // namespace treadle::cuda::hopper
