// The order in which q . k is summed. The backward pass subtracts the forward pass's row maximum from scores
// that it computes again, so any difference in their rounding becomes a relative error of the probabilities.
// With scores of 1e6, that error is about 0.1.
#pragma once

#include "cpu/storage/nonfinite.h"
#include "cpu/tile/scores.h"

namespace treadle::cpu::TREADLE_ISA {

enum class ScoreOrder : uint8_t {
  kSequential,  // run_gemm
  kFolded,      // run_gemm, with pack_b_folded
  kGemv         // run_gemv_dot
};

// The forward pass's order, for SequencePlan::tile_rows.
constexpr ScoreOrder get_score_order(int64_t tile_rows) {
  if (tile_rows <= kMaxGemvRows) return ScoreOrder::kGemv;
  return tile_rows <= kLanes ? ScoreOrder::kFolded : ScoreOrder::kSequential;
}

// Computes q . k for the backward pass in the forward pass's order, where that is not the sequential one.
class ScoreReplayer {
 public:
  ScoreReplayer(const AttentionProblem& problem, const Sequence& sequence, Scratch& scratch);

  bool is_needed(const OperandRows& queries, const OperandRows& keys) const;

  // scores = scale * (keys . queries). `packed_keys` holds `keys`, packed for `compute`.
  void compute_dots(const ScoreTile& scores, const RowSet& queries, const RowSet& keys,
                    const OperandA& packed_keys, const ComputeTraits& compute, float scale) const;

 private:
  const AttentionProblem& problem_;
  ScoreOrder order_;
  float* packed_queries_ = nullptr;
  float* dots_ = nullptr;
};

}  // namespace treadle::cpu::TREADLE_ISA
