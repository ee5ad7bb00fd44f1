// What a backward pass derives from each query row alone, before its main kernels.
#pragma once

#include "cuda/kernels/copies.h"
#include "cuda/tile/scores.h"

namespace treadle::cuda {

// A row with the sink's probability w adds -w * (P . dP - dlse) to dsinks. Its delta approximates the
// difference, but holds the error of the forward pass's rounded probabilities, which would survive the
// cancellation over rows. So a row's share is w * (delta * (1 - w) - dlse) + w * sum(dS), and the main
// kernels add the second term.
class SoftmaxBackwardStats {
 public:
  // Queues the kernel that writes the deltas and the first terms. `dbias_sums` is optional and fp32; if its
  // keys share one value, that gets the same shares plus dlse.
  SoftmaxBackwardStats(const AttentionProblem& problem, const GradientViews& gradients,
                       const View<4>& dbias_sums);

  const TokenView& get_deltas() const { return deltas_.view; }            // dout . out - dlse
  const TokenView& get_sink_shares() const { return sink_shares_.view; }  // absent without dsinks

  // Queues the sum of the shares, in a fixed order. `more` is optional, with `more_count` further terms a
  // head.
  void write_dsinks(const View<1>& dsinks, const float* more = nullptr, int64_t more_count = 0) const;

 private:
  ScratchTensor deltas_, sink_shares_;
};

TREADLE_DEVICE float get_sink_probability(const AttentionProblem& problem, SoftmaxStats stats, int64_t head) {
  return problem.sinks ? stats.compute_probability(problem.sinks.get_row().get(head)) : 0;
}

}  // namespace treadle::cuda
