#include "cpu/tile/score_order.h"

#include "cpu/forward_schedule.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Limits on |scale| * |q| * |k|, which bounds every partial sum. Two orders differ by about 2e-7 of it, which
// at these limits is an eighth of the tolerance for an fp32 or an fp16 gradient.
constexpr float kMaxReorderedFloat32Score = 64;
constexpr float kMaxReordered16BitScore = 1024;

}  // namespace

ScoreReplayer::ScoreReplayer(const AttentionProblem& problem, const Sequence& sequence, Scratch& scratch)
    : problem_(problem), order_(get_score_order(count_tile_rows(problem, sequence))) {
  if (order_ == ScoreOrder::kSequential) return;
  packed_queries_ = scratch.allocate(count_packed_floats(kLanes, problem.q.get_width()));
  dots_ = scratch.allocate(kTileKeys * kMaxGemvRows);
}

// Only sparse attention has larger query tiles here than in its forward pass. The sequential order is faster
// on those, so it is used while the two orders agree closely enough.
bool ScoreReplayer::is_needed(const OperandRows& queries, const OperandRows& keys) const {
  if (order_ == ScoreOrder::kSequential) return false;
  if (!problem_.block_indices) return true;
  const float bound = std::abs(problem_.scale) * queries.get_max_norm() * keys.get_max_norm();
  return !(bound <=
           (problem_.q.dtype == DType::kFloat32 ? kMaxReorderedFloat32Score : kMaxReordered16BitScore));
}

void ScoreReplayer::compute_dots(const ScoreTile& scores, const RowSet& queries, const RowSet& keys,
                                 const OperandA& packed_keys, const ComputeTraits& compute,
                                 float scale) const {
  const int64_t lanes = scores.query_tile.lanes;
  const int64_t chunk_rows = order_ == ScoreOrder::kFolded ? kLanes : kMaxGemvRows;
  fill(scores.data, keys.count * lanes, 0);
  for (int64_t first = 0; first < queries.count; first += chunk_rows) {
    const RowSet chunk = queries.slice({first, std::min(first + chunk_rows, queries.count)});
    if (order_ == ScoreOrder::kFolded) {
      run_gemm(packed_keys, pack_b_folded(chunk, compute, kLanes, packed_queries_),
               Accumulator::overwrite(scores.data + first, lanes, scale));
      continue;
    }
    const GemvMatrix dots{dots_, count_lanes(chunk.count)};
    pack_gemv_a(chunk, keys.dtype, compute, packed_queries_);
    run_gemv_dot({keys}, {}, packed_queries_, compute, dots, scale);
    for (int64_t key = 0; key < keys.count; ++key)
      std::copy_n(dots.get_address(0, key), chunk.count, scores.data + key * lanes + first);
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
