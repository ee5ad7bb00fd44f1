// Quantization, linear layers and the expert layer, against scalar definitions in fp64.

#include <format>
#include <numeric>

#include "weights.h"

namespace treadle::test {
namespace {

using Values = std::vector<double>;
using WeightOperators = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(, WeightOperators, list_isas_and_dtypes());

// Returns a width of at least `width` that `format` supports.
int64_t select_width(const WeightFormat& format, int64_t width) {
  return format.dtype == DType::kUInt8 ? round_up(width, kMxfp4BlockColumns) : width;
}

std::string describe_case(const WeightFormat& format, int64_t row_count) {
  return std::format("dtype {}, blocks of {} columns, {} rows", static_cast<int>(format.dtype),
                     format.block_shape.columns, row_count);
}

Values get_row(const Array& array, int64_t row) {
  Values values(array.get_view().size(-1));
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = array[row * std::ssize(values) + i];
  return values;
}

Values round_activations(Values x, ActivationFormat format) {
  for (int64_t begin = 0; format == ActivationFormat::kInt8 && begin < std::ssize(x); begin += 32) {
    const auto block = std::span(x).subspan(begin, std::min<int64_t>(32, std::ssize(x) - begin));
    const double max_abs =
        std::abs(std::ranges::max(block, {}, [](double value) { return std::abs(value); }));
    const float scale = select_scale(static_cast<float>(max_abs), DType::kInt8);
    for (double& value : block)
      value = double{scale} * Int8::round(static_cast<float>(value) / get_divisor(scale)).bits;
  }
  return x;
}

// Returns matrix @ x + bias.
Values project_row(const Values& matrix, const Values& x, Values bias) {
  for (int64_t row = 0; row < std::ssize(bias); ++row)
    bias[row] = std::inner_product(x.begin(), x.end(), matrix.begin() + row * std::ssize(x), bias[row]);
  return bias;
}

// Returns y @ matrix.
Values project_transposed(const Values& matrix, const Values& y) {
  Values x(matrix.size() / y.size());
  for (size_t i = 0; i < matrix.size(); ++i) x[i % x.size()] += matrix[i] * y[i / x.size()];
  return x;
}

void add_scaled(const Values& values, double factor, double* sums) {
  for (size_t i = 0; i < values.size(); ++i) sums[i] += factor * values[i];
}

float round_element(float value, DType dtype) {
  if (dtype == DType::kUInt8) return static_cast<float>(Float4::round(value));
  return dtype == DType::kInt8 ? static_cast<float>(Int8::round(value))
                               : static_cast<float>(Float8::round(value));
}

void expect_scalar_quantization(const Matrix& values, const WeightMatrix& quantized, Interval rows,
                                Interval columns) {
  const Matrix block = values.get_block(rows, columns);
  float max_abs = 0;
  for (int64_t i = 0; i < block.rows * block.columns; ++i)
    max_abs = std::max(max_abs, std::abs(block.get_row(i / block.columns).get(i % block.columns)));
  float scale = select_scale(max_abs, quantized.data.dtype);
  if (quantized.scales.dtype != DType::kFloat32) scale = static_cast<float>(E8M0::round_up(scale));
  ASSERT_EQ(quantized.get_scale(rows.begin, columns.begin), scale);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      ASSERT_EQ(quantized.get_unscaled(row, column),
                round_element(values.get_row(row).get(column) / scale, quantized.data.dtype));
    }
  }
}

TEST_P(WeightOperators, ConversionsMatchTheScalarRules) {
  constexpr int64_t kRows = 131;
  for (const WeightFormat& format : kQuantizedFormats) {
    SCOPED_TRACE(describe_case(format, kRows));
    const int64_t width = select_width(format, 141);
    const Weights weights(format, 1, kRows, width);
    const Array x = make_random({kRows, width});
    quantize_tensor(x, weights.get_first());
    const auto [block_rows, block_columns] = format.block_shape;
    for (int64_t row = 0; row * block_rows < kRows; ++row) {
      for (int64_t column = 0; column * block_columns < width; ++column) {
        expect_scalar_quantization(Matrix::from_view(View<2>(x)), weights[0],
                                   Interval{0, kRows}.get_tile(row, block_rows),
                                   Interval{0, width}.get_tile(column, block_columns));
      }
    }
    const Array out = make_blank({kRows, width});
    dequantize_tensor(weights.get_first(), out);
    expect_accurate(out, weights.decode_matrix(0));
  }
}

