// The tile shapes of the backward pass on Hopper, for calls without score options.

#include "cuda/kernels/hopper_backward.h"

#include "cuda/kernels/hopper.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda::hopper {
namespace {

struct SumParts {
  TokenView parts, to;

  TREADLE_DEVICE void operator()(PackCoordinate coordinate) const {
    const Row row = coordinate.get_row(to);
    Pack sum{};
    for (; coordinate.head < parts.shape[2]; coordinate.head += to.shape[2])
      add_pack(sum, load_pack<float>(coordinate.get_row(parts), coordinate.first, to.get_width()));
    store_pack(row, coordinate.first, to.get_width(), sum);
  }
};

}  // namespace

KeyGradientParts::KeyGradientParts(const AttentionProblem& problem, const GradientViews& gradients,
                                   int64_t item_count)
    : results_{gradients.dk, gradients.dv} {
  constexpr int64_t kItemsToBalance = 2;  // for each multiprocessor, since causal ones differ in length
  const int64_t splits_to_fill =
      ceil_div(kItemsToBalance * get_device_limits().multiprocessors, std::max<int64_t>(1, item_count));
  splits_ = static_cast<int>(
      ceil_div(problem.get_group_size(), ceil_div(problem.get_group_size(), splits_to_fill)));
  for (size_t i = 0; splits_ > 1 && i < parts_.size(); ++i) {
    const auto [batch, tokens, heads, width] = results_[i].shape;
    parts_[i] = ScratchTensor(DType::kFloat32, {batch, tokens, splits_ * heads, width});
  }
}

TmaTensor KeyGradientParts::get_target(int index) const {
  return splits_ == 1 ? TmaTensor::for_tokens(results_[index], kTileSide)
                      : TmaTensor(parts_[index].view, 0, 0);
}

void KeyGradientParts::sum(const Sequences& keys) const {
  for (size_t i = 0; splits_ > 1 && i < parts_.size(); ++i)
    for_each_pack(keys, results_[i].shape[2], results_[i].get_width(), SumParts{parts_[i].view, results_[i]});
}

// The mainloop has dS only after the softcap's derivative, which dbias and dsinks must not include.
bool supports_backward(const AttentionProblem& problem, const GradientViews& gradients) {
  return !problem.block_indices && (problem.softcap == 0 || (!gradients.dbias && !gradients.dsinks)) &&
         gradients.dbias.get_width() != 1 &&
         fits_pipeline(problem, {problem.q, problem.k, problem.v, gradients.dout, gradients.dq, gradients.dk,
                                 gradients.dv});
}

void run_backward(const AttentionProblem& problem, const GradientViews& gradients,
                  const SoftmaxBackwardStats& stats) {
  const int64_t dim = std::max(problem.q.get_width(), problem.v.get_width());
  check_indices(problem);
  if (has_score_options(problem)) return run_backward_with_options(problem, gradients, stats);
  if constexpr (kIsSweepBuild) {
    if (try_backward_variant(problem, gradients, stats)) return;
  }
  if (dim <= 64) return launch_backward<BackwardConfig{64, 64, 128, 2, 2}>(problem, gradients, stats);
  if (dim <= 128)
    return launch_backward<BackwardConfig{128, 128, 64, 2, 1, false, true}>(problem, gradients, stats);
  if (problem.v.get_width() <= 128)
    return launch_backward<BackwardConfig{256, 128, 64, 3}>(problem, gradients, stats);
  launch_backward<BackwardConfig{256, 256, 64, 2}>(problem, gradients, stats);
}

}  // namespace treadle::cuda::hopper
