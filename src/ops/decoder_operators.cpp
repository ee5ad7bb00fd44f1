#include "ops/decoder_operators.h"

#include "core/decoder_problems.h"
#include "ops/check.h"
#include "ops/overlap.h"

namespace treadle {

void apply_rms_norm(const Tensor& x, const RmsNorm& norm, const Tensor& out,
                    const ResidualAddition& residual) {
  const Check check("apply_rms_norm");
  const auto& [addend, sum] = residual;
  check.require_float({"x", x}, {kAny, kAny, kAny});
  check.require_float({"weight", norm.weight}, {x.size(-1)});
  check.require_true(norm.epsilon >= 0, "epsilon must be at least 0, but is {}", norm.epsilon);
  check.require_like({"out", out}, x);
  if (addend || sum) {
    check.require_like({"addend", addend}, x);
    check.require_like({"sum", sum}, x);
  }
  const Tensor absent;
  const bool is_in_place = is_same_view(x, out) || is_same_view(sum, x);
  check.require_no_overlap({{"out", out}, {"sum", sum}},
                           {{"x", is_in_place ? absent : x}, {"addend", addend}, {"weight", norm.weight}});
  check.run_kernel(&Kernels::apply_rms_norm,
                   NormProblem{View<3>(x), View<3>(addend), View<3>(sum), View<1>(norm.weight), View<3>(out),
                               static_cast<float>(norm.epsilon)});
}

void apply_gated_activation(const Tensor& gate, const Tensor& up, const Tensor& out, Activation activation) {
  const Check check("apply_gated_activation");
  check.require_float({"gate", gate}, {kAny, kAny});
  check.require_like({"up", up}, gate);
  check.require_like({"out", out}, gate);
  const Tensor absent;
  check.require_no_overlap({{"out", out}}, {{"gate", is_same_view(gate, out) ? absent : gate}, {"up", up}});
  check.run_kernel(
      &Kernels::apply_gated_activation,
      ActivationProblem{View<2>(gate), View<2>(up), View<2>(out), GatedActivation::get_defaults(activation)});
}

void select_experts(const Tensor& logits, const Routing& routing, bool normalizes_selected) {
  const Check check("select_experts");
  const auto& [indices, weights] = routing;
  check.require_tensor({"logits", logits}, DType::kFloat32, {kAny, kAny});
  check.require_tensor({"expert_indices", indices}, DType::kInt32, {logits.size(0), kAny});
  check.require_tensor({"expert_weights", weights}, DType::kFloat32, Shape(indices));
  check.require_true(indices.size(1) >= 1 && indices.size(1) <= logits.size(1),
                     "expert_indices must have from 1 to {} slots per token, but has {}", logits.size(1),
                     indices.size(1));
  check.require_no_overlap({{"expert_indices", indices}, {"expert_weights", weights}}, {{"logits", logits}});
  check.run_kernel(&Kernels::select_experts,
                   RoutingProblem{View<2>(logits), View<2>(indices), View<2>(weights), normalizes_selected});
}

}  // namespace treadle
