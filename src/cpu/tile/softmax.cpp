#include "cpu/tile/softmax.h"

#include <cfloat>

#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

Floats find_column_max(ScoreColumn column, Floats start) {
  std::array<Floats, 4> maxima = {start, start, start, start};
  int64_t line = 0;
  for (; line + 4 <= column.lines; line += 4) {
    TREADLE_UNROLL
    for (int i = 0; i < 4; ++i) maxima[i] = max(maxima[i], load(column.data + (line + i) * column.stride));
  }
  for (; line < column.lines; ++line) maxima[0] = max(maxima[0], load(column.data + line * column.stride));
  return max(max(maxima[0], maxima[1]), max(maxima[2], maxima[3]));
}

float compute_root_mean(const float* squares, int64_t count) {
  const float weight = 1 / static_cast<float>(count);
  Floats mean{};
  for (int64_t i = 0; i < count; i += kLanes)
    mean += get_lane_indices() < static_cast<int32_t>(count - i) ? weight * load(squares + i) : Floats{};
  return std::sqrt(reduce_sum(mean)[0]);
}

}  // namespace

void SoftmaxState::initialize(const View<1>& sinks) {
  const int64_t line = query_tile_->get_line_width();
  fill(max_, line, -kInfinity);
  fill(sum_, line, 0);
  for (int64_t lane = 0; sinks && lane < line; ++lane) {
    max_[lane] = std::min(sinks.get_row().get(query_tile_->head[lane]), FLT_MAX);
    sum_[lane] = max_[lane] == -kInfinity ? 0 : 1;
  }
  std::copy_n(sum_, line, rounded_sum_);
  fill(error_variance_, line, 0);
  fill(error_bias_, line, 0);
  fill(out_, query_tile_->rows * stride_, 0);
}

PerLane<float> SoftmaxState::update_statistics(const ScoreTile& scores, const PackedB& values,
                                               const DropoutKeepMask& dropout, float* words,
                                               float* quantization_scales) {
  const QueryTile& query_tile = *query_tile_;
  const float value_norm =
      values.k_squared_norms != nullptr ? compute_root_mean(values.k_squared_norms, scores.keys.size()) : 0;
  PerLane<float> rescales;
  for (int64_t lane = 0; lane < query_tile.get_line_width(); lane += kLanes) {
    const ScoreColumn column{scores.data + lane, query_tile.get_line_width(),
                             round_up(scores.count_lines(), kKeyAlignment)};
    const Floats old_max = load(max_ + lane);
    const Floats new_max = reduce_max(find_column_max(column, old_max), query_tile.lanes);
    const Floats shift = get_softmax_shift(new_max);
    const Floats rescale = exp(old_max - shift);
    const auto compute_column = [&](const ColumnDropout* column_dropout) {
      return values.compute->attention.compute_probabilities(
          column, shift, {values, words + lane, quantization_scales + lane, scores.keys.size()},
          column_dropout);
    };
    ProbabilitySums sums;
    if (dropout) {
      const ColumnDropout column_dropout = dropout.get_column(scores, lane);
      sums = compute_column(&column_dropout);
    } else {
      sums = compute_column(nullptr);
    }
    store(max_ + lane, new_max);
    store(sum_ + lane, load(sum_ + lane) * rescale + reduce_sum(sums.exact, query_tile.lanes));
    store(rounded_sum_ + lane,
          load(rounded_sum_ + lane) * rescale + reduce_sum(sums.rounded, query_tile.lanes));
    store(error_variance_ + lane, load(error_variance_ + lane) * rescale * rescale + sums.error_variance);
    store(error_bias_ + lane, load(error_bias_ + lane) * rescale + (sums.rounded - sums.exact) * value_norm);
    store(&rescales[lane], rescale);
  }
  return rescales;
}

void SoftmaxState::update_without_values(const ScoreTile& scores, const DropoutKeepMask& dropout) {
  const PerLane<float> rescales =
      update_statistics(scores, {.compute = &get_fallback_compute()}, dropout, scores.data, scores.data);
  for (int64_t row = 0; row < query_tile_->rows; ++row) {
    for (int64_t i = row * stride_; i < (row + 1) * stride_; i += kLanes)
      store(out_ + i, load(out_ + i) * rescales[row]);
  }
}

void SoftmaxState::update(const ScoreTile& scores, const PackedB& values, const DropoutKeepMask& dropout,
                          float* words, PrefetchList prefetch) {
  const QueryTile& query_tile = *query_tile_;
  PerLane<float> quantization_scales;
  const PerLane<float> rescales =
      update_statistics(scores, values, dropout, words, quantization_scales.data());
  OperandA probabilities = view_transposed_a(values.compute->elements_per_word == 1 ? scores.data : words,
                                             query_tile.rows, query_tile.lanes);
  probabilities.quantization_scales = quantization_scales.data();
  run_gemm(probabilities, values, Accumulator::accumulate(out_, stride_, rescales.data()), prefetch);
}

