#include "cpu/kernels/forward_operands.h"

#include <cfloat>

#include "cpu/tile/cache_scales.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

float find_max(const float* scales, Interval rows) {
  Floats maxima{};
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    maxima =
        get_lane_indices() < static_cast<int32_t>(rows.end - row) ? max(maxima, load(scales + row)) : maxima;
  }
  return reduce_max(maxima)[0];
}

}  // namespace

ForwardOperands::ForwardOperands(const AttentionProblem& problem, const SequencePlan& plan,
                                 const QuantizedKv* quantized, ForwardComputeTypes compute_types,
                                 Scratch& scratch)
    : problem_(problem),
      plan_(plan),
      quantized_(quantized != nullptr && quantized->contains(plan) ? quantized : nullptr),
      compute_types_(compute_types),
      scratch_(scratch),
      key_buffer_(scratch.allocate(count_packed_floats(kTileKeys, problem.k.get_width()))),
      value_buffer_(scratch.allocate(count_packed_floats(kTileKeys, problem.v.get_width()))),
      finite_copier_(kTileKeys, problem.v.get_width(), scratch) {
  if (problem.v_scales && !plan.is_gemv())
    dequantized_values_ = scratch.allocate(count_packed_floats(kTileKeys, problem.v.get_width()));
  if (quantized_ == nullptr) return;
  quantized_buffer_ = scratch.allocate(count_packed_floats(kTileKeys, problem.v.get_width()));
}

ForwardOperands::~ForwardOperands() {
  if (has_gemm_counts(problem_.q.dtype) && !plan_.is_gemv()) add_gemm_counts(counts_);
}

ForwardOperands::KvRows ForwardOperands::get_records(const KvTile& kv_tile, int64_t kv_head,
                                                     Offsets& offsets) const {
  const int64_t count = kv_tile.get_keys().size();
  const int64_t first = plan_.visible.get_key_range().begin;
  const int64_t bytes = quantized_->get_record_bytes();
  for (int64_t row = 0; row < count; ++row) offsets[row] = (kv_tile.get_key(row) - first) * bytes;
  std::byte* records = quantized_->get_records(plan_, kv_head);
  const Quantizer& quantizer = *quantized_->get_compute().quantizer;
  return {quantizer.view_rows(records, offsets.data(), count, problem_.k.get_width()),
          quantizer.view_rows(records + quantized_->get_value_offset(), offsets.data(), count,
                              problem_.v.get_width())};
}

ForwardOperands::KvRows ForwardOperands::get_prefetch_rows(const KvTile& kv_tile, int64_t kv_head) {
  if (quantized_ == nullptr)
    return {kv_tile.get_k_rows(problem_, kv_head), kv_tile.get_v_rows(problem_, kv_head)};
  KvRows records = get_records(kv_tile, kv_head, next_offsets_);
  records.keys.width = quantized_->get_value_offset() / records.keys.channel_stride;  // includes the scales
  return records;
}

void ForwardOperands::select_kv_tile(const KvTile& kv_tile, int64_t kv_head, int64_t query_tiles) {
  keys_ = kv_tile.get_k_rows(problem_, kv_head);
  values_ = OperandRows(kv_tile.get_v_rows(problem_, kv_head));
  is_reused_ = query_tiles > 1;
  exact_keys_.reset();
  exact_values_.reset();
  if (problem_.k_scales) {
    exact_keys_ = OperandA{dequantize_rows(keys_, kv_tile.get_k_scales(problem_, kv_head), key_buffer_)};
    values_ = OperandRows(
        dequantize_rows(values_.get_rows(), kv_tile.get_v_scales(problem_, kv_head), dequantized_values_));
  }
  if (quantized_ == nullptr) return;
  records_ = get_records(kv_tile, kv_head, offsets_);
  quantized_values_.reset();
  const int64_t count = records_.keys.count;
  for (int64_t row = 0; row < count; ++row) {
    const auto scales =
        read<QuantizedKv::Scales>(records_.keys.get_address(row) + quantized_->get_scales_offset());
    key_scales_[row] = scales.key;
    value_scales_[row] = std::min(scales.value, FLT_MAX);  // finite: a masked value must add 0
  }
  store(&key_scales_[count], Floats{});
  store(&value_scales_[count], Floats{});
}

