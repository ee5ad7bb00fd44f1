// Other tile shapes of the backward pass on Hopper, which only a sweep build compiles.

#include "cuda/kernels/hopper_backward.h"

namespace treadle::cuda::hopper {
namespace {

// Launches the variant-th of the configurations that have the problem's dimensions, counting from 1.
template <BackwardConfig... Configs>
bool launch_variant(const AttentionProblem& problem, const GradientViews& gradients,
                    const SoftmaxBackwardStats& stats, int variant) {
  return ((Configs.dim == problem.q.get_width() && Configs.value_dim == problem.v.get_width() &&
           --variant == 0 && (launch_backward<Configs>(problem, gradients, stats), true)) ||
          ...);
}

}  // namespace

bool try_backward_variant(const AttentionProblem& problem, const GradientViews& gradients,
                          const SoftmaxBackwardStats& stats) {
  using Config = BackwardConfig;
  return launch_variant<Config{64, 64, 128, 2, 1, false, true}, Config{64, 64, 64, 4, 2, false, true},
                        Config{128, 128, 64, 2, 1, false, false},
                        Config{128, 128, 64, 2, 1, false, true, true},
                        Config{128, 128, 64, 3, 1, false, false, true}>(
      problem, gradients, stats, get_tuning("TREADLE_BACKWARD_VARIANT", 0));
}

}  // namespace treadle::cuda::hopper
