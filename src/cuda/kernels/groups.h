// Groups of rows as sequences, so that the grouped operators share the other kernels' schedules.
#pragma once

#include "cuda/kernels/copies.h"

namespace treadle::cuda {

struct GroupSequences {
  ScratchOffsets offsets;
  Sequences sequences;

  // Queues the kernel that checks the ends or sizes, and converts them to offsets.
  GroupSequences(const RowGroups& groups, int64_t rows);
};

// The grouped GEMMs on groups whose offsets are known to be valid. Rows after the last group are not used.
void run_grouped_matmul(const GroupedProblem& problem, const Sequences& groups);
void run_grouped_weight_grad(const GroupedProblem& problem, const Sequences& groups);

}  // namespace treadle::cuda
