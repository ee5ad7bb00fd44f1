// The tile shapes of the forward pass on Hopper, for calls without score options.

#include "cuda/kernels/hopper_forward.h"

#include "cuda/kernels/hopper.h"

namespace treadle::cuda::hopper {

bool supports_forward(const AttentionProblem& problem) {
  return !problem.block_indices &&
         fits_pipeline(problem, {problem.q, problem.k, problem.v, problem.out, problem.residual});
}

void run_forward(const AttentionProblem& problem) {
  constexpr ForwardKind kPlain = ForwardKind::kPlain;
  const int64_t dim = std::max(problem.q.get_width(), problem.v.get_width());
  check_indices(problem);
  if (has_score_options(problem)) return run_forward_with_options(problem);
  if constexpr (kIsSweepBuild) {
    if (try_forward_variant(problem)) return;
  }
  if (dim <= 64) return launch_forward<kPlain, ForwardConfig{64, 64, 128, 4, 3, 3}>(problem);
  if (dim <= 128) return launch_forward<kPlain, ForwardConfig{128, 128, 128, 2, 2, 3}>(problem);
  if (dim <= 192 && problem.v.get_width() <= 128)
    return launch_forward<kPlain, ForwardConfig{192, 128, 128, 2, 1}>(problem);
  launch_forward<kPlain, ForwardConfig{256, 256, 64, 2, 1}>(problem);
}

}  // namespace treadle::cuda::hopper
