// The per-row state of attention's backward pass: the softmax statistics, and the fp32 accumulators of dq,
// dsinks and dbias.
#pragma once

#include "cpu/backward_schedule.h"
#include "cpu/tile/gradients.h"

namespace treadle::cpu::TREADLE_ISA {

// Rows are numbered as by BackwardPlan::get_row_index.
class QueryGradients {
 public:
  // Computes the statistics, and clears the accumulators.
  QueryGradients(const AttentionProblem& problem, const GradientViews& gradients,
                 const BackwardSchedule& schedule);

  SoftmaxBackwardStats& get_stats(int64_t row) const {
    return reinterpret_cast<SoftmaxBackwardStats*>(stats_.get())[row];
  }
  float* get_dq_sums(int64_t row) const {
    return dq_sums_.get() + row * pad_to_vectors(problem_.q.get_width());
  }
  // Returns the accumulator to which the tiles add dS. It is absent if they have nothing to add.
  const View<4>& get_dbias_sums() const { return dbias_from_tiles_; }

  void store() const;

 private:
  static constexpr int64_t kStatsFloats = sizeof(SoftmaxBackwardStats) / sizeof(float);

  template <typename Visit>
  void for_each_row(Visit visit) const;
  template <typename Visit>
  void for_each_dbias_row(Visit visit) const;
  void allocate_dbias();
  float compute_sink_term(const SoftmaxBackwardStats& row, int64_t head) const;
  void sum_row_biases() const;
  float compute_sink_gradient(int64_t head) const;

  const AttentionProblem& problem_;
  const GradientViews& gradients_;
  const BackwardSchedule& schedule_;
  SharedFloats stats_;
  SharedFloats dq_sums_;
  SharedFloats dbias_memory_;
  View<4> dbias_sums_;
  View<4> dbias_from_tiles_;
};

}  // namespace treadle::cpu::TREADLE_ISA
