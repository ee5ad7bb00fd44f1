#include "treadle/moe.h"

#include <utility>

#include "ops/quantized_tensor.h"

namespace treadle {
namespace {

GatedActivation validate_activation(const Check& check, const MoeOptions& options) {
  check.require_true(options.activation <= Activation::kSwiGluOai,
                     "activation must be kSwiGlu, kGeGlu or kSwiGluOai, but is {}",
                     std::to_underlying(options.activation));
  GatedActivation activation = GatedActivation::get_defaults(options.activation);
  if (options.limit) {
    check.require_true(*options.limit > 0, "limit must be positive, but is {}", *options.limit);
    activation.limit = *options.limit > FLT_MAX ? kInfinity : static_cast<float>(*options.limit);
  }
  if (options.alpha) {
    check.require_true(options.activation != Activation::kGeGlu,
                       "alpha is {}, but the geglu activation has no sigmoid factor", *options.alpha);
    check.require_true(std::abs(*options.alpha) <= FLT_MAX, "alpha must be finite in fp32, but is {}",
                       *options.alpha);
    activation.alpha = static_cast<float>(*options.alpha);
  }
  activation.is_interleaved = options.interleaved.value_or(activation.is_interleaved);
  return activation;
}

void validate_expert_indices(const Check& check, const View<2>& indices, int64_t expert_count) {
  if (!check.can_read_values() || indices.get_width() == 0) return;
  for (int64_t token = 0; token < indices.shape[0]; ++token) {
    for (int64_t slot = 0; slot < indices.get_width(); ++slot) {
      const int64_t index = indices.get_row(token).get_integer(slot);
      check.require_true(
          index >= -1 && index < expert_count,
          "expert_indices[{}, {}] is {}, but must be the index of one of the {} experts, or -1", token, slot,
          index, expert_count);
    }
  }
}

// Validates the arguments that both passes share. The result has no `out`, and exact activations.
MoeProblem validate_layer(const Check& check, const Tensor& x, const Routing& routing, const Experts& experts,
                          const MoeOptions& options) {
  check.require_float({"x", x}, {kAny, kAny});
  const int64_t hidden_size = x.size(1);
  check.require_integer({"expert_indices", routing.expert_indices}, {x.size(0), kAny});
  check.require_float({"expert_weights", routing.expert_weights}, Shape(routing.expert_indices));

  const WeightView gate_up_weight =
      validate_weight(check, {"gate_up_weight", "gate_up_weight.scales", experts.gate_up_weight}, x.dtype,
                      {kAny, kAny, hidden_size});
  const int64_t expert_count = experts.gate_up_weight.data.size(0);
  const int64_t gate_up_size = experts.gate_up_weight.data.size(1);
  check.require_true(gate_up_size % 2 == 0,
                     "gate_up_weight must have an even number of rows per expert, but has {}", gate_up_size);
  const WeightView down_weight =
      validate_weight(check, {"down_weight", "down_weight.scales", experts.down_weight}, x.dtype,
                      {expert_count, hidden_size, gate_up_size / 2});
  if (experts.gate_up_bias)
    check.require_float({"gate_up_bias", experts.gate_up_bias}, {expert_count, gate_up_size});
  if (experts.down_bias) check.require_float({"down_bias", experts.down_bias}, {expert_count, hidden_size});

  validate_activation_format(check, options.activation_format);
  const View<2> expert_indices(routing.expert_indices);
  validate_expert_indices(check, expert_indices, expert_count);
  return {.x = View<2>(x),
          .expert_indices = expert_indices,
          .expert_weights = View<2>(routing.expert_weights),
          .gate_up_weight = gate_up_weight,
          .down_weight = down_weight,
          .gate_up_bias = View<2>(experts.gate_up_bias),
          .down_bias = View<2>(experts.down_bias),
          .activation = validate_activation(check, options)};
}

std::array<NamedTensor, 9> list_inputs(const Tensor& x, const Routing& routing, const Experts& experts) {
  return {{{"x", x},
           {"expert_indices", routing.expert_indices},
           {"expert_weights", routing.expert_weights},
           {"gate_up_weight", experts.gate_up_weight.data},
           {"gate_up_weight.scales", experts.gate_up_weight.scales},
           {"down_weight", experts.down_weight.data},
           {"down_weight.scales", experts.down_weight.scales},
           {"gate_up_bias", experts.gate_up_bias},
           {"down_bias", experts.down_bias}}};
}

// Validates the optional output `gradient` of the validated `input`.
void validate_gradient(const Check& check, NamedTensor gradient, const Tensor& input) {
  if (!gradient.tensor) return;
  const std::string_view input_name = gradient.name.substr(1);
  check.require_true(static_cast<bool>(input), "{} requires {}", gradient.name, input_name);
  check.require_true(size_of(input.dtype) > 1, "{} requires a float {}, but that is quantized", gradient.name,
                     input_name);
  check.require_like(gradient, input);
}

}  // namespace

void apply_moe(const Tensor& x, const Routing& routing, const Experts& experts, const Tensor& out,
               const MoeOptions& options) {
  const Check check("apply_moe");
  MoeProblem problem = validate_layer(check, x, routing, experts, options);
  check.require_like({"out", out}, x);
  check.require_no_overlap(std::array{NamedTensor{"out", out}}, list_inputs(x, routing, experts));
  problem.out = View<2>(out);
  problem.activation_format = options.activation_format;
  check.run_kernel(&Kernels::apply_moe, problem);
}

void apply_moe_backward(const Tensor& x, const Routing& routing, const Experts& experts,
                        const MoeGradients& gradients, const MoeOptions& options) {
  const Check check("apply_moe_backward");
  const MoeProblem problem = validate_layer(check, x, routing, experts, options);
  const NamedTensor dout{"dout", gradients.dout};
  check.require_like(dout, x);
  const std::array<NamedTensor, 6> outputs{{{"dx", gradients.dx},
                                            {"dexpert_weights", gradients.dexpert_weights},
                                            {"dgate_up_weight", gradients.dgate_up_weight},
                                            {"ddown_weight", gradients.ddown_weight},
                                            {"dgate_up_bias", gradients.dgate_up_bias},
                                            {"ddown_bias", gradients.ddown_bias}}};
  validate_gradient(check, outputs[0], x);
  validate_gradient(check, outputs[1], routing.expert_weights);
  validate_gradient(check, outputs[2], experts.gate_up_weight.data);
  validate_gradient(check, outputs[3], experts.down_weight.data);
  validate_gradient(check, outputs[4], experts.gate_up_bias);
  validate_gradient(check, outputs[5], experts.down_bias);
  check.require_no_overlap(outputs, list_inputs(x, routing, experts));
  check.require_no_overlap(outputs, std::span(&dout, 1));
  check.run_kernel(
      &Kernels::apply_moe_backward, problem,
      MoeGradientViews{View<2>(gradients.dout), View<2>(gradients.dx), View<2>(gradients.dexpert_weights),
                       View<3>(gradients.dgate_up_weight), View<3>(gradients.ddown_weight),
                       View<2>(gradients.dgate_up_bias), View<2>(gradients.ddown_bias)});
}

}  // namespace treadle
