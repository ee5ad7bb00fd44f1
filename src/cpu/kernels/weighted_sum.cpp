// Weighted sums of attention outputs: merged by their lse, or gated.

#include "cpu/kernels/kernels.h"
#include "cpu/parallel_ranges.h"
#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// One row of every part.
class RowWeightedSum {
 public:
  RowWeightedSum(const WeightedSumProblem& problem, Scratch& scratch)
      : problem_(problem),
        width_(problem.result.rows.get_width()),
        weights_(scratch.allocate(std::ssize(problem.parts)), problem.parts.size()),
        dots_(scratch.allocate(std::ssize(problem.parts))),
        sums_(scratch.allocate(pad_to_vectors(width_))) {}

  void select_row(int64_t batch, int64_t token, int64_t head) {
    coordinate_ = {batch, token, head};
    for (size_t part = 0; part < weights_.size(); ++part)
      weights_[part] = get_row(problem_.parts[part].weight).get(0);
    if (is_softmax()) normalize_weights();
  }

  void compute_forward() const {
    fill(sums_, width_, 0);
    for (size_t part = 0; part < weights_.size(); ++part) {
      if (contributes(part)) add_row(get_row(problem_.parts[part].rows), width_, weights_[part], sums_);
    }
    store_row(sums_, width_, 1, get_row(problem_.result.rows));
    if (is_softmax()) get_row(problem_.result.weight).set(0, lse_);
  }

  void compute_backward() const {
    const Row dout = get_row(problem_.result.rows);
    load_row(dout, width_, sums_);
    float mean_dot = 0;
    for (size_t part = 0; part < weights_.size(); ++part) {
      store_row(sums_, width_, weights_[part], get_row(problem_.gradients[part].rows));
      dots_[part] = contributes(part) ? dot_rows(dout, get_row(problem_.parts[part].rows), width_) : 0;
      mean_dot += weights_[part] * dots_[part];
    }
    const float dlse = problem_.result.weight ? get_row(problem_.result.weight).get(0) : 0;
    for (size_t part = 0; part < weights_.size(); ++part) {
      const float dot = dots_[part];
      get_row(problem_.gradients[part].weight)
          .set(0, is_softmax() ? weights_[part] * (dot - mean_dot + dlse) : dot);
    }
  }

 private:
  bool is_softmax() const { return problem_.weights == WeightedSumProblem::Weights::kSoftmax; }
  // A part with softmax weight 0 had no visible keys, and its row is never read.
  bool contributes(size_t part) const { return !is_softmax() || weights_[part] != 0; }
  Row get_row(const TokenView& view) const {
    return view.get_row(coordinate_[0], coordinate_[1], coordinate_[2]);
  }

  void normalize_weights() {
    std::ranges::replace(weights_, kInfinity, -kInfinity);  // FlashAttention's lse of a row with no keys
    const float max_lse = std::ranges::max(weights_);
    const float shift = max_lse == -kInfinity ? 0 : max_lse;
    float sum = 0;
    for (float& weight : weights_) {
      weight = std::exp(weight - shift);
      sum += weight;
    }
    lse_ = shift + std::log(sum);
    for (float& weight : weights_) weight = sum == 0 ? 0 : weight / sum;
  }

  const WeightedSumProblem& problem_;
  int64_t width_;
  std::span<float> weights_;
  float* dots_;
  float* sums_;
  std::array<int64_t, 3> coordinate_{};
  float lse_ = 0;
};

void for_each_row(const WeightedSumProblem& problem, void (RowWeightedSum::*direction)() const) {
  const TokenView& shape = problem.result.rows;
  const int64_t token_bytes =
      (std::ssize(problem.parts) + 1) * shape.shape[2] * shape.get_width() * int64_t{sizeof(float)};
  const auto tokens = [&](int64_t /*batch*/) { return Interval{0, shape.shape[1]}; };
  parallel_for_ranges(shape.shape[0], token_bytes, tokens, [&](int64_t batch, Interval range) {
    Scratch scratch;
    RowWeightedSum weighted_sum(problem, scratch);
    for (int64_t token = range.begin; token < range.end; ++token) {
      for (int64_t head = 0; head < shape.shape[2]; ++head) {
        weighted_sum.select_row(batch, token, head);
        (weighted_sum.*direction)();
      }
    }
  });
}

}  // namespace

void compute_weighted_sum(const WeightedSumProblem& problem) {
  for_each_row(problem, &RowWeightedSum::compute_forward);
}
void compute_weighted_sum_backward(const WeightedSumProblem& problem) {
  for_each_row(problem, &RowWeightedSum::compute_backward);
}

}  // namespace treadle::cpu::TREADLE_ISA
