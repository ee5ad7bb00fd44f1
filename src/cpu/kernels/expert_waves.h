// The part of the expert layer that both passes share: sorting the slots by expert, the first projection with
// its activation, and the sum over each token's slots.
//
// The experts run in waves of a few hundred rows, which bounds the intermediate matrices and keeps them in
// the cache. Each token's slots are summed in the order of their experts, so the waves change no bits.
#pragma once

#include <vector>

#include "cpu/kernels/matrix_buffer.h"
#include "cpu/kernels/projections.h"

namespace treadle::cpu::TREADLE_ISA {

struct RoutedSlot {
  int64_t expert;
  int64_t token;
  int64_t index;  // among the token's slots

  auto operator<=>(const RoutedSlot&) const = default;
};

// The rows of one expert within a wave.
struct ExpertRows {
  int64_t expert;
  Interval rows;
};

// Row i of each matrix of a wave belongs to slots[i].
struct Wave {
  std::span<const RoutedSlot> slots;
  std::vector<ExpertRows> experts;
};

class ExpertWaves {
 public:
  ExpertWaves(const MoeProblem& problem, const ComputeTraits& preferred);

  const std::vector<Wave>& get_waves() const { return waves_; }
  // Returns a matrix with room for the rows of any wave.
  MatrixBuffer allocate_rows(DType dtype, int64_t columns) const { return {dtype, max_rows_, columns}; }
  float get_expert_weight(const RoutedSlot& slot) const {
    return problem_.expert_weights.get_row(slot.token).get(slot.index);
  }

  // y = x @ transpose(weight) + bias, for the rows of each expert.
  void project(const Wave& wave, const MatrixBuffer& x, const WeightView& weight, const View<2>& bias,
               const MatrixBuffer& y) const;

  // Fills `x` with the wave's tokens, `h` with their first projection, and `activations`. The last two are
  // fp32.
  void compute_activations(const Wave& wave, const MatrixBuffer& x, const MatrixBuffer& h,
                           const MatrixBuffer& activations) const;

 private:
  const MoeProblem& problem_;
  ProjectionOptions options_;
  std::vector<RoutedSlot> slots_;
  std::vector<Wave> waves_;
  int64_t max_rows_ = 0;
};

// Copies the row of each slot's token from `tokens` to `rows`.
void gather_tokens(const Wave& wave, const View<2>& tokens, const MatrixBuffer& rows);

// The fp32 sums over the slots of each token.
class TokenSums {
 public:
  explicit TokenSums(const View<2>& out);

  // Adds each of `rows` to the sum of its token, times its entry of `weights` if that is present.
  void add_rows(const Wave& wave, const MatrixBuffer& rows, const View<2>& weights) const;
  void write_output() const;

 private:
  Matrix out_;
  MatrixBuffer sums_;
};

}  // namespace treadle::cpu::TREADLE_ISA
