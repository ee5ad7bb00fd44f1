// The tile shapes of the backward pass on Hopper with a softcap, ALiBi, a bias or dropout.

#include "cuda/kernels/hopper_backward.h"

namespace treadle::cuda::hopper {

void run_backward_with_options(const AttentionProblem& original, const GradientViews& gradients,
                               const SoftmaxBackwardStats& stats) {
  const AlignedBiasProblem aligned(original);
  const int64_t dim = std::max(original.q.get_width(), original.v.get_width());
  if (dim <= 64)
    return launch_backward<BackwardConfig{64, 64, 64, 4, 2, true}>(aligned.problem, gradients, stats);
  if (dim <= 128)
    return launch_backward<BackwardConfig{128, 128, 64, 2, 1, true}>(aligned.problem, gradients, stats);
  launch_backward<BackwardConfig{256, 256, 64, 2, 1, true}>(aligned.problem, gradients, stats);
}

}  // namespace treadle::cuda::hopper
