// The forward pass of latent attention on Hopper: head dimensions up to 576/512, with v a view of k, so that
// one tile in shared memory is both operands. Keys may be dense, paged or selected in blocks of any size.
//
// The output of 64 rows fills the registers of two warpgroups. The first computes the scores and half of the
// channels, and passes the probabilities to the second for the other half.

#include "cuda/kernels/attention_output.h"
#include "cuda/kernels/hopper.h"
#include "cuda/kernels/hopper_query_major.h"

namespace treadle::cuda::hopper {
namespace {

constexpr int kDim = 576;
constexpr int kOwnChannels = 256;  // of a warpgroup
constexpr int kKeys = 64;

template <typename Element>
struct HopperLatent : QueryMajor<1, kKeys> {
  static constexpr int kWarpgroups = 2;
  static constexpr int kRegisters = 224;
  static constexpr int kLoaders = 3;
  static constexpr int kWorkStages = 1;
  static constexpr int kLoaderChannels = kDim / kLoaders;
  using State = SoftmaxState<Element, kTileSide, kOwnChannels>;
  using Part = Tile<kKeys, kLoaderChannels>;  // of Q or K, which have as many rows

  struct Buffers {
    Tile<kRows, kDim> q;  // also stages the output
    Staged<Tile<kKeys, kDim>, 2> k;
    Tile<kRows, kKeys> probabilities;
    std::array<OnlineSoftmaxRow, kRows> softmax;  // comes with the probabilities
    Pipeline<1> q_pipeline, probability_pipeline;
    Pipeline<2> k_pipeline;

    TREADLE_DEVICE void init() {
      q_pipeline.init(2 * kWarpgroupWarps, kLoaders);
      k_pipeline.init(2 * kWarpgroupWarps, kLoaders);
      probability_pipeline.init(kWarpgroupWarps, kWarpgroupWarps);
    }
  };

  TmaTensor out, residual;
  SplitStates states;

  HopperLatent(const AttentionProblem& original, const Selections& sorted)
      : QueryMajor(original),
        out(TmaTensor::for_query_rows(original.out, kTileSide, original.get_group_size())),
        residual(TmaTensor::for_query_rows(original.residual, kTileSide, original.get_group_size())) {
    selections = sorted;
    if (selections) scheduler = TileScheduler(original, kRows, original.get_group_size());
  }

  // Each loader has a third of the channels.
  template <int Loader>
  TREADLE_DEVICE void load(const WorkTile& work, Buffers& buffers, WorkState state) const {
    constexpr int kChannel = Loader * kLoaderChannels;
    const auto get_part = [](auto& tile) -> Part& { return reinterpret_cast<Part*>(&tile)[Loader]; };
    load_query_tile(q, work.get_query_tile(), work.row_count, get_part(buffers.q),
                    buffers.q_pipeline.acquire(state.work), kChannel);
    const Sequence& sequence = work.header.sequence;
    TREADLE_NO_UNROLL
    for (int first = work.keys.begin; first < work.keys.end; first += kKeys, ++state.step) {
      Part& part = get_part(buffers.k[state.step]);
      if (selections) {
        const auto find_row = [&](int key) {
          const std::byte* row =
              key < work.keys.end ? KvTile<kKeys>::find(problem, work.get_query_tile(), key).k : nullptr;
          return row != nullptr ? row + 2 * kChannel : nullptr;
        };
        const std::array rows = {find_row(first + get_lane_index()),
                                 find_row(first + kWarpLanes + get_lane_index())};
        gather_rows(part, k.get_width() - kChannel, buffers.k_pipeline.acquire(state.step),
                    [&](int row) { return row < kWarpLanes ? rows[0] : rows[1]; });
        continue;
      }
      const TokenRun run{static_cast<int>(sequence.batch), static_cast<int>(work.header.kv_head),
                         static_cast<int>(sequence.keys.start) + first, kChannel};
      load_tokens(
          k, &problem.keys, run,
          RowMask::from_range(work.readable.begin - first, std::min(work.readable.end - first, +kKeys)), part,
          buffers.k_pipeline.acquire(state.step));
    }
  }

  TREADLE_DEVICE void consume(const WorkTile& work, Buffers& buffers, WorkState state, int warpgroup) const {
    State softmax;
    fence_operand(softmax.out);
    buffers.q_pipeline.wait_full(state.work);
    warpgroup == 0 ? compute_first_half(work, buffers, state.step, softmax)
                   : compute_second_half(work, buffers, state.step, softmax);
    QueryTile query_tile = work.get_query_tile();
    query_tile.rows =
        query_tile.rows.offset_by(-warpgroup * kRows);  // the second warpgroup has the same rows
    const int first_channel = warpgroup * kOwnChannels;
    if (states.rows) {
      save_split(states, work.coordinate.split, query_tile, softmax, first_channel);
    } else {
      finish_rows(problem, query_tile, softmax, [&](bool is_residual) {
        const StoreStaging<kOwnChannels / kSlabColumns> staging{
            buffers.q.get_row(first_channel / kSlabColumns, get_first_row()), Tile<kRows, kDim>::kSlabBytes};
        store_query_rows<Element>(softmax.out, staging, is_residual ? residual : out, work.get_query_tile(),
                                  get_first_row(), work.row_count, first_channel);
      });
      wait_staging();
    }
    buffers.q_pipeline.release(state.work);
  }

