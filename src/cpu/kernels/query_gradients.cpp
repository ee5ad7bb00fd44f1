#include "cpu/kernels/query_gradients.h"

#include "cpu/copies.h"
#include "cpu/parallel_ranges.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {

// Calls visit(row index, batch, token, head).
template <typename Visit>
void QueryGradients::for_each_row(Visit visit) const {
  const int64_t group = problem_.get_heads_per_kv();
  const int64_t token_bytes = problem_.get_head_count() * pad_to_vectors(problem_.q.get_width()) * kWordBytes;
  const auto queries = [&](int64_t batch) {
    return Interval{0, schedule_.plans[batch].sequence.queries.length};
  };
  parallel_for_ranges(problem_.queries.count, token_bytes, queries, [&](int64_t batch, Interval run) {
    const BackwardPlan& plan = schedule_.plans[batch];
    for (int64_t query = run.begin; query < run.end; ++query) {
      for (int64_t kv_head = 0; kv_head < problem_.get_kv_head_count(); ++kv_head) {
        for (int64_t i = 0; i < group; ++i) {
          visit(plan.get_row_index(kv_head, query * group + i), batch, plan.sequence.queries.start + query,
                kv_head * group + i);
        }
      }
    }
  });
}

// Calls visit(sums, row of dbias).
template <typename Visit>
void QueryGradients::for_each_dbias_row(Visit visit) const {
  const View<4>& dbias = gradients_.dbias;
  const auto queries = [&](int64_t /*index*/) { return Interval{0, dbias.shape[2]}; };
  parallel_for_ranges(dbias.shape[0] * dbias.shape[1], dbias.get_width() * kWordBytes, queries,
                      [&](int64_t index, Interval run) {
                        const int64_t batch = index / dbias.shape[1];
                        const int64_t head = index % dbias.shape[1];
                        for (int64_t query = run.begin; query < run.end; ++query) {
                          visit(reinterpret_cast<float*>(dbias_sums_.get_row(batch, head, query).data),
                                dbias.get_row(batch, head, query));
                        }
                      });
}

QueryGradients::QueryGradients(const AttentionProblem& problem, const GradientViews& gradients,
                               const BackwardSchedule& schedule)
    : problem_(problem),
      gradients_(gradients),
      schedule_(schedule),
      stats_(allocate_floats(schedule.rows * kStatsFloats)),
      dq_sums_(allocate_floats(schedule.rows * pad_to_vectors(problem.q.get_width()))) {
  if (gradients.dbias) allocate_dbias();
  for_each_row([&](int64_t row, int64_t batch, int64_t token, int64_t head) {
    const Row stats = problem.stats.get_row(batch, token, head);
    get_stats(row) = {};
    // A NaN score may leave the maximum at -inf, but always reaches the sum.
    if (stats.get(0) != -kInfinity || std::isnan(stats.get(1))) {
      const float dlse = gradients.dlse ? gradients.dlse.get_row(batch, token, head).get(0) : 0;
      const auto dot_with_dout = [&](const TokenView& view) {
        return dot_rows(gradients.dout.get_row(batch, token, head), view.get_row(batch, token, head),
                        view.get_width());
      };
      const float dot = dot_with_dout(problem.out) + (problem.residual ? dot_with_dout(problem.residual) : 0);
      get_stats(row) = {stats.get(0), std::exp(-stats.get(1)), dot - dlse, -dlse};
    }
    fill(get_dq_sums(row), problem.q.get_width(), 0);
  });
}

void QueryGradients::allocate_dbias() {
  const auto [batch, heads, queries, keys] = gradients_.dbias.shape;
  const int64_t stride = pad_to_vectors(keys);
  dbias_memory_ = allocate_floats(batch * heads * queries * stride);
  dbias_sums_ = View<4>(Tensor(dbias_memory_.get(), DType::kFloat32, {batch, heads, queries, keys},
                               {heads * queries * stride, queries * stride, stride, 1}));
  for_each_dbias_row([&](float* sums, Row /*row*/) { fill(sums, stride, 0); });
  if (keys != 1) dbias_from_tiles_ = dbias_sums_;
}

// Returns the sink's probability times the row's delta.
float QueryGradients::compute_sink_term(const SoftmaxBackwardStats& row, int64_t head) const {
  const float sink = problem_.sinks ? problem_.sinks.get_row().get(head) : -kInfinity;
  return std::exp(std::min(sink - row.shift, 0.0F)) * row.inverse_sum * row.exact_delta;
}

// A bias that is constant along the keys acts only through lse and the sink. Summing dS over the keys would
// cancel, and leave only the rounding error of `out`.
void QueryGradients::sum_row_biases() const {
  const int64_t group = problem_.get_heads_per_kv();
  for (const BackwardPlan& plan : schedule_.plans) {
    const int64_t batch = plan.sequence.batch;
    for (int64_t head = 0; head < problem_.get_head_count(); ++head) {
      for (int64_t query = 0; query < plan.sequence.queries.length; ++query) {
        const SoftmaxBackwardStats& row =
            get_stats(plan.get_row_index(head / group, query * group + head % group));
        if (row.inverse_sum == 0) continue;  // fully masked
        const float dlse = gradients_.dlse ? gradients_.dlse.get_row(batch, query, head).get(0) : 0;
        *reinterpret_cast<float*>(dbias_sums_.get_row(batch, head, query).data) +=
            dlse + compute_sink_term(row, head);
      }
    }
  }
}

float QueryGradients::compute_sink_gradient(int64_t head) const {
  const int64_t group = problem_.get_heads_per_kv();
  double sum = 0;
  for (const BackwardPlan& plan : schedule_.plans) {
    for (int64_t row = head % group; row < plan.rows; row += group)
      sum -= compute_sink_term(get_stats(plan.get_row_index(head / group, row)), head);
  }
  return static_cast<float>(sum);
}

void QueryGradients::store() const {
  for_each_row([&](int64_t row, int64_t batch, int64_t token, int64_t head) {
    store_row(get_dq_sums(row), problem_.q.get_width(), problem_.scale,
              gradients_.dq.get_row(batch, token, head));
  });
  fill_padding(gradients_.dq, problem_.queries, 0);
  if (gradients_.dsinks) {
    parallel_for(problem_.get_head_count(), schedule_.rows * kCacheLine,
                 [&](int64_t head) { gradients_.dsinks.get_row().set(head, compute_sink_gradient(head)); });
  }
  if (!gradients_.dbias) return;
  if (!dbias_from_tiles_) sum_row_biases();
  for_each_dbias_row(
      [&](const float* sums, Row row) { store_row(sums, gradients_.dbias.get_width(), 1, row); });
}

}  // namespace treadle::cpu::TREADLE_ISA
