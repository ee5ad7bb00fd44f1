#include "cpu/kernels/expert_waves.h"

#include "cpu/compute/int16_error_estimate.h"
#include "cpu/kernels/gated_activation.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// A wave ends at the first expert that takes it past this many rows.
int64_t get_min_wave_rows() { return std::max(192, 32 * get_max_threads()); }

// The errors of the two projections add in quadrature, and the activation, a product, amplifies the first
// by 1.4.
constexpr float kErrorShare = 0.6F;

std::vector<RoutedSlot> sort_slots(const View<2>& expert_indices) {
  std::vector<RoutedSlot> slots;
  slots.reserve(expert_indices.shape[0] * expert_indices.shape[1]);
  for (int64_t token = 0; token < expert_indices.shape[0]; ++token) {
    for (int64_t index = 0; index < expert_indices.shape[1]; ++index) {
      const int64_t expert = expert_indices.get_row(token).get_integer(index);
      if (expert >= 0) slots.push_back({expert, token, index});
    }
  }
  std::ranges::sort(slots);
  return slots;
}

}  // namespace

ExpertWaves::ExpertWaves(const MoeProblem& problem, const ComputeTraits& preferred)
    : problem_(problem),
      options_{preferred, problem.activation_format,
               problem.x.dtype == DType::kBFloat16 ? kErrorShare * kMaxRelativeError : 0},
      slots_(sort_slots(problem.expert_indices)) {
  for (auto first = slots_.begin(); first != slots_.end();) {
    const auto end = std::ranges::upper_bound(first, slots_.end(), first->expert, {}, &RoutedSlot::expert);
    if (waves_.empty() || std::ssize(waves_.back().slots) >= get_min_wave_rows())
      waves_.push_back({{first, first}});
    Wave& wave = waves_.back();
    const Interval rows{std::ssize(wave.slots), std::ssize(wave.slots) + (end - first)};
    wave.experts.push_back({first->expert, rows});
    wave.slots = {wave.slots.data(), static_cast<size_t>(rows.end)};
    max_rows_ = std::max(max_rows_, rows.end);
    first = end;
  }
}

void ExpertWaves::project(const Wave& wave, const MatrixBuffer& x, const WeightView& weight,
                          const View<2>& bias, const MatrixBuffer& y) const {
  std::vector<Projection> projections;
  projections.reserve(wave.experts.size());
  for (const auto& [expert, rows] : wave.experts)
    projections.push_back(
        {x.get_block(rows), weight[expert], bias ? bias.get_row(expert) : Row{}, y.get_block(rows)});
  run_projections(projections, options_);
}

void ExpertWaves::compute_activations(const Wave& wave, const MatrixBuffer& x, const MatrixBuffer& h,
                                      const MatrixBuffer& activations) const {
  gather_tokens(wave, problem_.x, x);
  project(wave, x, problem_.gate_up_weight, problem_.gate_up_bias, h);
  const int64_t width = problem_.get_intermediate_size();
  parallel_for_rows(std::ssize(wave.slots), 2 * width, [&](int64_t row) {
    apply_gated_activation(problem_.activation, split_gate_up(problem_.activation, h.get_row(row), width),
                           width, activations.get_row(row));
  });
}

void gather_tokens(const Wave& wave, const View<2>& tokens, const MatrixBuffer& rows) {
  parallel_for_rows(std::ssize(wave.slots), tokens.get_width(), [&](int64_t row) {
    copy_row(tokens.get_row(wave.slots[row].token), tokens.get_width(), rows.get_row(row));
  });
}

TokenSums::TokenSums(const View<2>& out)
    : out_(Matrix::from_view(out)), sums_(DType::kFloat32, out_.rows, out_.columns) {
  parallel_for_rows(out_.rows, out_.columns,
                    [&](int64_t token) { fill(sums_.get_floats(token), out_.columns, 0); });
}

// The threads partition the tokens, since several slots may add to one.
void TokenSums::add_rows(const Wave& wave, const MatrixBuffer& rows, const View<2>& weights) const {
  const int64_t part_count = get_max_threads();
  parallel_for(part_count, 2 * std::ssize(wave.slots) * out_.columns * kWordBytes, [&](int64_t part) {
    const Interval tokens = Interval{0, out_.rows}.get_tile(part, ceil_div(out_.rows, part_count));
    for (int64_t row = 0; row < std::ssize(wave.slots); ++row) {
      const RoutedSlot& slot = wave.slots[row];
      if (!tokens.contains(slot.token)) continue;
      add_row(rows.get_row(row), out_.columns, weights ? weights.get_row(slot.token).get(slot.index) : 1,
              sums_.get_floats(slot.token));
    }
  });
}

void TokenSums::write_output() const {
  parallel_for_rows(out_.rows, out_.columns, [&](int64_t token) {
    store_row(sums_.get_floats(token), out_.columns, 1, out_.get_row(token));
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