void SoftmaxState::merge(const SoftmaxState& other) {
  PerLane<float> own_weights;
  PerLane<float> other_weights;
  for (int64_t lane = 0; lane < query_tile_->get_line_width(); lane += kLanes) {
    const Floats new_max = TREADLE_ISA::max(load(max_ + lane), load(other.max_ + lane));
    const Floats own_weight = exp(load(max_ + lane) - get_softmax_shift(new_max));
    const Floats other_weight = exp(load(other.max_ + lane) - get_softmax_shift(new_max));
    store(max_ + lane, new_max);
    store(sum_ + lane, load(sum_ + lane) * own_weight + load(other.sum_ + lane) * other_weight);
    store(rounded_sum_ + lane,
          load(rounded_sum_ + lane) * own_weight + load(other.rounded_sum_ + lane) * other_weight);
    store(error_variance_ + lane, load(error_variance_ + lane) * own_weight * own_weight +
                                      load(other.error_variance_ + lane) * other_weight * other_weight);
    store(error_bias_ + lane,
          load(error_bias_ + lane) * own_weight + load(other.error_bias_ + lane) * other_weight);
    store(&own_weights[lane], own_weight);
    store(&other_weights[lane], other_weight);
  }
  for (int64_t row = 0; row < query_tile_->rows; ++row) {
    for (int64_t i = row * stride_; i < (row + 1) * stride_; i += kLanes) {
      store(out_ + i, load(out_ + i) * own_weights[row] + load(other.out_ + i) * other_weights[row]);
    }
  }
}

// The output's error is sqrt(1 + error_variance / |out|^2) times that of its own rounding, and may be at most
// twice it. For independent values the ratio is 1. A row that copies a single value has no rounding error of
// its own, so with inexact values such rows must not dominate the output.
bool SoftmaxState::exceeds_error_tolerance(bool has_exact_values) const {
  constexpr float kMaxCopiedFraction = 0.9F;

  constexpr float kMinSquaredNorm = 1e-36F;
  const QueryTile& query_tile = *query_tile_;
  Floats ratios{};
  Floats copied_excess{};
  for (int64_t first = 0; first < query_tile.rows; first += kLanes) {
    const int64_t rows = std::min<int64_t>(kLanes, query_tile.rows - first);
    const Floats squares = reduce_vectors([&](int row) {
      Floats sum{};
      for (int64_t i = 0; row < rows && i < stride_; i += kLanes) {
        const Floats value = load(out_ + (first + row) * stride_ + i);
        sum += value * value;
      }
      return sum;
    });
    const Ints has_visible_keys =
        load_as<Ints>(&query_tile.first_key[first]) < load_as<Ints>(&query_tile.end_key[first]);
    const Floats error_bias = load(error_bias_ + first) / kBFloat16Error;
    // For random errors, error_bias^2 is about random_variance. The excess is systematic, and multiplies the
    // distance of a value from the output, which may exceed the value's norm.
    const Floats random_variance = load(error_variance_ + first);
    const Floats error_variance =
        TREADLE_ISA::max(1.5F * (error_bias * error_bias - 2 * random_variance), random_variance);
    const Floats ratio = squares < kMinSquaredNorm ? splat(kInfinity) : error_variance / squares;
    const Floats sum = load(sum_ + first);
    const Ints is_counted = has_visible_keys & (get_lane_indices() < static_cast<int32_t>(rows));
    ratios += is_counted != 0 ? ratio : Floats{};
    copied_excess += is_counted != 0
                         ? squares / (sum * sum) * ((sum < 1.001F ? splat(1) : Floats{}) - kMaxCopiedFraction)
                         : Floats{};
  }
  const bool is_within_tolerance =
      reduce_sum(ratios)[0] <= kMaxErrorVariance * static_cast<float>(query_tile.rows);
  return !is_within_tolerance || (!has_exact_values && reduce_sum(copied_excess)[0] > 0);
}

void SoftmaxState::write_output(const AttentionProblem& problem, const Sequence& sequence) {
  const QueryTile& query_tile = *query_tile_;
  PerLane<int64_t> offsets;
  PerLane<float> scales;
  for (int64_t lane = 0; lane < query_tile.get_line_width(); lane += kLanes) {
    const Floats rounded_sum = load(rounded_sum_ + lane);
    store(&scales[lane], rounded_sum == 0 ? Floats{} : problem.dropout.kept_scale / rounded_sum);
  }
  if (problem.out)
    store_rows(out_, stride_, scales.data(), query_tile.get_rows(problem.out, sequence, offsets));
  if (problem.residual)
    store_residuals(out_, stride_, scales.data(), query_tile.get_rows(problem.residual, sequence, offsets));
  if (!problem.lse && !problem.stats) return;
  for (int64_t row = 0; row < query_tile.rows; ++row) {
    const float log_sum = sum_[row] == 0 ? 0 : std::log(sum_[row]);
    const int64_t token = sequence.queries.start + query_tile.query[row];
    if (problem.lse)
      problem.lse.get_row(sequence.batch, token, query_tile.head[row]).set(0, max_[row] + log_sum);
    if (!problem.stats) continue;
    const Row stats = problem.stats.get_row(sequence.batch, token, query_tile.head[row]);
    stats.set(0, max_[row]);
    stats.set(1, log_sum);
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
