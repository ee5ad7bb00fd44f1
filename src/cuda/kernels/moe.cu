// The expert layer and its gradients, as grouped GEMMs over the slots in sorted order.

#include "cuda/kernels/groups.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/moe_routing.h"
#include "cuda/kernels/token_kernel.h"
#include "cuda/tile/gated_activation.h"

namespace treadle::cuda {
namespace {

// Returns the element of a (T, k) tensor for a sorted row.
TREADLE_DEVICE Row get_slot_element(const View<2>& view, const SlotOrder& order, int64_t row) {
  const int64_t token = order.row_tokens[row];
  return view.get_row(token).offset_by(order.row_slots[row] - token * view.get_width());
}

// Copies each row's token, times the weight of its slot if there are `weights`.
struct GatherTokens {
  View<2> tokens, weights;
  SlotOrder order;
  Matrix out;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t row = coordinate.token;
    const Pack pack = load_pack(tokens.get_row(order.row_tokens[row]), coordinate.first, out.columns);
    store_pack(out.get_row(row), coordinate.first, out.columns,
               scale_pack(pack, weights ? get_slot_element(weights, order, row).get(0) : 1));
  }
};

// A warp for each row. `dactivations` is dout @ down_weight, without the slot's weight.
struct ActivationBackward {
  static constexpr int kMaxThreads = 128;
  static constexpr int kRows = kMaxThreads / kWarpLanes;

  MoeProblem problem;
  MoeGradientViews gradients;
  SlotOrder order;
  Matrix gate_up, dactivations;
  Matrix dgate_up, activations;  // outputs, written unless their data is null

  TREADLE_DEVICE void operator()() const {
    const int64_t row = int64_t{get_block_index()} * kRows + get_warp_index();
    if (row >= gate_up.rows) return;
    const int64_t expert = order.row_experts[row];
    float dweight = 0;
    if (expert < problem.gate_up_weight.count_matrices()) {
      dweight = backpropagate_row(row);
      if (gradients.dexpert_weights && problem.down_bias)
        dweight += compute_partial_dot<kWarpLanes>(gradients.dout.get_row(order.row_tokens[row]),
                                                   problem.down_bias.get_row(expert), problem.x.get_width());
    }
    dweight = sum_lanes<kWarpLanes>(dweight);
    if (gradients.dexpert_weights && get_lane_index() == 0)
      get_slot_element(gradients.dexpert_weights, order, row).set(0, dweight);
  }

  // Returns this lane's part of the dot product of the activations and their gradients.
  TREADLE_DEVICE float backpropagate_row(int64_t row) const {
    const GatedActivation& activation = problem.activation;
    const int64_t width = dactivations.columns;
    const float weight = get_slot_element(problem.expert_weights, order, row).get(0);
    float dot = 0;
    for (int64_t first = get_lane_index() * kPackFloats; first < width; first += kWarpLanes * kPackFloats) {
      const GateUpPacks inputs =
          GateUpPacks::load(gate_up.get_row(row), first, width, activation.is_interleaved);
      const Pack values = inputs.apply(activation);
      const Pack dvalues = load_pack(dactivations.get_row(row), first, width);
      GateUpPacks dinputs;
      TREADLE_UNROLL
      for (int i = 0; i < kPackFloats; ++i) {
        const auto [by_gate, by_up] =
            activation.compute_derivatives(inputs.gate[i], inputs.up[i], FastSigmoid{});
        dinputs.gate[i] = weight * dvalues[i] * by_gate;
        dinputs.up[i] = weight * dvalues[i] * by_up;
        dot += values[i] * dvalues[i];
      }
      if (dgate_up.data != nullptr)
        dinputs.store(dgate_up.get_row(row), first, width, activation.is_interleaved);
      if (activations.data != nullptr) store_pack(activations.get_row(row), first, width, values);
    }
    return dot;
  }
};

ScratchMatrix gather_tokens(const SortedSlots& slots, const View<2>& tokens, const View<2>& weights) {
  ScratchMatrix rows(tokens.dtype, slots.get_row_count(), tokens.get_width());
  for_each_pack(merge_groups(slots.get_groups()), 1, tokens.get_width(),
                GatherTokens{tokens, weights, slots.get_order(), rows.matrix});
  return rows;
}

// dweight = transpose(dy) @ x, for each expert.
void compute_weight_gradient(const SortedSlots& slots, const Matrix& dy, const Matrix& x,
                             const View<3>& dweight) {
  run_grouped_weight_grad({{slots.get_groups().count}, make_view<3>(dy), make_view<3>(x), {}, dweight},
                          slots.get_groups());
}

// The sum of the skipped slots' rows, which are unset, is discarded.
void compute_bias_gradient(const SortedSlots& slots, const Matrix& dy, const View<2>& dbias) {
  const RowGroups groups = slots.get_covering_groups();
  const ScratchMatrix sums(DType::kFloat32, groups.count, dy.columns);
  grouped_bias_add_grad({.groups = groups, .y = make_view<3>(dy), .bias = make_view<2>(sums.matrix)});
  convert(sums.tensor.view.transposed(1, 2), 1, prepend_unit_axes<4>(dbias).transposed(1, 2));
}

// Writes dexpert_weights, and those of `dgate_up` and `activations` that are allocated.
void backpropagate_activation(const MoeProblem& problem, const MoeGradientViews& gradients,
                              const SortedSlots& slots, const Matrix& dgate_up, const Matrix& activations) {
  const int64_t width = problem.get_intermediate_size();
  const ScratchMatrix gate_up = slots.allocate_results(problem.gate_up_weight, 2 * width);
  run_weight_gemm(
      slots.make_gathering_gemm(problem.x, problem.gate_up_weight, problem.gate_up_bias, gate_up.matrix));
  const ScratchMatrix dactivations = slots.allocate_results(problem.down_weight, width);
  WeightGemm gemm = slots.make_gathering_gemm(gradients.dout, problem.down_weight, {}, dactivations.matrix);
  gemm.is_backward = true;
  run_weight_gemm(gemm);
  launch(ActivationBackward{problem, gradients, slots.get_order(), gate_up.matrix, dactivations.matrix,
                            dgate_up, activations},
         ceil_div(slots.get_row_count(), ActivationBackward::kRows), ActivationBackward::kMaxThreads);
}

}  // namespace

