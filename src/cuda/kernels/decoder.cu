// The operators between a decoder layer's GEMMs: RMSNorm, the gated activation and the router's top-k.

#include "core/decoder_problems.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

// A block normalizes one row. A thread reads back only the packs of `sum` that it wrote.
struct RmsNorm {
  static constexpr int kMaxThreads = 256;
  static constexpr int kSharedBytes = kMaxThreads / kWarpLanes * sizeof(float);

  NormProblem problem;

  TREADLE_DEVICE void operator()() const {
    const int64_t width = problem.x.get_width();
    const int64_t begin = int64_t{get_thread_index()} * kPackFloats;
    const int64_t stride = int64_t{get_thread_count()} * kPackFloats;
    Row row = problem.get_row(problem.x, get_block_index());
    if (problem.addend) {
      const Row addend = problem.get_row(problem.addend, get_block_index());
      const Row sum = problem.get_row(problem.sum, get_block_index());
      for (int64_t first = begin; first < width; first += stride) {
        Pack pack = load_pack(row, first, width);
        add_pack(pack, load_pack(addend, first, width));
        store_pack(sum, first, width, pack);
      }
      row = sum;
    }
    float square_sum = 0;
    for (int64_t first = begin; first < width; first += stride) {
      for (const float value : load_pack(row, first, width)) square_sum += value * value;
    }
    const float scale = problem.compute_scale(sum_block(square_sum));
    const Row out = problem.get_row(problem.out, get_block_index());
    for (int64_t first = begin; first < width; first += stride) {
      Pack pack = scale_pack(load_pack(row, first, width), scale);
      const Pack weight = load_pack(problem.weight.get_row(), first, width);
      TREADLE_UNROLL
      for (int i = 0; i < kPackFloats; ++i) pack[i] *= weight[i];
      store_pack(out, first, width, pack);
    }
  }

  static TREADLE_DEVICE float sum_block(float value) {
    auto* warp_sums = reinterpret_cast<float*>(get_shared_memory());
    value = sum_lanes<kWarpLanes>(value);
    if (get_lane_index() == 0) warp_sums[get_warp_index()] = value;
    sync_block();
    return sum_lanes<kWarpLanes>(get_lane_index() < get_warp_count() ? warp_sums[get_lane_index()] : 0.0F);
  }
};

struct ActivatePack {
  ActivationProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t width = problem.gate.get_width();
    Pack pack = load_pack(problem.gate.get_row(coordinate.token), coordinate.first, width);
    const Pack up = load_pack(problem.up.get_row(coordinate.token), coordinate.first, width);
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i)
      pack[i] = problem.activation.apply(pack[i], up[i], [](float x) { return 1 / (1 + fast_exp(-x)); });
    store_pack(problem.out.get_row(coordinate.token), coordinate.first, width, pack);
  }
};

struct RouteToken {
  RoutingProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    problem.route_token(coordinate.token);
  }
};

}  // namespace

void apply_rms_norm(const NormProblem& problem) {
  const int64_t warp_count = ceil_div(problem.x.get_width(), kWarpLanes * kPackFloats);
  const auto threads = static_cast<int>(std::min<int64_t>(warp_count * kWarpLanes, RmsNorm::kMaxThreads));
  if (threads > 0) launch(RmsNorm{problem}, problem.count_rows(), threads, RmsNorm::kSharedBytes);
}

void apply_gated_activation(const ActivationProblem& problem) {
  for_each_pack({.count = 1, .tokens = problem.gate.shape[0]}, 1, problem.gate.get_width(),
                ActivatePack{problem});
}

void select_experts(const RoutingProblem& problem) {
  for_each_pack({.count = 1, .tokens = problem.logits.shape[0]}, 1, 1, RouteToken{problem});
}

}  // namespace treadle::cuda