  static TREADLE_DEVICE int get_first_row() { return get_warp_index() % kWarpgroupWarps * kTileSide; }

  TREADLE_DEVICE void compute_first_half(const WorkTile& work, Buffers& buffers, uint32_t state,
                                         State& softmax) const {
    const int step_count = make_uniform(work.step_count);
    TREADLE_NO_UNROLL
    for (int step = 0; step < step_count; ++step, ++state) {
      WarpgroupAccumulator<kKeys> scores;
      buffers.k_pipeline.wait_full(state);
      issue_gemm<Element, kDim, Update::kAssign>(scores, buffers.q.as_k_major(),
                                                 buffers.k[state].as_k_major());
      wait_gemms<0>(scores);
      const int first_key = work.keys.begin + step * kKeys;
      if (!work.common_keys.covers(first_key, kKeys))
        apply_mask(first_key, scores,
                   [&](int r) { return work.rows[get_first_row() + get_lane_row(r)].visible; });
      const auto factors = softmax.template exponentiate<true>(scores, problem.scale);
      RegisterOperand<kKeys> probabilities;
      probabilities.convert<Element>(scores);
      Barrier& full = buffers.probability_pipeline.acquire(state);
      probabilities.store(buffers.probabilities, get_first_row(), 0);
      TREADLE_UNROLL
      for (int r = 0; r < WarpgroupAccumulator<kKeys>::kOwnRows; ++r) {
        const OnlineSoftmaxRow total = softmax.get_row_total(r);
        if (get_lane_index() % kRowLanes == 0) buffers.softmax[get_first_row() + get_lane_row(r)] = total;
      }
      fence_proxy_async();
      arrive_warp(full);
      softmax.rescale(factors);
      issue_gemm<Element, kKeys, Update::kAdd>(softmax.out, probabilities, buffers.k[state].as_mn_major());
      wait_gemms<0>(softmax.out);
      buffers.k_pipeline.release(state);
    }
  }

  TREADLE_DEVICE void compute_second_half(const WorkTile& work, Buffers& buffers, uint32_t state,
                                          State& softmax) const {
    const int step_count = make_uniform(work.step_count);
    TREADLE_NO_UNROLL
    for (int step = 0; step < step_count; ++step, ++state) {
      buffers.k_pipeline.wait_full(state);
      buffers.probability_pipeline.wait_full(state);
      typename State::template PerRow<float> factors;
      TREADLE_UNROLL
      for (int r = 0; r < softmax.out.kOwnRows; ++r) {
        const OnlineSoftmaxRow total = buffers.softmax[get_first_row() + get_lane_row(r)];
        factors[r] = softmax.rows[r].update_max(total.max);
        softmax.rows[r].sum = total.sum / (kRowLanes * State::kOutputUnit);  // as a lane's share
      }
      softmax.rescale(factors);
      issue_gemm<Element, kKeys, Update::kAdd>(softmax.out, buffers.probabilities.as_k_major(),
                                               buffers.k[state].as_mn_major(kOwnChannels));
      wait_gemms<0>(softmax.out);
      buffers.probability_pipeline.release(state);
      buffers.k_pipeline.release(state);
    }
  }
};

}  // namespace

bool supports_latent_forward(const AttentionProblem& problem) {
  constexpr int kMinDim = 2 * kDim / 3 + 1;  // so that each loader has channels
  return get_device_limits().is_hopper && size_of(problem.q.dtype) == 2 && problem.q.get_width() >= kMinDim &&
         problem.v.data == problem.k.data && problem.v.strides == problem.k.strides &&
         problem.v.get_width() <= std::min<int64_t>(problem.k.get_width(), 2 * kOwnChannels) &&
         problem.keys.tokens > 0 && !has_score_options(problem) && !problem.key_mask &&
         !problem.mask.key_range &&
         have_whole_packs({problem.q, problem.k, problem.v, problem.out, problem.residual});
}

void run_latent_forward(const AttentionProblem& problem, const Selections& selections) {
  if (!selections) check_indices(problem);
  dispatch_half(problem.q.dtype, [&]<typename Element>(Element) {
    launch_with_splits(HopperLatent<Element>(problem, selections), 4 * kKeys);
  });
}

}  // namespace treadle::cuda::hopper
