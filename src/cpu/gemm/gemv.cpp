#include "cpu/gemm/gemv.h"

#include "cpu/gemm/read_streams.h"
#include "cpu/storage/nonfinite.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

void scale_remainder_weights(const StreamedRows& b, const GemvMatrix& weights, float factor) {
  for (int64_t head = 0; head < b.heads; ++head) {
    for (float& weight : std::span(weights.get_address(head, round_down(b.rows.count, kStreams)),
                                   weights.get_address(head, b.rows.count)))
      weight *= factor;
  }
}

void compute_partial_sums(const StreamedRows& b, const StreamedRows& next, const ComputeTraits& compute,
                          const GemvMatrix& weights, int64_t count, float* buffer) {
  const StreamTable table(b, next);
  fill(buffer, b.heads * count_gemv_floats(count, b.rows.width), 0);
  scale_remainder_weights(b, weights, 1.0F / kStreams);  // every stream adds the remainder rows
  compute.gemv.axpy(b, table, weights, count, buffer);
}

}  // namespace

void run_gemv_dot(const StreamedRows& b, const StreamedRows& next, const float* a,
                  const ComputeTraits& compute, const GemvMatrix& dots, float scale) {
  compute.gemv.dot(b, StreamTable(b, next), a, dots, scale);
}

void run_gemv_axpy(const StreamedRows& b, const StreamedRows& next, const ComputeTraits& compute,
                   const GemvMatrix& weights, const GemvAccumulator& sums, float* buffer) {
  compute_partial_sums(b, next, compute, weights, sums.count, buffer);
  compute.gemv.add_partial_sums(b, buffer, sums);
}

bool try_finite_gemv_axpy(const StreamedRows& b, const StreamedRows& next, const GemvMatrix& weights,
                          const GemvAccumulator& sums, float* buffer) {
  const ComputeTraits& compute = get_fallback_compute();
  compute_partial_sums(b, next, compute, weights, sums.count, buffer);
  if (has_nonfinite(
          RowSet::from_floats(buffer, 1, b.heads * count_gemv_floats(sums.count, b.rows.width), 0))) {
    scale_remainder_weights(b, weights, kStreams);
    return false;
  }
  compute.gemv.add_partial_sums(b, buffer, sums);
  return true;
}

}  // namespace treadle::cpu::TREADLE_ISA
