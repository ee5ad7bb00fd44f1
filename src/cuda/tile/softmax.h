// The online softmax: each row's running max, sum and unnormalized output.
#pragma once

#include <cfloat>

#include "core/attention_problem.h"
#include "cuda/tile/mma.h"

namespace treadle::cuda {

struct OnlineSoftmaxRow {
  float max = -kInfinity;
  float sum = 0;

  // Updates the max, and returns the factor that rescales the earlier sums to it.
  TREADLE_DEVICE float update_max(float score) {
    const float before = std::exchange(max, fmaxf(max, score));
    const float factor = fast_exp(before - get_softmax_shift(max));
    sum *= factor;
    return factor;
  }
};

// Adds the sink, writes lse and stats if `writes`, and returns the factor that normalizes the output.
// The sink comes last, since a large one would push fp16 probabilities below their range.
TREADLE_DEVICE float finish_row(const AttentionProblem& problem, OnlineSoftmaxRow row, int64_t batch,
                                int64_t token, int64_t head, bool writes) {
  float factor = 1;
  if (problem.sinks) {
    const float unclamped_sink = problem.sinks.get_row().get(head);
    const float sink = unclamped_sink > FLT_MAX ? FLT_MAX : unclamped_sink;
    factor = row.update_max(sink);
    row.sum += expf(sink - get_softmax_shift(row.max));
  }
  if (std::isnan(row.sum)) row.max = row.sum;  // fmaxf ignores a NaN
  const float log_sum = row.sum == 0 ? 0 : logf(row.sum);
  if (writes && problem.lse) problem.lse.get_row(batch, token, head).set(0, row.max + log_sum);
  if (writes && problem.stats) {
    problem.stats.get_row(batch, token, head).set(0, row.max);
    problem.stats.get_row(batch, token, head).set(1, log_sum);
  }
  return row.sum == 0 ? 0 : factor * problem.dropout.kept_scale / row.sum;
}

// Up to this magnitude of a row's max, folding the scale and the max into one FMA changes a probability by
// less than 2^-14. The error grows with the max, until the exponential overflows.
constexpr float kMaxFoldedScore = 256;

template <typename Element, int Rows, int Dim>
struct SoftmaxState {
  // Probabilities are held at 2^this times their value, which uses more of fp16's range.
  static constexpr int kHeadroom = std::is_same_v<Element, Float16> ? 14 : 0;
  static constexpr float kOutputUnit = 1.0F / (1 << kHeadroom);

  template <typename T>
  using PerRow = std::array<T, Accumulator<Rows, Dim>::kOwnRows>;

  Accumulator<Rows, Dim> out;
  PerRow<OnlineSoftmaxRow> rows;  // each lane sums its own columns

  // Converts scores into probabilities relative to the new max, and returns the factors for rescale().
  // With `Folds`, the scores still lack `scale`, which is positive.
  template <bool Folds = false, int Keys>
  TREADLE_DEVICE PerRow<float> exponentiate(Accumulator<Rows, Keys>& scores, float scale = 1) {
    const auto apply_scale = [&](float score) { return Folds ? multiply_rounded(score, scale) : score; };
    PerRow<float> factors;
    PerRow<float> shifts;
    bool is_large = false;
    TREADLE_UNROLL
    for (int r = 0; r < scores.kOwnRows; ++r) {
      factors[r] = rows[r].update_max(apply_scale(find_row_max(scores, r)));
      shifts[r] = get_softmax_shift(rows[r].max);
      is_large |= fabsf(shifts[r]) > kMaxFoldedScore;
    }
    float multiplier = scale * kLog2E;
    if (!Folds || ballot(is_large) != 0) {
      scores.for_each([&](int r, int /*c*/, float& score) { score = apply_scale(score) - shifts[r]; });
      shifts = {};
      multiplier = kLog2E;
    }
    scores.for_each([&](int r, int /*c*/, float& score) {
      score = fast_exp2(fmaf(score, multiplier, kHeadroom - shifts[r] * kLog2E));
      rows[r].sum += score;
    });
    return factors;
  }

  TREADLE_DEVICE void rescale(const PerRow<float>& factors) {
    bool has_new_max = false;
    TREADLE_UNROLL
    for (const float factor : factors) has_new_max |= factor != 1;
    if (ballot(has_new_max) == 0) return;  // as for most tiles of a long sequence
    out.for_each([&](int r, int /*c*/, float& value) { value *= factors[r]; });
  }

  TREADLE_DEVICE OnlineSoftmaxRow get_row_total(int r) const {
    return {rows[r].max, sum_lanes<kRowLanes>(rows[r].sum) * kOutputUnit};
  }

  TREADLE_DEVICE void scale_row(int r, float factor) {
    TREADLE_UNROLL
    for (int c = 0; c < out.kOwnColumns; ++c) out(r, c) *= factor;
  }

 private:
  template <int Keys>
  static TREADLE_DEVICE float find_row_max(const Accumulator<Rows, Keys>& scores, int r) {
    std::array<float, 2> max = {scores(r, 0), scores(r, 1)};  // two chains, to halve their latency
    TREADLE_UNROLL
    for (int c = 2; c < scores.kOwnColumns; ++c) max[c % 2] = fmaxf(max[c % 2], scores(r, c));
    return max_lanes<kRowLanes>(fmaxf(max[0], max[1]));
  }
};

}  // namespace treadle::cuda
