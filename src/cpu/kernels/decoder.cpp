// The operators between a decoder layer's GEMMs: RMSNorm, the gated activation and the router's top-k.

#include "core/decoder_problems.h"
#include "cpu/kernels/gated_activation.h"
#include "cpu/kernels/kernels.h"
#include "cpu/scratch.h"
#include "cpu/storage/rows.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Calls visit(rows) on a partition of `row_count` rows, each with `row_bytes` of memory traffic.
template <typename Visit>
void parallel_for_rows(int64_t row_count, int64_t row_bytes, Visit visit) {
  const int64_t task_rows = ceil_div(4 * kBytesPerThread, std::max<int64_t>(1, row_bytes));
  const auto run_task = [&](int64_t task) { visit(Interval{0, row_count}.get_tile(task, task_rows)); };
  parallel_for(ceil_div(row_count, task_rows), row_count * row_bytes, std::cref(run_task));
}

template <typename... Views>
bool have_whole_vectors(const Views&... views) {
  return ((!views || (views.strides.back() == size_of(views.dtype) && views.get_width() % kLanes == 0)) &&
          ...);
}

template <typename Element>
void normalize_rows(const NormProblem& problem, Interval rows) {
  const int64_t width = problem.x.get_width();
  Scratch scratch;
  float* weight = scratch.allocate(pad_to_vectors(width));
  load_row(problem.weight.get_row(), width, weight);
  for (int64_t index = rows.begin; index < rows.end; ++index) {
    Row row = problem.get_row(problem.x, index);
    if (problem.addend) {
      const Row addend = problem.get_row(problem.addend, index);
      const Row sum = problem.get_row(problem.sum, index);
      for (int64_t i = 0; i < width; i += kLanes)
        store<Element>(sum, i, width, load<Element>(row, i, width) + load<Element>(addend, i, width));
      row = sum;
    }
    Floats square_sums{};
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats values = load<Element>(row, i, width);
      square_sums += values * values;
    }
    const float scale = problem.compute_scale(reduce_sum(square_sums)[0]);
    const Row out = problem.get_row(problem.out, index);
    for (int64_t i = 0; i < width; i += kLanes)
      store<Element>(out, i, width, load<Element>(row, i, width) * scale * load(weight + i));
  }
}

}  // namespace

void apply_rms_norm(const NormProblem& problem) {
  const bool is_unchecked = have_whole_vectors(problem.x, problem.addend, problem.sum, problem.out);
  const int64_t row_bytes = (problem.addend ? 4 : 2) * problem.x.get_width() * size_of(problem.x.dtype);
  parallel_for_rows(problem.count_rows(), row_bytes, [&](Interval rows) {
    dispatch_format(problem.x.dtype, is_unchecked,
                    [&]<typename Element>(Element) { normalize_rows<Element>(problem, rows); });
  });
}

void apply_gated_activation(const ActivationProblem& problem) {
  const View<2>& gate = problem.gate;
  parallel_for_rows(gate.shape[0], 3 * gate.get_width() * size_of(gate.dtype), [&](Interval rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      apply_gated_activation(problem.activation, {gate.get_row(row), problem.up.get_row(row)},
                             gate.get_width(), problem.out.get_row(row));
    }
  });
}

void select_experts(const RoutingProblem& problem) {
  constexpr int64_t kBytesPerLogit = 64;  // the equivalent in time of a scalar comparison and exponential
  parallel_for_rows(problem.logits.shape[0], kBytesPerLogit * problem.logits.get_width(),
                    [&](Interval tokens) {
                      for (int64_t token = tokens.begin; token < tokens.end; ++token)
                        problem.route_token(token);
                    });
}

}  // namespace treadle::cpu::TREADLE_ISA