TEST_P(WeightOperators, LinearMatchesReferenceInEveryFormat) {
  constexpr int64_t kOutputSize = 131;
  for (const WeightFormat& format : list_weight_formats(get_dtype())) {
    const int64_t width = select_width(format, 141);
    const Weights weights(format, 1, kOutputSize, width);
    const Values matrix = weights.decode_matrix(0);
    const Array bias = make_random({kOutputSize});
    for (const int64_t row_count : {1, 3, 9, 37}) {
      SCOPED_TRACE(describe_case(format, row_count));
      const Array x = make_random({row_count, width});
      const Array out = make_blank({row_count, kOutputSize});
      for (const ActivationFormat activation_format : {ActivationFormat::kExact, ActivationFormat::kInt8}) {
        linear(x, weights.get_first(), bias, out, activation_format);
        Values expected(out.size());
        for (int64_t row = 0; row < row_count; ++row) {
          add_scaled(
              project_row(matrix, round_activations(get_row(x, row), activation_format), bias.to_vector()), 1,
              &expected[row * kOutputSize]);
        }
        expect_accurate(out, expected);
      }
      const Array dx = make_blank({row_count, width});
      linear_backward(out, weights.get_first(), dx);
      Values expected_dx(dx.size());
      for (int64_t row = 0; row < row_count; ++row)
        add_scaled(project_transposed(matrix, get_row(out, row)), 1, &expected_dx[row * width]);
      expect_accurate_gradient(dx, expected_dx);
    }
  }
}

TEST_P(WeightOperators, LayersOfOneCallMayDifferInFormat) {
  const Weights first(kQuantizedFormats[0], 1, 150, 96);
  const Weights second({get_dtype()}, 1, 211, 96);
  const Array bias = make_random({211});
  for (const int64_t row_count : {1, 20}) {
    const Array x = make_random({row_count, 96});
    const std::array outs{make_blank({row_count, 150}), Array(DType::kFloat32, {row_count, 211})};
    linear(x, std::array{LinearLayer{first.get_first(), {}, outs[0]},
                         LinearLayer{second.get_first(), bias, outs[1]}});
    std::array expected{Values(outs[0].size()), Values(outs[1].size())};
    for (int64_t row = 0; row < row_count; ++row) {
      add_scaled(project_row(first.decode_matrix(0), get_row(x, row), Values(150)), 1,
                 &expected[0][row * 150]);
      add_scaled(project_row(second.decode_matrix(0), get_row(x, row), bias.to_vector()), 1,
                 &expected[1][row * 211]);
    }
    expect_accurate(outs[0], expected[0]);
    expect_accurate(outs[1], expected[1]);
  }
}

// A SwiGLU expert layer, whose slots include skipped ones and whose last expert is unused.
struct ExpertLayer {
  static constexpr int64_t kExperts = 4;
  static constexpr int64_t kSlots = 2;

  int64_t token_count, hidden_size, intermediate_size;
  Weights gate_up, down;
  Array x, dout, indices, slot_weights, gate_up_bias, down_bias;

  ExpertLayer(const WeightFormat& format, DType dtype, int64_t tokens)
      : token_count(tokens),
        hidden_size(select_width(format, 83)),
        intermediate_size(select_width(format, 41)),
        gate_up(format, kExperts, 2 * intermediate_size, hidden_size),
        down(format, kExperts, hidden_size, intermediate_size),
        x(Array::make_random(dtype, {tokens, hidden_size})),
        dout(Array::make_random(dtype, {tokens, hidden_size})),
        indices(DType::kInt32, {tokens, kSlots}),
        slot_weights(Array::make_random(DType::kFloat32, {tokens, kSlots})),
        gate_up_bias(Array::make_random(dtype, {kExperts, 2 * intermediate_size})),
        down_bias(Array::make_random(dtype, {kExperts, hidden_size})) {
    for (int64_t i = 0; i < indices.size(); ++i) indices.set(i, i % 7 == 2 ? -1 : static_cast<float>(i % 3));
  }

  Routing get_routing() const { return {indices, slot_weights}; }
  Experts get_experts() const { return {gate_up.get_tensor(), down.get_tensor(), gate_up_bias, down_bias}; }

