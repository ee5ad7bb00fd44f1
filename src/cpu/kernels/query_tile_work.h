// The state of one query tile within a work item of the forward pass.
#pragma once

#include "cpu/kernels/block_selection.h"
#include "cpu/kernels/forward_operands.h"

namespace treadle::cpu::TREADLE_ISA {

struct QueryTileWork {
  QueryTile query_tile;
  PackedQueries queries;
  SoftmaxState state;
  ProbabilityBuffer probability_buffer;  // only for compressed attention
};

}  // namespace treadle::cpu::TREADLE_ISA
