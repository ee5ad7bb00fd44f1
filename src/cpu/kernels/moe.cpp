// The forward and backward passes of the expert layer.

#include "cpu/kernels/expert_waves.h"
#include "cpu/kernels/gated_activation.h"
#include "cpu/kernels/kernels.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The operands of the backward GEMMs have the dtype of x, as they would in an unfused layer.
class MoeBackward {
 public:
  MoeBackward(const MoeProblem& problem, const MoeGradientViews& gradients, const ComputeTraits& preferred)
      : problem_(problem), gradients_(gradients), preferred_(preferred), waves_(problem, preferred) {}

  void run() {
    std::optional<TokenSums> dx;
    if (gradients_.dx) dx.emplace(gradients_.dx);
    clear_unwritten_gradients();
    for (const Wave& wave : waves_.get_waves()) {
      waves_.compute_activations(wave, x_, h_, activations_);
      gather_tokens(wave, gradients_.dout, dy_);
      multiply_by_weights(wave, dy_, problem_.down_weight, dactivations_);
      parallel_for_rows(std::ssize(wave.slots), 4 * intermediate_size_,
                        [&](int64_t row) { compute_row_gradients(wave.slots[row], row); });
      std::vector<BatchedGemm> gemms;
      for (const ExpertRows& expert_rows : wave.experts) add_parameter_gemms(expert_rows, gemms);
      run_gemms(gemms, preferred_);
      if (!dx) continue;
      multiply_by_weights(wave, dh_, problem_.gate_up_weight, x_);
      dx->add_rows(wave, x_, {});
    }
    if (dx) dx->write_output();
  }

 private:
  // Zeros the gradients of skipped slots, and of the experts without slots.
  void clear_unwritten_gradients() const {
    const View<2>& dweights = gradients_.dexpert_weights;
    for (int64_t token = 0; token < dweights.shape[0]; ++token) {
      for (int64_t index = 0; index < dweights.shape[1]; ++index) dweights.get_row(token).set(index, 0);
    }
    std::vector<bool> has_slots(problem_.gate_up_weight.count_matrices());
    for (const Wave& wave : waves_.get_waves()) {
      for (const ExpertRows& expert_rows : wave.experts) has_slots[expert_rows.expert] = true;
    }
    std::vector<BatchedGemm> gemms;
    for (int64_t expert = 0; expert < std::ssize(has_slots); ++expert) {
      if (!has_slots[expert]) add_parameter_gemms({expert, {}}, gemms);
    }
    run_gemms(gemms, preferred_);
  }

  // dx = dy @ weight, for the rows of each expert.
  void multiply_by_weights(const Wave& wave, const MatrixBuffer& dy, const WeightView& weight,
                           const MatrixBuffer& dx) const {
    for (const auto& [expert, rows] : wave.experts)
      linear_backward({dx.get_block(rows), weight[expert], {}, dy.get_block(rows)}, preferred_);
  }

  // `dy_` and `dactivations_` lack the slot's weight. This applies it to their partners in each GEMM.
  void compute_row_gradients(const RoutedSlot& slot, int64_t row) const {
    const GatedActivation& activation = problem_.activation;
    const float weight = waves_.get_expert_weight(slot);
    if (gradients_.dexpert_weights) {
      float gradient = dot_rows(dactivations_.get_row(row), activations_.get_row(row), intermediate_size_);
      if (problem_.down_bias)
        gradient += dot_rows(dy_.get_row(row), problem_.down_bias.get_row(slot.expert), hidden_size_);
      gradients_.dexpert_weights.get_row(slot.token).set(slot.index, gradient);
    }
    compute_gated_activation_gradients(
        activation, split_gate_up(activation, h_.get_row(row), intermediate_size_), intermediate_size_,
        dactivations_.get_row(row), weight, split_gate_up(activation, dh_.get_row(row), intermediate_size_));
    store_row(activations_.get_floats(row), intermediate_size_, weight, weighted_activations_.get_row(row));
    bias_inputs_.get_row(row).set(0, 1);
    bias_inputs_.get_row(row).set(1, weight);
  }

  // A bias is a weight whose input is one column of `bias_inputs_`.
  void add_parameter_gemms(const ExpertRows& expert_rows, std::vector<BatchedGemm>& gemms) const {
    const auto [expert, rows] = expert_rows;
    const auto add_weight_gemm = [&](const View<3>& dweight, const MatrixBuffer& dy, const MatrixBuffer& x) {
      if (dweight)
        gemms.push_back(
            {dy.get_block(rows).transposed(), x.get_block(rows), {}, Matrix::from_view(dweight, expert)});
    };
    const auto add_bias_gemm = [&](const View<2>& dbias, const MatrixBuffer& dy, int64_t column) {
      if (!dbias) return;
      gemms.push_back({bias_inputs_.get_matrix().get_block(rows, {column, column + 1}).transposed(),
                       dy.get_block(rows),
                       {},
                       Matrix::from_view(dbias).get_block({expert, expert + 1})});
    };
    add_weight_gemm(gradients_.dgate_up_weight, dh_, x_);
    add_weight_gemm(gradients_.ddown_weight, dy_, weighted_activations_);
    add_bias_gemm(gradients_.dgate_up_bias, dh_, 0);
    add_bias_gemm(gradients_.ddown_bias, dy_, 1);
  }

  const MoeProblem& problem_;
  const MoeGradientViews& gradients_;
  const ComputeTraits& preferred_;
  ExpertWaves waves_;
  DType dtype_ = problem_.x.dtype;
  int64_t hidden_size_ = problem_.x.get_width();
  int64_t intermediate_size_ = problem_.get_intermediate_size();
  MatrixBuffer x_ = waves_.allocate_rows(dtype_, hidden_size_);  // and then its gradient
  MatrixBuffer h_ = waves_.allocate_rows(DType::kFloat32, 2 * intermediate_size_);
  MatrixBuffer activations_ = waves_.allocate_rows(DType::kFloat32, intermediate_size_);
  MatrixBuffer weighted_activations_ = waves_.allocate_rows(dtype_, intermediate_size_);
  MatrixBuffer bias_inputs_ = waves_.allocate_rows(DType::kFloat32, 2);
  MatrixBuffer dy_ = waves_.allocate_rows(dtype_, hidden_size_);
  MatrixBuffer dactivations_ = waves_.allocate_rows(dtype_, intermediate_size_);
  MatrixBuffer dh_ = waves_.allocate_rows(dtype_, 2 * intermediate_size_);
};

}  // namespace

void apply_moe(const MoeProblem& problem, const ComputeTraits& preferred) {
  const ExpertWaves waves(problem, preferred);
  const MatrixBuffer x = waves.allocate_rows(problem.x.dtype, problem.x.get_width());
  const MatrixBuffer h = waves.allocate_rows(DType::kFloat32, 2 * problem.get_intermediate_size());
  const MatrixBuffer activations = waves.allocate_rows(DType::kFloat32, problem.get_intermediate_size());
  const MatrixBuffer y = waves.allocate_rows(DType::kFloat32, problem.x.get_width());
  const TokenSums out(problem.out);
  for (const Wave& wave : waves.get_waves()) {
    waves.compute_activations(wave, x, h, activations);
    waves.project(wave, activations, problem.down_weight, problem.down_bias, y);
    out.add_rows(wave, y, problem.expert_weights);
  }
  out.write_output();
}

void apply_moe_backward(const MoeProblem& problem, const MoeGradientViews& gradients,
                        const ComputeTraits& preferred) {
  MoeBackward(problem, gradients, preferred).run();
}

}  // namespace treadle::cpu::TREADLE_ISA
