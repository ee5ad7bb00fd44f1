// The validated calls of the small operators between a decoder layer's GEMMs.
#pragma once

#include <cmath>

#include "core/linear_problems.h"

namespace treadle {

// sum = x + addend, rounded to the dtype of x, and out = sum / sqrt(mean(sum^2) + epsilon) * weight along the
// last axis. All views but `weight` have one shape and dtype, and an output may be the same view as x.
struct NormProblem {
  View<3> x;
  View<3> addend, sum;  // if both are absent, x itself is normalized
  View<1> weight;
  View<3> out;
  float epsilon = 0;

  TREADLE_HOST_DEVICE int64_t count_rows() const { return x.shape[0] * x.shape[1]; }
  TREADLE_HOST_DEVICE Row get_row(const View<3>& view, int64_t index) const {
    return view.get_row(index / x.shape[1], index % x.shape[1]);
  }
  TREADLE_HOST_DEVICE float compute_scale(float square_sum) const {
    return 1 / sqrtf(square_sum / static_cast<float>(x.get_width()) + epsilon);
  }
};

// out = activation(gate, up). The views have one shape and dtype, and `out` may be the same view as `gate`.
struct ActivationProblem {
  View<2> gate, up, out;
  GatedActivation activation;
};

// Selects the k largest of each row of `logits`, in descending order. Ties go to the lower index, and NaN is
// the largest value. Their weights are a softmax over the selected logits, or over all of them.
struct RoutingProblem {
  View<2> logits;          // fp32 (T, E)
  View<2> expert_indices;  // int32 (T, k), with k from 1 to E
  View<2> expert_weights;  // fp32 (T, k)
  bool normalizes_selected = true;

  TREADLE_HOST_DEVICE void route_token(int64_t token) const {
    const Row row = logits.get_row(token);
    const Row indices = expert_indices.get_row(token);
    const Row weights = expert_weights.get_row(token);
    const int64_t slot_count = expert_indices.get_width();
    // An insertion sort, in which `weights` holds the selected logits. Most experts cost one comparison.
    for (int64_t expert = 0; expert < logits.get_width(); ++expert) {
      const float logit = row.get(expert);
      int64_t slot = std::min(expert, slot_count);
      for (; slot > 0 && is_greater(logit, weights.get(slot - 1)); --slot) {
        if (slot == slot_count) continue;
        weights.set(slot, weights.get(slot - 1));
        indices.set_integer(slot, indices.get_integer(slot - 1));
      }
      if (slot == slot_count) continue;
      weights.set(slot, logit);
      indices.set_integer(slot, expert);
    }
    const float max_logit = weights.get(0);
    const Row summed = normalizes_selected ? weights : row;
    float sum = 0;
    for (int64_t i = 0; i < (normalizes_selected ? slot_count : logits.get_width()); ++i)
      sum += expf(summed.get(i) - max_logit);
    for (int64_t slot = 0; slot < slot_count; ++slot)
      weights.set(slot, expf(weights.get(slot) - max_logit) / sum);
  }

 private:
  TREADLE_HOST_DEVICE static bool is_greater(float a, float b) { return !(a <= b) && !std::isnan(b); }
};

}  // namespace treadle
