#include "cpu/tile/gradients.h"

#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Replaces S by P and dP by dS, in one vector of each line. drop(line, values) applies dropout. If IsMasked,
// masked pairs and padding lanes get exact zeros, even from non-finite operands or statistics.
template <bool IsMasked, typename Drop>
void compute_column_gradients(PackedQueryTile& rows, int64_t lane, int64_t lines, float* scores,
                              float* gradients, Drop drop) {
  const int64_t stride = rows.query_tile.lanes;
  const Floats shift = load(&rows.shift[lane]);
  const Floats inverse_sum = load(&rows.inverse_sum[lane]);
  const Floats delta = load(&rows.delta[lane]);
  Floats p_dot_dp = load(&rows.p_dot_dp[lane]);
  const Ints is_row = get_lane_indices() < static_cast<int32_t>(rows.query_tile.rows - lane);
  for (int64_t line = 0, offset = lane; line < lines; ++line, offset += stride) {
    const Floats score = load(scores + offset);
    const Ints is_visible = is_row & (score != -kInfinity);
    const auto zero_masked = [&](Floats values) {
      return IsMasked ? (is_visible ? values : Floats{}) : values;
    };
    const Floats excess = score - shift;  // above 0 only if the forward pass rounded the score differently
    const Floats probability = zero_masked(exp(-max(Floats{}, -excess)) * inverse_sum);
    const Floats keep_scale = drop(line, splat(1));
    store(scores + offset, probability * keep_scale);
    const Floats dp = zero_masked(load(gradients + offset) * keep_scale);
    p_dot_dp += probability * dp;
    store(gradients + offset, zero_masked(probability * (dp - delta)));
  }
  store(&rows.p_dot_dp[lane], p_dot_dp);
}

}  // namespace

TileGradients::TileGradients(const AttentionProblem& problem, const Sequence& sequence, const View<4>& dbias,
                             Scratch& scratch)
    : problem_(problem),
      sequence_(sequence),
      dbias_(dbias),
      scratch_(scratch),
      scorer_(problem, sequence, scratch),
      replayer_(problem, sequence, scratch),
      finite_copier_(kTileKeys, std::max(problem.k.get_width(), problem.v.get_width()), scratch),
      probabilities_(scratch.allocate(ScoreTile::kFloats)),
      dscores_(scratch.allocate(ScoreTile::kFloats)),
      softcap_derivatives_(problem.softcap != 0 ? scratch.allocate(ScoreTile::kFloats) : nullptr),
      operand_buffer_(scratch.allocate(ScoreTile::kFloats)) {}

bool TileGradients::add_gradients(PackedQueryTile& rows, const PackedKvTile& keys, const Accumulator& dq,
                                  std::span<const RowSet, 3> prefetch) {
  const Interval tile_rows = keys.kv_tile.get_rows_of_keys(rows.query_tile.key_range);
  if (tile_rows.empty()) return false;
  const ScoreTile scores{rows.query_tile, keys.kv_tile.get_keys_of_rows(tile_rows), probabilities_};
  if (!scorer_.load_bias(scores)) return false;
  compute_scores(rows, keys, tile_rows, scores, prefetch.subspan<0, 1>());
  run_gemm(keys.values.slice(tile_rows), rows.dout_transposed,
           Accumulator::overwrite(dscores_, rows.query_tile.lanes), prefetch.subspan<1, 1>());
  const ComputeTraits& compute = *keys.keys_as_b.compute;
  const bool is_masked = scorer_.has_masked_pairs(scores, keys.kv_tile, compute);
  is_masked ? compute_softmax_backward<true>(rows, scores) : compute_softmax_backward<false>(rows, scores);

  const GradientOperands operands =
      compute.attention.pack_gradients({scores.data, dscores_, operand_buffer_, scores.keys.size(),
                                        rows.query_tile.rows, rows.query_tile.lanes});
  const int64_t k_stride = keys.keys_as_b.columns;
  const int64_t v_stride = rows.packed_dout.columns;
  const Accumulator dv = Accumulator::accumulate(keys.dv + tile_rows.begin * v_stride, v_stride);
  const Accumulator dk = Accumulator::accumulate(keys.dk + tile_rows.begin * k_stride, k_stride);
  if (is_masked &&
      (rows.dout.has_nonfinite() || rows.queries.has_nonfinite() || keys.key_rows.has_nonfinite())) {
    // A probability is positive. The score of a non-finite query or key has a gradient of 0 or NaN.
    const TileMask mask = scorer_.build_mask(scores, keys.kv_tile);
    multiply_visible(operands.probabilities_by_key, rows.dout.get_rows(), compute, 1, mask.over_rows, dv);
    multiply_visible(operands.dscores_by_key, rows.queries.get_rows(), compute, 0, mask.over_rows, dk);
    multiply_visible(operands.dscores_by_row, keys.key_rows.get_rows().slice(tile_rows), compute, 0,
                     mask.over_keys, dq);
    return true;
  }
  run_gemm(operands.probabilities_by_key, rows.packed_dout, dv, prefetch.subspan<2, 1>());
  run_gemm(operands.dscores_by_key, rows.packed_queries, dk);
  run_gemm(operands.dscores_by_row, keys.keys_as_b.slice(tile_rows), dq);
  return true;
}

