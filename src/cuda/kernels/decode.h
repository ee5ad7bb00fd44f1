// The forward pass for a few query rows of each KV head, which waits for memory.
#pragma once

#include "cuda/tile/query_tile.h"

namespace treadle::cuda {

bool supports_decode(const AttentionProblem& problem);

// Whether run_decode() also computes the scores and top-k of compressed attention, in the same launch.
bool decode_selects_blocks(const AttentionProblem& problem);

void run_decode(const AttentionProblem& problem, const Selections& selections);

}  // namespace treadle::cuda
