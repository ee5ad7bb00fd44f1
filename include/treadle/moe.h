// The fused mixture-of-experts layer. treadle/tensor.h states the rules for dtypes, outputs and errors.
//
// In shapes, T is the token count, k the slots per token, E the expert count, H the hidden size and I the
// intermediate size.
#pragma once

#include "treadle/linear.h"

namespace treadle {

enum class Activation : uint8_t {
  kSwiGlu,    // gate * sigmoid(alpha * gate) * up; by default alpha is 1, with no limit, on halves
  kGeGlu,     // gelu(gate) * up, with the tanh approximation; by default with no limit, on halves
  kSwiGluOai  // gate * sigmoid(alpha * gate) * (up + 1); by default alpha is 1.702 and limit 7, interleaved
};

struct MoeOptions {
  Activation activation = Activation::kSwiGlu;
  std::optional<double> limit;  // positive: gate is clamped to at most limit, and up to [-limit, limit]
  std::optional<double> alpha;  // finite; not for kGeGlu
  std::optional<bool>
      interleaved;  // gate and up are the even and odd rows of gate_up_weight, else its halves
  ActivationFormat activation_format = ActivationFormat::kExact;  // of the inputs of both projections
};

struct Routing {
  Tensor expert_indices;  // integer (T, k): from 0 to E - 1, or -1 to skip the slot
  Tensor expert_weights;  // float (T, k)
};

struct Experts {
  QuantizedTensor gate_up_weight;  // (E, 2I, H): quantized, or in the dtype of x
  QuantizedTensor down_weight;     // (E, H, I), likewise
  Tensor gate_up_bias;             // optional, float (E, 2I)
  Tensor down_bias;                // optional, float (E, H)
};

// Computes out[t] = the sum over j of expert_weights[t, j] * (down_weight[e] @ activation(h) + down_bias[e]),
// where e = expert_indices[t, j] and h = gate_up_weight[e] @ x[t] + gate_up_bias[e]. x and out are (T, H), in
// one float dtype.
//
// Example:
//   const float x = 1, weight = 0.5, gate_up[] = {0, 0, 20, 3}, down[] = {0, 2};
//   const int32_t index = 1;
//   float out;
//   const auto view = [](const float* data) { return Tensor(data, DType::kFloat32, {1, 1}); };
//   const Experts experts{{Tensor(gate_up, DType::kFloat32, {2, 2, 1})},
//                         {Tensor(down, DType::kFloat32, {2, 1, 1})}};
//   apply_moe(view(&x), {Tensor(&index, DType::kInt32, {1, 1}), view(&weight)}, experts, view(&out));
//   assert(std::abs(out - 60) < 1e-4);
TREADLE_API void apply_moe(const Tensor& x, const Routing& routing, const Experts& experts, const Tensor& out,
                           const MoeOptions& options = {});

// The input and the outputs of a backward pass. Each has the dtype and shape of the tensor that it is the
// gradient of. Every output is optional, and is overwritten.
struct MoeGradients {
  Tensor dout;  // input
  Tensor dx;
  Tensor dexpert_weights;  // zero for a skipped slot
  Tensor dgate_up_weight;  // requires a float weight, as does ddown_weight
  Tensor ddown_weight;
  Tensor dgate_up_bias;
  Tensor ddown_bias;
};

// Computes the gradients of `apply_moe`, and recomputes h to do so. The gradients pass straight through the
// rounding of ActivationFormat::kInt8: they are those of the layer with exact activations.
TREADLE_API void apply_moe_backward(const Tensor& x, const Routing& routing, const Experts& experts,
                                    const MoeGradients& gradients, const MoeOptions& options = {});

}  // namespace treadle