  struct Results {
    Values out, dx, dslot_weights, dgate_up, ddown, dgate_up_bias, ddown_bias;
  };

  Results compute_reference(ActivationFormat format) const {
    Results results{Values(x.size()),
                    Values(x.size()),
                    Values(indices.size()),
                    Values(gate_up.get_source().size()),
                    Values(down.get_source().size()),
                    Values(gate_up_bias.size()),
                    Values(down_bias.size())};
    for (int64_t expert = 0; expert < kExperts; ++expert) {
      const std::array matrices{gate_up.decode_matrix(expert), down.decode_matrix(expert)};
      for (int64_t slot = 0; slot < indices.size(); ++slot) {
        if (static_cast<int64_t>(indices[slot]) == expert) add_slot(slot, expert, matrices, format, results);
      }
    }
    return results;
  }

  void add_slot(int64_t slot, int64_t expert, const std::array<Values, 2>& matrices, ActivationFormat format,
                Results& results) const {
    const int64_t token = slot / kSlots;
    const Values input = round_activations(get_row(x, token), format);
    const Values h = project_row(matrices[0], input, get_row(gate_up_bias, expert));
    const Values dy = get_row(dout, token);
    const Values dhidden = project_transposed(matrices[1], dy);
    Values hidden(intermediate_size);
    Values dh(h.size());
    for (int64_t i = 0; i < intermediate_size; ++i) {
      const double sigmoid = 1 / (1 + std::exp(-h[i]));
      hidden[i] = h[i] * sigmoid * h[intermediate_size + i];
      dh[i] = dhidden[i] * h[intermediate_size + i] * sigmoid * (1 + h[i] * (1 - sigmoid));
      dh[intermediate_size + i] = dhidden[i] * h[i] * sigmoid;
    }
    const Values y = project_row(matrices[1], round_activations(hidden, format), get_row(down_bias, expert));
    const double weight = slot_weights[slot];
    add_scaled(y, weight, &results.out[token * hidden_size]);
    add_scaled(project_transposed(matrices[0], dh), weight, &results.dx[token * hidden_size]);
    results.dslot_weights[slot] = std::inner_product(y.begin(), y.end(), dy.begin(), 0.0);
    add_scaled(dh, weight, &results.dgate_up_bias[expert * 2 * intermediate_size]);
    add_scaled(dy, weight, &results.ddown_bias[expert * hidden_size]);
    if (gate_up.is_quantized()) return;
    for (int64_t i = 0; i < 2 * intermediate_size; ++i)
      add_scaled(input, weight * dh[i],
                 &results.dgate_up[(expert * 2 * intermediate_size + i) * hidden_size]);
    for (int64_t i = 0; i < hidden_size; ++i)
      add_scaled(hidden, weight * dy[i], &results.ddown[(expert * hidden_size + i) * intermediate_size]);
  }
};

void expect_accurate_gradients(const ExpertLayer& layer, const ExpertLayer::Results& expected) {
  // Each copy has the shape and the dtype of its gradient, and values that must be overwritten.
  const std::array gradients{layer.x,
                             layer.slot_weights,
                             layer.gate_up.get_source(),
                             layer.down.get_source(),
                             layer.gate_up_bias,
                             layer.down_bias};
  const bool is_frozen = layer.gate_up.is_quantized();
  apply_moe_backward(layer.x, layer.get_routing(), layer.get_experts(),
                     {layer.dout, gradients[0], gradients[1], is_frozen ? Tensor() : gradients[2].get_view(),
                      is_frozen ? Tensor() : gradients[3].get_view(), gradients[4], gradients[5]});
  expect_accurate_gradient(gradients[0], expected.dx);
  EXPECT_LE(compute_relative_error(gradients[1], expected.dslot_weights),
            layer.x.get_view().dtype == DType::kFloat32 ? 1e-4 : 1e-2);
  expect_accurate_gradient(gradients[4], expected.dgate_up_bias);
  expect_accurate_gradient(gradients[5], expected.ddown_bias);
  if (is_frozen) return;
  expect_accurate_gradient(gradients[2], expected.dgate_up);
  expect_accurate_gradient(gradients[3], expected.ddown);
}

