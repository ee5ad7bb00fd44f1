// The validated calls of the operators on weights: quantization, linear layers and the expert layer.
#pragma once

#include <span>

#include "core/problems.h"
#include "core/quantized_elements.h"
#include "treadle/moe.h"

namespace treadle {

// One (N, K) matrix of a QuantizedTensor. A float matrix has no scales.
struct WeightMatrix {
  Matrix data;  // for MXFP4, of K / 2 bytes per row
  Matrix scales;
  int64_t block_rows = 1;  // from 1 to max(N, 1), and likewise block_columns, except that MXFP4's is 32
  int64_t block_columns = 1;

  TREADLE_HOST_DEVICE bool is_mxfp4() const { return data.dtype == DType::kUInt8; }
  TREADLE_HOST_DEVICE bool is_quantized() const { return size_of(data.dtype) == 1; }
  TREADLE_HOST_DEVICE int64_t get_row_count() const { return data.rows; }
  TREADLE_HOST_DEVICE int64_t get_column_count() const {
    return is_mxfp4() ? 2 * data.columns : data.columns;
  }

  TREADLE_HOST_DEVICE float get_scale(int64_t row, int64_t column) const {
    return read_scale(scales.get_row(row / block_rows).offset_by(column / block_columns).data, scales.dtype);
  }
  // Returns an element without its scale.
  TREADLE_HOST_DEVICE float get_unscaled(int64_t row, int64_t column) const {
    const std::byte* address = data.get_row(row).offset_by(is_mxfp4() ? column / 2 : column).data;
    if (is_mxfp4())
      return static_cast<float>(Float4{static_cast<uint8_t>(read<uint8_t>(address) >> (column % 2 * 4))});
    if (data.dtype == DType::kInt8) return static_cast<float>(read<Int8>(address));
    if (data.dtype == DType::kFloat8E4M3) return static_cast<float>(read<Float8>(address));
    return read_float(address, data.dtype);
  }
};

// Returns matrix `index` of `view`, whose first two axes are flattened.
TREADLE_HOST_DEVICE Matrix get_matrix(const View<4>& view, int64_t index) {
  if (!view) return {};
  return {view.get_row(index / view.shape[1], index % view.shape[1], 0).data,
          view.dtype,
          view.shape[2],
          view.shape[3],
          view.strides[2],
          view.strides[3]};
}

// A QuantizedTensor, as a list of matrices.
struct WeightView {
  View<4> data, scales;
  int64_t block_rows = 1;
  int64_t block_columns = 1;

  TREADLE_HOST_DEVICE int64_t count_matrices() const { return data.shape[0] * data.shape[1]; }
  TREADLE_HOST_DEVICE WeightMatrix operator[](int64_t index) const {
    return {get_matrix(data, index), get_matrix(scales, index), block_rows, block_columns};
  }
};

// quantize_tensor reads `values`, and dequantize_tensor writes them.
struct ConversionProblem {
  View<4> values;
  WeightView quantized;
};

// y = x @ transpose(weight) + bias. In the backward pass, y holds its gradient and x receives its own.
struct Projection {
  Matrix x;
  WeightMatrix weight;
  Row bias;  // absent if its data is null
  Matrix y;
};

struct LinearProblem {
  std::span<const Projection> projections;  // all with the same x
  ActivationFormat activation_format = ActivationFormat::kExact;
};

// Every Activation, as g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset), where g = min(gate, limit) and
// u = clamp(up, -limit, limit). The clamps keep a NaN, and pass the gradient at the limit itself.
struct GatedActivation {
  float alpha = 1;
  float cubic = 0;
  float up_offset = 0;
  float limit = kInfinity;
  bool is_interleaved = false;

  // For GELU: (1 + tanh(z)) / 2 = sigmoid(2 z), where z = sqrt(2 / pi) * (g + 0.044715 g^3).
  static constexpr GatedActivation get_defaults(Activation activation) {
    if (activation == Activation::kGeGlu) return {.alpha = 1.5957691216F, .cubic = 0.0713548163F};
    if (activation == Activation::kSwiGlu) return {};
    return {.alpha = 1.702F, .up_offset = 1, .limit = 7, .is_interleaved = true};
  }

  // `Value` is float or a vector of floats, and `sigmoid` a function on it.
  template <typename Value, typename Sigmoid>
  TREADLE_HOST_DEVICE Value apply(Value gate, Value up, Sigmoid sigmoid) const {
    const Value g = clamp_gate(gate);
    return g * sigmoid(get_logit(g)) * (clamp_up(up) + up_offset);
  }

  // Returns the derivatives of `apply` by gate and by up.
  template <typename Value, typename Sigmoid>
  TREADLE_HOST_DEVICE std::array<Value, 2> compute_derivatives(Value gate, Value up, Sigmoid sigmoid) const {
    const Value g = clamp_gate(gate);
    const Value s = sigmoid(get_logit(g));
    const Value slope = s + s * (1 - s) * g * (alpha + 3 * cubic * g * g);
    return {gate > limit ? Value{} : slope * (clamp_up(up) + up_offset),
            up > limit ? Value{} : (up < -limit ? Value{} : g * s)};
  }

 private:
  template <typename Value>
  TREADLE_HOST_DEVICE Value clamp_gate(Value gate) const {
    return gate > limit ? limit - Value{} : gate;
  }
  template <typename Value>
  TREADLE_HOST_DEVICE Value clamp_up(Value up) const {
    return up < -limit ? -limit - Value{} : clamp_gate(up);
  }
  template <typename Value>
  TREADLE_HOST_DEVICE Value get_logit(Value g) const {
    return cubic == 0 ? alpha * g : g * (alpha + cubic * g * g);
  }
};

// On the CPU, the expert indices have been validated. A CUDA kernel asserts them.
struct MoeProblem {
  View<2> x, out;  // `out` is absent in the backward pass
  View<2> expert_indices, expert_weights;
  WeightView gate_up_weight, down_weight;
  View<2> gate_up_bias, down_bias;
  GatedActivation activation;
  ActivationFormat activation_format = ActivationFormat::kExact;  // always kExact in the backward pass

  TREADLE_HOST_DEVICE int64_t get_intermediate_size() const { return gate_up_weight.data.shape[2] / 2; }
};

struct MoeGradientViews {
  View<2> dout, dx, dexpert_weights;
  View<3> dgate_up_weight, ddown_weight;
  View<2> dgate_up_bias, ddown_bias;
};

}  // namespace treadle
