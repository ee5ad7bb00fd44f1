#include "cpu/gemm/pack.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

PackedB make_row_layout(const RowSet& rows, const ComputeTraits& compute, const float* buffer) {
  const int64_t k_words = compute.count_words(rows.count);
  const int64_t k_stride = std::min(round_up(rows.width, 2 * kLanes), kPanelColumns);
  return {&compute, pad_to_vectors(rows.width), k_words, buffer, k_stride, k_stride * k_words};
}

}  // namespace

OperandA pack_a_copy(const RowSet& rows, const ComputeTraits& compute, float* buffer) {
  const int64_t stride = pad_to_vectors(compute.count_words(rows.width));
  compute.pack.a_copy(rows, stride, buffer);
  return {RowSet::from_floats(buffer, rows.count, stride, stride)};
}

OperandA view_or_pack_a(const RowSet& rows, const PackedB& b, float* buffer) {
  const ComputeTraits& compute = *b.compute;
  const bool has_full_words = rows.dtype == compute.native_dtype && rows.is_contiguous() &&
                              (rows.width & (compute.elements_per_word * b.fold - 1)) == 0;
  return has_full_words ? OperandA{rows} : pack_a_copy(rows, compute, buffer);
}

PackedB pack_b_transposed(const RowSet& rows, const ComputeTraits& compute, int64_t columns, float* buffer) {
  const int64_t k_words = compute.count_words(rows.width);
  const int64_t k_stride = std::min(columns, kPanelColumns);
  const PackedB layout{&compute, columns, k_words, buffer, k_stride, k_stride * pad_to_vectors(k_words)};
  compute.pack.b_transposed(rows, layout, buffer);
  return layout;
}

PackedB pack_b_folded(const RowSet& rows, const ComputeTraits& compute, int64_t columns, float* buffer) {
  if (columns != kLanes || compute.pack.b_folded == nullptr)
    return pack_b_transposed(rows, compute, columns, buffer);
  const PackedB layout{.compute = &compute,
                       .columns = columns,
                       .k_words = round_up(compute.count_words(rows.width), kFold),
                       .words = buffer,
                       .k_stride = columns * kFold,
                       .fold = kFold};
  compute.pack.b_folded(rows, layout, buffer);
  return layout;
}

void transpose_rows(const RowSet& rows, float* buffer, int64_t stride) {
  const ComputeTraits& compute = get_fallback_compute();
  compute.pack.b_transposed(
      rows, {&compute, pad_to_vectors(rows.count), rows.width, buffer, stride, kPanelColumns}, buffer);
}

PackedB pack_b_rows(const RowSet& rows, const ComputeTraits& compute, float* buffer) {
  const PackedB layout = make_row_layout(rows, compute, buffer);
  compute.pack.b_rows(rows, layout, buffer);
  return layout;
}

PackedB pack_values(const RowSet& rows, const ComputeTraits& compute, float* buffer, float* squared_norms) {
  if (compute.pack.b_rows_with_norms == nullptr) return pack_b_rows(rows, compute, buffer);
  PackedB layout = make_row_layout(rows, compute, buffer);
  layout.k_squared_norms = squared_norms;
  compute.pack.b_rows_with_norms(rows, layout, buffer, squared_norms);
  return layout;
}

}  // namespace treadle::cpu::TREADLE_ISA