TEST_P(WeightOperators, ExpertLayerMatchesReferenceInEveryFormat) {
  for (const WeightFormat& format : list_weight_formats(get_dtype())) {
    for (const int64_t token_count : {3, 50}) {
      SCOPED_TRACE(describe_case(format, token_count));
      const ExpertLayer layer(format, get_dtype(), token_count);
      const ExpertLayer::Results expected = layer.compute_reference(ActivationFormat::kExact);
      const Array out = make_blank({token_count, layer.hidden_size});
      apply_moe(layer.x, layer.get_routing(), layer.get_experts(), out);
      expect_accurate(out, expected.out);
      expect_accurate_gradients(layer, expected);

      // An intermediate value near a tie may round either way, so the bound is relative to the int8 error.
      apply_moe(layer.x, layer.get_routing(), layer.get_experts(), out,
                {.activation_format = ActivationFormat::kInt8});
      const double int8_error = compute_relative_error(out, expected.out);
      EXPECT_LT(compute_relative_error(out, layer.compute_reference(ActivationFormat::kInt8).out),
                int8_error / 2);
    }
  }
}

void expect_unwritten(const Array& out) {
  EXPECT_TRUE(std::ranges::all_of(out.to_vector(), [](double value) { return std::isnan(value); }));
}

TEST(WeightErrors, InvalidWeightIsNamedAndNothingIsWritten) {
  const Array x = Array::make_random(DType::kFloat32, {2, 48});
  const Array out(DType::kFloat32, {2, 4});
  const Array codes(DType::kInt8, {4, 48});
  const Array nibbles(DType::kUInt8, {4, 24});
  const Array scales(DType::kFloat32, {4, 1});
  const auto get_message = [&](const QuantizedTensor& weight) {
    return get_error_message([&] { linear(x, weight, {}, out); });
  };
  EXPECT_EQ(get_message({codes, scales, BlockShape{1, 32}}),
            "linear: weight.scales must have shape (4, 2), for the blocks of (1, 32) in weight of shape (4, "
            "48), but has (4, 1)");
  EXPECT_EQ(get_message({codes, nibbles}),
            "linear: weight.scales must be float32 or float8_e8m0fnu, but is uint8");
  EXPECT_EQ(get_message({codes, scales, BlockShape{0, 32}}),
            "linear: the block_shape of weight must be positive, but is (0, 32)");
  EXPECT_EQ(get_message({nibbles, nibbles}),
            "linear: weight is MXFP4, so its width must be a multiple of 32, but is 48 (24 bytes per row)");
  EXPECT_EQ(get_message({codes}),
            "linear: weight has a quantized dtype, so it must be a QuantizedTensor with scales");
  expect_unwritten(out);
}

TEST(WeightErrors, InvalidLayerOfSeveralIsNamedAndNothingIsWritten) {
  const Array x = Array::make_random(DType::kFloat32, {2, 48});
  const Array out(DType::kFloat32, {2, 2});
  const LinearLayer layer{{x}, {}, out};
  EXPECT_EQ(get_error_message([&] { linear(x, std::array{layer, LinearLayer{layer.weight}}); }),
            "linear, layer 1: out (or out_dtype) is required");
  EXPECT_EQ(get_error_message([&] { linear(x, std::array{layer, layer}); }),
            "linear: a layer's out is an output, so it must not overlap another layer's out in memory");
  expect_unwritten(out);
}

TEST(WeightErrors, InvalidExpertLayerIsNamedAndNothingIsWritten) {
  ExpertLayer layer(kQuantizedFormats[0], DType::kFloat32, 3);
  const Array out(DType::kFloat32, {3, layer.hidden_size});
  const MoeGradients gradients{.dout = layer.dout, .dx = out, .ddown_weight = layer.down.get_source()};
  EXPECT_EQ(get_error_message(
                [&] { apply_moe_backward(layer.x, layer.get_routing(), layer.get_experts(), gradients); }),
            "apply_moe_backward: ddown_weight requires a float down_weight, but that is quantized");
  layer.indices.set(5, 4);
  EXPECT_EQ(get_error_message([&] { apply_moe(layer.x, layer.get_routing(), layer.get_experts(), out); }),
            "apply_moe: expert_indices[2, 1] is 4, but must be the index of one of the 4 experts, or -1");
  expect_unwritten(out);
}

}  // namespace
}  // namespace treadle::test