void TileGradients::compute_scores(const PackedQueryTile& rows, const PackedKvTile& keys, Interval tile_rows,
                                   const ScoreTile& scores, PrefetchList prefetch) const {
  const OperandA packed_keys = keys.keys.slice(tile_rows);
  if (replayer_.is_needed(rows.queries, keys.key_rows)) {
    replayer_.compute_dots(scores, rows.queries.get_rows(), keys.key_rows.get_rows().slice(tile_rows),
                           packed_keys, *rows.queries_transposed.compute, scorer_.get_scale());
  } else {
    scorer_.compute_scores(scores, rows.queries_transposed, packed_keys, prefetch);
  }
  scorer_.apply_modifiers(scores, softcap_derivatives_);
  apply_mask(scores, keys.kv_tile);
}

// Computes weights @ operand, in which the non-finite elements of `operand` reach only the visible pairs.
void TileGradients::multiply_visible(const OperandA& weights, const RowSet& operand,
                                     const ComputeTraits& compute, float nonfinite_weight,
                                     const PairMask& mask, const Accumulator& sums) {
  if (finite_operand_ == nullptr)
    finite_operand_ = scratch_.allocate(
        count_packed_floats(kTileKeys, std::max(problem_.k.get_width(), problem_.v.get_width())));
  run_gemm(weights, pack_b_rows(finite_copier_.copy_rows(operand), compute, finite_operand_), sums);
  add_nonfinite(operand, nonfinite_weight, mask, sums.data, sums.stride);
}

template <bool IsMasked>
void TileGradients::compute_softmax_backward(PackedQueryTile& rows, const ScoreTile& scores) {
  const int64_t lanes = rows.query_tile.lanes;
  const int64_t keys = scores.keys.size();
  if (problem_.dropout) {
    const DropoutKeepMask mask(problem_.dropout, sequence_, rows.query_tile);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const ColumnDropout column = mask.get_column(scores, lane);
      compute_column_gradients<IsMasked>(
          rows, lane, keys, scores.data, dscores_, [&](int64_t line, Floats values) {
            return column.get_keep_mask(line) ? values * problem_.dropout.kept_scale : Floats{};
          });
    }
  } else {
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      compute_column_gradients<IsMasked>(rows, lane, keys, scores.data, dscores_,
                                         [](int64_t /*line*/, Floats values) { return values; });
    }
  }
  if (dbias_) add_to_dbias(scores);
  for (int64_t i = 0; softcap_derivatives_ != nullptr && i < keys * lanes; i += kLanes) {
    const Floats dscore = load(dscores_ + i);
    store(dscores_ + i,
          dscore == 0 ? dscore : dscore * load(softcap_derivatives_ + i));  // a masked derivative may be NaN
  }
  fill(dscores_ + keys * lanes, (round_up(keys, kKeyAlignment) - keys) * lanes, 0);
}

void TileGradients::add_to_dbias(const ScoreTile& scores) const {
  const QueryTile& query_tile = scores.query_tile;
  for (int64_t row = 0; row < query_tile.rows; ++row) {
    const Row sums = dbias_.get_row(sequence_.batch, query_tile.head[row], query_tile.query[row])
                         .offset_by(scores.keys.begin);
    for (int64_t key = 0; key < scores.keys.size(); ++key) {
      *reinterpret_cast<float*>(sums.offset_by(key).data) += dscores_[key * query_tile.lanes + row];
    }
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
