#include "cpu/kernels/decode_mainloop.h"

namespace treadle::cpu::TREADLE_ISA {

DecodeMainloop::DecodeMainloop(const AttentionProblem& problem, const ForwardItem& item,
                               std::span<QueryTileWork> query_tiles, int64_t state_stride,
                               ForwardComputeTypes compute_types, bool buffers_probabilities,
                               Scratch& scratch)
    : problem_(problem),
      item_(item),
      query_tiles_(query_tiles),
      state_stride_(state_stride),
      compute_(compute_types.scores),
      buffers_probabilities_(buffers_probabilities),
      scorer_(problem, item.plan->sequence, scratch),
      finite_copier_(item.plan->tile_keys, problem.v.get_width(), scratch) {
  const int64_t groups = std::ssize(query_tiles);
  const int64_t lanes = query_tiles[0].query_tile.lanes;
  scores_ = {scratch.allocate(groups * lanes * item.plan->tile_keys), lanes, lanes * item.plan->tile_keys};
  partial_sums_ = scratch.allocate(groups * count_gemv_floats(lanes, problem.v.get_width()));
  if (problem.k_scales) {
    quantized_.emplace(problem, item, query_tiles, compute_types.int8_gemv, scratch);
    return;
  }
  query_floats_ = count_gemv_floats(lanes, problem.q.get_width());
  queries_ = scratch.allocate(groups * query_floats_);
  for (int64_t index = 0; index < groups; ++index) {
    PerLane<int64_t> offsets;
    pack_gemv_a(query_tiles[index].query_tile.get_rows(problem.q, item.plan->sequence, offsets),
                problem.k.dtype, compute_, queries_ + index * query_floats_);
  }
}

void DecodeMainloop::process_kv_tile(const KvTileWork& kv_work) {
  const int64_t first = kv_work.groups.begin - item_.groups.begin;
  const auto query_tiles = query_tiles_.subspan(first, kv_work.groups.size());
  // Only a bias shared by all heads may skip a tile, because the heads in `kv_work` depend on the thread
  // count.
  const bool has_shared_bias = problem_.bias.strides[1] == 0;
  const ScoreTile first_scores{query_tiles[0].query_tile, kv_work.kv_tile.get_keys(), nullptr};
  if (has_shared_bias && !scorer_.load_bias(first_scores)) return;
  const bool is_masked =
      !has_shared_bias || scorer_.has_masked_pairs(first_scores, kv_work.kv_tile, get_fallback_compute());

  if (quantized_) {
    quantized_->compute_scores(kv_work, scores_, scorer_.get_scale());
  } else {
    run_gemv_dot(kv_work.get_key_stream(problem_), kv_work.get_value_stream(problem_),
                 queries_ + first * query_floats_, compute_, scores_, scorer_.get_scale());
  }
  const KvTile& kv_tile = kv_work.kv_tile;
  for (int64_t index = 0; index < std::ssize(query_tiles); ++index)
    compute_probabilities(query_tiles[index], kv_tile, scores_.get_address(index, 0));
  if (quantized_) quantized_->scale_probabilities(kv_work, scores_);
  const bool has_added_values = try_add_values(kv_work, query_tiles[0], is_masked);
  for (int64_t index = 0; index < std::ssize(query_tiles); ++index) {
    if (has_added_values && !(quantized_ && quantized_->has_nonfinite_scale(index))) continue;
    QueryTileWork& work = query_tiles[index];
    const RowSet values = kv_tile.get_v_rows(problem_, kv_work.kv_head + index);
    if (!has_added_values) add_finite_values(work, values, scores_.get_address(index, 0));
    work.state.add_nonfinite_values(
        quantized_ ? quantized_->dequantize_values(kv_tile, kv_work.kv_head + index) : values,
        scorer_.build_mask({work.query_tile, kv_tile.get_keys(), nullptr}, kv_tile));
  }
}

// Adds P @ V to the outputs of all heads, unless a NaN or an infinity may have crossed a mask.
bool DecodeMainloop::try_add_values(const KvTileWork& kv_work, const QueryTileWork& first_work,
                                    bool is_masked) {
  const GemvAccumulator outputs{first_work.state.get_output(), first_work.query_tile.rows, state_stride_};
  if (quantized_ && quantized_->has_integer_axpy()) {
    quantized_->run_integer_axpy(kv_work, scores_, outputs, partial_sums_);
    return true;
  }
  const StreamedRows values = kv_work.get_value_stream(problem_);
  const StreamedRows next_keys = kv_work.get_next_key_stream(problem_);
  // Checking the results for NaN and infinity costs less than reading the values twice.
  if (is_masked) return try_finite_gemv_axpy(values, next_keys, scores_, outputs, partial_sums_);
  run_gemv_axpy(values, next_keys, get_fallback_compute(), scores_, outputs, partial_sums_);
  return true;
}

void DecodeMainloop::add_finite_values(QueryTileWork& work, const RowSet& values, float* weights) {
  run_gemv_axpy({finite_copier_.copy_rows(values)}, {}, get_fallback_compute(), {weights, scores_.lanes},
                {work.state.get_output(), work.query_tile.rows}, partial_sums_);
}

void DecodeMainloop::compute_probabilities(QueryTileWork& work, const KvTile& kv_tile, float* data) {
  const ScoreTile scores{work.query_tile, kv_tile.get_keys(), data};
  const int64_t floats = scores.count_lines() * work.query_tile.get_line_width();
  if (problem_.bias.strides[1] != 0 && !scorer_.load_bias(scores)) return fill(data, floats, 0);
  scorer_.apply_modifiers(scores);
  apply_mask(scores, kv_tile);
  work.state.update_without_values(scores, {problem_.dropout, item_.plan->sequence, work.query_tile});
  if (!buffers_probabilities_) return;
  std::copy_n(data, floats, work.probability_buffer.get_tile(kv_tile.get_keys().begin));
  std::copy_n(work.state.get_max(), work.query_tile.get_line_width(),
              work.probability_buffer.get_max(kv_tile.get_keys().begin));
}

}  // namespace treadle::cpu::TREADLE_ISA