void apply_moe(const MoeProblem& problem) {
  const SortedSlots slots(problem);
  // An error of 16-bit size in the first projection would change the int8 rounding of its result.
  const bool is_exact = problem.activation_format == ActivationFormat::kExact;
  const ScratchMatrix activations(is_exact ? problem.x.dtype : DType::kFloat32, slots.get_row_count(),
                                  problem.get_intermediate_size());
  WeightGemm gate_up =
      slots.make_gathering_gemm(problem.x, problem.gate_up_weight, problem.gate_up_bias, activations.matrix);
  gate_up.operand_dtype = activations.matrix.dtype;
  gate_up.is_gated = true;
  gate_up.activation = problem.activation;
  gate_up.activation_format = problem.activation_format;
  run_weight_gemm(gate_up);

  const ScratchMatrix results = slots.allocate_results(problem.down_weight, problem.x.get_width());
  WeightGemm down =
      slots.make_gemm(activations.matrix, problem.down_weight, problem.down_bias, results.matrix);
  down.activation_format = problem.activation_format;
  run_weight_gemm(down);
  slots.sum_slots(results, problem.expert_weights, problem.out);
}

void apply_moe_backward(const MoeProblem& problem, const MoeGradientViews& gradients) {
  const SortedSlots slots(problem);
  const auto allocate_if = [&](bool is_needed, int64_t column_count) {
    return is_needed ? ScratchMatrix(problem.x.dtype, slots.get_row_count(), column_count) : ScratchMatrix();
  };
  const bool needs_dgate_up = gradients.dx || gradients.dgate_up_weight || gradients.dgate_up_bias;
  const ScratchMatrix dgate_up = allocate_if(needs_dgate_up, 2 * problem.get_intermediate_size());
  const ScratchMatrix activations =
      allocate_if(gradients.ddown_weight.present, problem.get_intermediate_size());
  if (needs_dgate_up || gradients.ddown_weight || gradients.dexpert_weights)
    backpropagate_activation(problem, gradients, slots, dgate_up.matrix, activations.matrix);

  if (gradients.ddown_weight || gradients.ddown_bias) {
    const ScratchMatrix dresults = gather_tokens(slots, gradients.dout, problem.expert_weights);
    if (gradients.ddown_weight)
      compute_weight_gradient(slots, dresults.matrix, activations.matrix, gradients.ddown_weight);
    if (gradients.ddown_bias) compute_bias_gradient(slots, dresults.matrix, gradients.ddown_bias);
  }
  if (gradients.dgate_up_weight)
    compute_weight_gradient(slots, dgate_up.matrix, gather_tokens(slots, problem.x, {}).matrix,
                            gradients.dgate_up_weight);
  if (gradients.dgate_up_bias) compute_bias_gradient(slots, dgate_up.matrix, gradients.dgate_up_bias);
  if (gradients.dx) {
    const ScratchMatrix drows = slots.allocate_results(problem.gate_up_weight, problem.x.get_width());
    WeightGemm gemm = slots.make_gemm(dgate_up.matrix, problem.gate_up_weight, {}, drows.matrix);
    gemm.is_backward = true;
    run_weight_gemm(gemm);
    slots.sum_slots(drows, {}, gradients.dx);
  }
}

}  // namespace treadle::cuda
