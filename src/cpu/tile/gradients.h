// The backward pass of one query tile against one KV tile.
#pragma once

#include "cpu/tile/score_order.h"

namespace treadle::cpu::TREADLE_ISA {

// Per query row: p = exp(score - shift) * inverse_sum and dscore = p * (dp - delta). The maximum and the sum
// are kept separately because, under a very large bias, an fp32 log-sum-exp would lose the sum.
struct SoftmaxBackwardStats {
  float shift;
  float inverse_sum;
  float delta;  // dout . out - dlse
  // delta, accumulated over the tiles as p . dp - dlse. It is free of the error of the forward pass's rounded
  // probabilities, which the cancellation in dsinks would magnify.
  float exact_delta;
};

// A query tile's Q and dO, each packed as operand B both transposed (for S and dP) and not (for dK and dV).
struct PackedQueryTile {
  QueryTile query_tile;
  OperandRows queries, dout;
  PerLane<int64_t> query_offsets, dout_offsets;  // of those rows
  PackedB queries_transposed, dout_transposed;
  PackedB packed_queries, packed_dout;
  PerLane<float> shift, inverse_sum, delta;
  PerLane<float> p_dot_dp;  // accumulated over the KV tiles
};

// A KV tile's K and V, packed as operand A (for S and dP) and K as operand B (for dQ), with its accumulators.
struct PackedKvTile {
  KvTile kv_tile;
  OperandRows key_rows;
  OperandA keys, values;
  PackedB keys_as_b;
  float* dk = nullptr;
  float* dv = nullptr;
};

class TileGradients {
 public:
  // `dbias` is absent or holds fp32 sums.
  TileGradients(const AttentionProblem& problem, const Sequence& sequence, const View<4>& dbias,
                Scratch& scratch);

  // Adds to keys.dk and keys.dv, and to `dq`. The caller applies the softmax scale to dQ and dK. Returns
  // false, and writes nothing, if the whole tile is masked.
  bool add_gradients(PackedQueryTile& rows, const PackedKvTile& keys, const Accumulator& dq,
                     std::span<const RowSet, 3> prefetch);

 private:
  void compute_scores(const PackedQueryTile& rows, const PackedKvTile& keys, Interval tile_rows,
                      const ScoreTile& scores, PrefetchList prefetch) const;
  template <bool IsMasked>
  void compute_softmax_backward(PackedQueryTile& rows, const ScoreTile& scores);
  void multiply_visible(const OperandA& weights, const RowSet& operand, const ComputeTraits& compute,
                        float nonfinite_weight, const PairMask& mask, const Accumulator& sums);
  void add_to_dbias(const ScoreTile& scores) const;

  const AttentionProblem& problem_;
  const Sequence& sequence_;
  const View<4>& dbias_;
  Scratch& scratch_;
  Scorer scorer_;
  ScoreReplayer replayer_;
  FiniteCopier finite_copier_;
  float* finite_operand_ = nullptr;  // packed; allocated on first use
  float* probabilities_;             // [key][lane], like the next two
  float* dscores_;
  float* softcap_derivatives_;
  float* operand_buffer_;  // GradientTile::buffer
};

}  // namespace treadle::cpu::TREADLE_ISA
