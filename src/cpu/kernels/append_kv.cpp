// Writes new tokens into a KV cache, and quantizes them if it has scales.

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/quantize.h"
#include "cpu/parallel_ranges.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

void copy_row(Row from, int64_t count, Row to) {
  const int64_t size = size_of(to.dtype);
  if (from.is_contiguous() && to.is_contiguous()) {
    std::memcpy(to.data, from.data, count * size);
    return;
  }
  for (int64_t i = 0; i < count; ++i) std::memcpy(to.offset_by(i).data, from.offset_by(i).data, size);
}

// `scales` may be absent.
void write_token(const TokenView& source, int64_t batch, int64_t token, const TokenView& cache,
                 const TokenView& scales, Slot slot) {
  for (int64_t head = 0; head < source.shape[2]; ++head) {
    const Row from = source.get_row(batch, token, head);
    const Row to = cache.get_row(slot.page, slot.index, head);
    scales ? quantize_row(from, source.get_width(), to, scales.get_row(slot.page, slot.index, head))
           : copy_row(from, source.get_width(), to);
  }
}

}  // namespace

void append_kv(const AppendProblem& problem) {
  const auto get_new_tokens = [&](int64_t batch) { return Interval{0, problem.fresh[batch].length}; };
  const auto append = [&](int64_t batch, Interval tokens) {
    const int64_t source = problem.fresh[batch].start;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const Slot slot = problem.cached.get_slot(batch, problem.start.get_row().get_integer(batch) + token);
      write_token(problem.k, batch, source + token, problem.k_cache, problem.k_scales, slot);
      write_token(problem.v, batch, source + token, problem.v_cache, problem.v_scales, slot);
    }
  };
  const int64_t token_bytes =
      problem.k.shape[2] * (problem.k.get_width() + problem.v.get_width()) * size_of(problem.k.dtype);
  parallel_for_ranges(problem.fresh.count, token_bytes, get_new_tokens, append);
}

}  // namespace treadle::cpu::TREADLE_ISA