PackedB ForwardOperands::pack_queries(const QueryTile& query_tile, const ComputeTraits& compute) {
  PerLane<int64_t> offsets;
  const RowSet rows = query_tile.get_rows(problem_.q, plan_.sequence, offsets);
  const auto pack_rows =
      get_score_order(plan_.tile_rows) == ScoreOrder::kFolded ? pack_b_folded : pack_b_transposed;
  PackedB packed =
      pack_rows(rows, compute, query_tile.lanes,
                scratch_.allocate(query_tile.lanes * pad_to_vectors(compute.count_words(rows.width))));
  if (compute.is_quantized())
    compute.quantizer->quantize_queries(packed, scratch_.allocate(query_tile.lanes));
  return packed;
}

ForwardOperands::ScoreOperands ForwardOperands::get_score_operands(const QueryTile& query_tile,
                                                                   PackedQueries& queries, Interval rows) {
  if (quantized_ != nullptr) {
    const ComputeTraits& compute = quantized_->get_compute();
    if (!queries.quantized) {
      queries.quantized = pack_queries(query_tile, compute);
      queries.max_scale = find_max(queries.quantized->column_scales, {0, query_tile.rows});
    }
    const float error = std::abs(problem_.scale) * compute.quantizer->estimate_dot_error(
                                                       queries.max_scale, find_max(key_scales_.data(), rows));
    if (error <= get_max_score_error(problem_)) {
      count_gemm(compute);
      return {OperandA{.rows = records_.keys, .quantization_scales = key_scales_.data()}.slice(rows),
              *queries.quantized};
    }
  }
  count_gemm(compute_types_.scores);
  if (!queries.exact) queries.exact = pack_queries(query_tile, compute_types_.scores);
  if (!exact_keys_) {  // a copy avoids cache-set conflicts between strided keys
    exact_keys_ = is_reused_ ? pack_a_copy(keys_, compute_types_.scores, key_buffer_)
                             : view_or_pack_a(keys_, *queries.exact, key_buffer_);
  }
  return {exact_keys_->slice(rows), *queries.exact};
}

bool ForwardOperands::has_quantized_values(Interval rows) const {
  return quantized_ != nullptr && find_max(value_scales_.data(), rows) != FLT_MAX;
}

// With as few as 16 query rows per KV tile, this takes an eighth of the mainloop's time.
PackedB ForwardOperands::pack_exact_values(const RowSet& rows) {
  return pack_values(rows, compute_types_.values, value_buffer_, value_norms_.data());
}

PackedB ForwardOperands::get_values(Interval rows) {
  if (has_quantized_values(rows)) {
    const ComputeTraits& compute = quantized_->get_compute();
    count_gemm(compute);
    if (!quantized_values_) {
      quantized_values_ = pack_b_rows(records_.values, compute, quantized_buffer_);
      quantized_values_->k_scales = value_scales_.data();
    }
    return quantized_values_->slice(rows);
  }
  count_gemm(compute_types_.values);
  if (!exact_values_) exact_values_ = pack_exact_values(values_.get_rows());
  return exact_values_->slice(rows);
}

bool ForwardOperands::has_nonfinite_values(Interval rows) const {
  return !has_quantized_values(rows) && values_.has_nonfinite();
}

PackedB ForwardOperands::pack_finite_values(Interval rows) {
  exact_values_.reset();  // its buffer is overwritten
  count_gemm(compute_types_.values);
  return pack_exact_values(finite_copier_.copy_rows(get_value_rows(rows)));
}

}  // namespace treadle::cpu::TREADLE_ISA
