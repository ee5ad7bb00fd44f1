#include "cpu/kernels/quantized_kv.h"

#include "cpu/parallel_ranges.h"
#include "cpu/tile/kv_tile.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kMinReadsPerKey = 192;
constexpr int64_t kMaxDecodeQueries = 8;

bool should_quantize(const AttentionProblem& problem, const SequencePlan& plan) {
  // Sparse attention must not read a page that it has not selected.
  if (problem.block_indices && problem.keys.block_table) return false;
  return plan.sequence.queries.length > kMaxDecodeQueries && !plan.is_gemv() &&
         plan.rows * plan.keys.size() >= kMinReadsPerKey * plan.visible.get_key_range().size();
}

}  // namespace

QuantizedKv::QuantizedKv(const AttentionProblem& problem, const ForwardSchedule& schedule,
                         const ComputeTraits& compute)
    : problem_(problem), compute_(compute) {
  const std::span plans = schedule.get_plans();
  if (!compute.is_quantized() || !compute.quantizer->supports_attention() ||
      !compute.supports_dtype(problem.k.dtype) ||
      std::ranges::none_of(plans, [&](const SequencePlan& plan) { return should_quantize(problem, plan); }))
    return;
  scales_offset_ = compute.quantizer->count_row_bytes(problem.k.get_width());
  value_offset_ = round_up(scales_offset_ + sizeof(Scales), kCacheLine);
  record_bytes_ = value_offset_ + compute.quantizer->count_row_bytes(problem.v.get_width());
  first_record_.assign(problem.queries.count, -1);
  int64_t records = 0;
  for (const SequencePlan& plan : plans) {
    if (!should_quantize(problem, plan)) continue;
    first_record_[plan.sequence.batch] =
        std::exchange(records, records + problem.get_kv_head_count() * plan.visible.get_key_range().size());
  }
  memory_ = allocate_floats(records * record_bytes_ / kWordBytes);
  parallel_for_ranges(
      std::ssize(plans), 2 * problem.get_kv_head_count() * record_bytes_,
      [&](int64_t index) {
        return contains(plans[index]) ? plans[index].visible.get_key_range() : Interval{};
      },
      [&](int64_t index, Interval keys) { quantize(plans[index], keys); });
}

void QuantizedKv::quantize(const SequencePlan& plan, Interval keys) const {
  const Quantizer& quantizer = *compute_.quantizer;
  KvTile kv_tile;
  for (int64_t index = 0; index < ceil_div(keys.size(), kLanes); ++index) {
    kv_tile.locate(problem_, plan.sequence, plan.visible, keys.get_tile(index, kLanes));
    for (int64_t head = 0; head < problem_.get_kv_head_count(); ++head) {
      std::byte* first = get_records(plan, head) +
                         (kv_tile.get_keys().begin - plan.visible.get_key_range().begin) * record_bytes_;
      if (head + 1 < problem_.get_kv_head_count()) {
        const std::array next = {kv_tile.get_k_rows(problem_, head + 1),
                                 kv_tile.get_v_rows(problem_, head + 1)};
        Prefetcher(next, 1, 1).prefetch_next();
      }
      const Floats key_scales =
          quantizer.quantize_keys(kv_tile.get_k_rows(problem_, head), {first, record_bytes_});
      const Floats value_scales =
          quantizer.quantize_values(kv_tile.get_v_rows(problem_, head),
                                    {first + value_offset_, record_bytes_}, kv_tile.get_keys().begin);
      for (int64_t row = 0; row < kv_tile.get_keys().size(); ++row) {
        write(first + row * record_bytes_ + scales_offset_, Scales{key_scales[row], value_scales[row]});
      }
    }
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
