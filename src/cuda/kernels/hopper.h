// The kernels for sm_90a. They take the common 16-bit calls, and the general kernels take the rest.
#pragma once

#include "cuda/kernels/backward_stats.h"

namespace treadle::cuda::hopper {

bool supports_forward(const AttentionProblem& problem);
void run_forward(const AttentionProblem& problem);

bool supports_sparse_forward(const AttentionProblem& problem);
void run_sparse_forward(const AttentionProblem& problem, const Selections& selections);

bool supports_selection(const AttentionProblem& problem);
void select_blocks(const AttentionProblem& problem);

bool supports_backward(const AttentionProblem& problem, const GradientViews& gradients);
void run_backward(const AttentionProblem& problem, const GradientViews& gradients,
                  const SoftmaxBackwardStats& stats);

// These return false, and queue nothing, for a call that they do not support. `groups` are the rows of x.
bool try_grouped_matmul(const GroupedProblem& problem, const Sequences& groups);
bool try_grouped_weight_grad(const GroupedProblem& problem, const Sequences& groups);

}  // namespace treadle::cuda::hopper
