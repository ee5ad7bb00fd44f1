// NSA's importance scores and top-k, in one kernel that follows compressed attention.
#pragma once

#include "core/attention_problem.h"
#include "cuda/kernels/copies.h"

namespace treadle::cuda {

// Scratch memory of TopKSelector, for `tokens` tokens in each of `slots` slots.
struct TopKScratch {
  ScratchTensor totals;  // (slot, token, 1, entry): the group's summed probabilities
  ScratchTensor ranks;   // (slot, token, 1, block)

  TopKScratch(const AttentionProblem& problem, int64_t slots, int64_t tokens);
  // Returns how many slots fit in 128 MiB.
  static int64_t get_max_slots(const AttentionProblem& problem, int64_t tokens);
};

// problem.stats holds the results of the forward pass.
void select_blocks(const AttentionProblem& problem);

}  // namespace treadle::cuda
