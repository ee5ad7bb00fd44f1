// The tile shapes of the forward pass on Hopper with a softcap, ALiBi, a bias or dropout. KV tiles are small,
// which leaves registers for the options and shared memory for the bias.

#include "cuda/kernels/hopper_forward.h"

namespace treadle::cuda::hopper {

void run_forward_with_options(const AttentionProblem& original) {
  constexpr ForwardKind kKind = ForwardKind::kWithOptions;
  const AlignedBiasProblem aligned(original);
  const int64_t dim = std::max(original.q.get_width(), original.v.get_width());
  if (dim <= 64) return launch_forward<kKind, ForwardConfig{64, 64, 128, 3, 2}>(aligned.problem);
  if (dim <= 128) return launch_forward<kKind, ForwardConfig{128, 128, 96, 2, 2}>(aligned.problem);
  launch_forward<kKind, ForwardConfig{256, 256, 48, 2, 1}>(aligned.problem);
}

}  // namespace treadle::cuda::hopper
