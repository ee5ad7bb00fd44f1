// Other tile shapes of the forward pass on Hopper, which only a sweep build compiles.

#include "cuda/kernels/hopper_forward.h"

namespace treadle::cuda::hopper {
namespace {

// Launches the variant-th of the configurations that have the problem's dimensions, counting from 1.
template <ForwardConfig... Configs>
bool launch_variant(const AttentionProblem& problem, int variant) {
  return ((Configs.dim == problem.q.get_width() && Configs.value_dim == problem.v.get_width() &&
           --variant == 0 && (launch_forward<ForwardKind::kPlain, Configs>(problem), true)) ||
          ...);
}

}  // namespace

bool try_forward_variant(const AttentionProblem& problem) {
  using Config = ForwardConfig;
  return launch_variant<Config{64, 64, 96, 4, 3, 3, 3}, Config{64, 64, 192, 3, 3, 3},
                        Config{64, 64, 80, 4, 3, 3}, Config{64, 64, 160, 3, 3, 3},
                        Config{128, 128, 160, 2, 1}, Config{128, 128, 96, 3, 2, 3},
                        Config{192, 128, 96, 2, 2}, Config{256, 256, 80, 2, 1, 1}>(
      problem, get_tuning("TREADLE_FORWARD_VARIANT", 0));
}

}  // namespace treadle::cuda::hopper
