#include "cpu/kernels/quantized_decode.h"

#include "cpu/tile/cache_scales.h"

namespace treadle::cpu::TREADLE_ISA {

QuantizedDecode::QuantizedDecode(const AttentionProblem& problem, const ForwardItem& item,
                                 std::span<QueryTileWork> query_tiles, const Int8GemvKernels* int8_gemv,
                                 Scratch& scratch)
    : problem_(problem), item_(item), query_tiles_(query_tiles), int8_gemv_(int8_gemv), scratch_(scratch) {
  const int64_t groups = std::ssize(query_tiles);
  const int64_t lanes = query_tiles[0].query_tile.lanes;
  query_floats_ = count_gemv_floats(lanes, problem.q.get_width());
  float_queries_ = scratch.allocate(groups * query_floats_);
  queries_ = scratch.allocate<GroupQueries>(groups);
  std::uninitialized_value_construct_n(queries_, groups);
  heads_ = scratch.allocate<Head>(groups);
  scales_ = scratch.allocate(groups * (item.plan->tile_keys + kLanes));
  weight_scales_ = scratch.allocate<Floats>(groups);
  if (int8_gemv == nullptr) return;
  integer_queries_ = scratch.allocate(groups * query_floats_);
  const int64_t head_words = lanes * item.plan->tile_keys + kLanes;
  words_ = {scratch.allocate(groups * head_words), lanes, head_words};
  for (int64_t group = 0; group < groups; ++group) {
    PerLane<int64_t> offsets;
    queries_[group].quantized =
        int8_gemv->quantize_a(get_query_rows(group, offsets), integer_queries_ + group * query_floats_);
  }
}

RowSet QuantizedDecode::get_query_rows(int64_t group, PerLane<int64_t>& offsets) const {
  return query_tiles_[group].query_tile.get_rows(problem_.q, item_.plan->sequence, offsets);
}

void QuantizedDecode::compute_scores(const KvTileWork& kv_work, const GemvMatrix& scores, float scale) {
  const GroupQueries* queries = queries_ + (kv_work.groups.begin - item_.groups.begin);
  const int64_t head_count = kv_work.groups.size();
  for (int64_t head = 0; head < head_count; ++head) {
    const float max_scale =
        gather_scales(kv_work.kv_tile.get_k_scales(problem_, kv_work.kv_head + head), get_scales(head));
    const float max_error = std::abs(problem_.scale) * queries[head].quantized.max_error * max_scale;
    heads_[head] = {max_scale, int8_gemv_ != nullptr && max_error <= get_max_score_error(problem_)};
  }
  for (Interval run; run.end < head_count; compute_dots(kv_work, run, scores, scale)) {
    run = {run.end, run.end + 1};
    while (run.end < head_count && heads_[run.end].uses_integers == heads_[run.begin].uses_integers)
      ++run.end;
  }
  for (int64_t head = 0; head < head_count; ++head) {
    scale_by_key(scores.get_address(head, 0), scores.lanes, kv_work.kv_tile.get_keys().size(),
                 get_scales(head), heads_[head].uses_integers ? queries[head].quantized.scales : splat(1));
  }
}

// `heads` index those of `kv_work`, and have one compute type.
void QuantizedDecode::compute_dots(const KvTileWork& kv_work, Interval heads, const GemvMatrix& scores,
                                   float scale) {
  const StreamedRows keys{kv_work.kv_tile.get_k_rows(problem_, kv_work.kv_head + heads.begin), heads.size(),
                          problem_.k.strides[2]};
  const StreamedRows values{kv_work.kv_tile.get_v_rows(problem_, kv_work.kv_head + heads.begin)};
  const GemvMatrix dots{scores.get_address(heads.begin, 0), scores.lanes, scores.head_stride};
  const int64_t first = kv_work.groups.begin - item_.groups.begin + heads.begin;
  if (heads_[heads.begin].uses_integers)
    return int8_gemv_->dot(keys, values, integer_queries_ + first * query_floats_, dots, scale);
  for (int64_t group = first; group < first + heads.size(); ++group) {
    if (std::exchange(queries_[group].has_floats, true)) continue;
    PerLane<int64_t> offsets;
    pack_gemv_a(get_query_rows(group, offsets), problem_.k.dtype, get_fallback_compute(),
                float_queries_ + group * query_floats_);
  }
  run_gemv_dot(keys, values, float_queries_ + first * query_floats_, get_fallback_compute(), dots, scale);
}

void QuantizedDecode::scale_probabilities(const KvTileWork& kv_work, const GemvMatrix& probabilities) {
  const int64_t key_count = kv_work.kv_tile.get_keys().size();
  for (int64_t head = 0; head < kv_work.groups.size(); ++head) {
    float* scales = get_scales(head);
    heads_[head].max_scale =
        gather_scales(kv_work.kv_tile.get_v_scales(problem_, kv_work.kv_head + head), scales);
    if (has_nonfinite_scale(head)) zero_nonfinite_scales(scales, key_count);
    weight_scales_[head] =
        scale_by_key(probabilities.get_address(head, 0), probabilities.lanes, key_count, scales, splat(1));
  }
}

void QuantizedDecode::run_integer_axpy(const KvTileWork& kv_work, const GemvMatrix& weights,
                                       const GemvAccumulator& outputs, float* partial_sums) {
  const StreamedRows values = kv_work.get_value_stream(problem_);
  for (int64_t head = 0; head < values.heads; ++head) {
    const auto [scales, error_variance] =
        int8_gemv_->quantize_weights(values.rows, {weights.get_address(head, 0), weights.lanes},
                                     weight_scales_[head], words_.get_address(head, 0));
    weight_scales_[head] = scales;
    query_tiles_[kv_work.groups.begin - item_.groups.begin + head].state.add_error_variance(error_variance);
  }
  int8_gemv_->axpy(values, kv_work.get_next_key_stream(problem_), words_, weight_scales_, outputs,
                   partial_sums);
}

RowSet QuantizedDecode::dequantize_values(const KvTile& kv_tile, int64_t kv_head) {
  if (value_buffer_ == nullptr)
    value_buffer_ = scratch_.allocate(item_.plan->tile_keys * pad_to_vectors(problem_.v.get_width()));
  return dequantize_rows(kv_tile.get_v_rows(problem_, kv_head), kv_tile.get_v_scales(problem_, kv_head),
                         value_buffer_);
}

}  // namespace treadle::cpu::TREADLE_ISA
