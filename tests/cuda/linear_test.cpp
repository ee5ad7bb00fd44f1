// Quantization, linear layers and the expert layer, against the CPU kernels.

#include "treadle/linear.h"

#include "compare.h"
#include "core/integers.h"
#include "treadle/moe.h"

namespace treadle::test {
namespace {

struct Format {
  DType data;
  DType scales = DType::kFloat32;
  std::optional<BlockShape> block_shape;
};

constexpr Format kMxfp4{DType::kUInt8, DType::kUInt8, BlockShape{1, 32}};
constexpr Format kBlockFp8{DType::kFloat8E4M3, DType::kFloat32, BlockShape{16, 64}};
constexpr Format kE8m0Fp8{DType::kFloat8E4M3, DType::kFloat8E8M0, BlockShape{128, 128}};
constexpr Format kRowInt8{DType::kInt8};
constexpr Format kOddBlockInt8{DType::kInt8, DType::kFloat32, BlockShape{3, 20}};
constexpr std::array kChunkedFormats = {kMxfp4, kBlockFp8, kRowInt8};

// A tensor of any dtype that is stored as int32, so that it is compared bit for bit.
class RawArray {
 public:
  RawArray(DType dtype, std::initializer_list<int64_t> shape)
      : view_(nullptr, dtype, shape),
        words_(DType::kInt32, {ceil_div(view_.elements() * size_of(dtype), 4)}) {}

  Tensor get_view(DeviceCopies& on) const { return reinterpret(on(words_)); }
  Tensor get_view() const { return reinterpret(words_); }

 private:
  Tensor reinterpret(const Tensor& words) const {
    Tensor tensor = view_;
    tensor.data = words.data;
    tensor.device = words.device;
    return tensor;
  }

  Tensor view_;
  Array words_;
};

Tensor select_matrix(Tensor tensor) {
  std::ranges::shift_left(tensor.shape, 1);
  std::ranges::shift_left(tensor.strides, 1);
  --tensor.rank;
  return tensor;
}

// Random matrices, whose magnitude varies between rows and along them. A float `format` has no scales.
class Weight {
 public:
  Weight(const Format& format, int64_t count, int64_t rows, int64_t columns, float magnitude = 1)
      : values(size_of(format.data) > 1 ? format.data : DType::kFloat32, {count, rows, columns}),
        format_(format),
        data_(format.data, {count, rows, format.data == DType::kUInt8 ? columns / 2 : columns}),
        scales_(format.scales, {count, format.block_shape ? ceil_div(rows, format.block_shape->rows) : rows,
                                format.block_shape ? ceil_div(columns, format.block_shape->columns) : 1}) {
    const Array normal = Array::make_random(DType::kFloat32, {count, rows, columns});
    for (int64_t i = 0; i < values.size(); ++i) {
      const auto factor = static_cast<double>(1 + (i / columns * 3 + i % columns / 32) % 5);
      values.set(i, static_cast<float>(normal[i] * factor * magnitude / std::sqrt(11.0 * columns)));
    }
    if (is_quantized()) quantize_tensor(values, {data_.get_view(), scales_.get_view(), format.block_shape});
  }

  bool is_quantized() const { return size_of(format_.data) == 1; }
  QuantizedTensor get_matrices(DeviceCopies& on) const {
    if (!is_quantized()) return {on(values)};
    return {data_.get_view(on), scales_.get_view(on), format_.block_shape};
  }
  QuantizedTensor get_matrix(DeviceCopies& on) const {
    const auto [data, scales, block_shape] = get_matrices(on);
    return {select_matrix(data), scales ? select_matrix(scales) : scales, block_shape};
  }

  Array values;

 private:
  Format format_;
  RawArray data_, scales_;
};

// Returns `token_count` x 2 expert indices. Expert 1 has no slots, and every fifth slot is skipped.
Array make_expert_indices(int64_t token_count, int expert_count) {
  std::vector<int32_t> indices(2 * token_count);
  for (int i = 0; i < std::ssize(indices); ++i) {
    const int expert = (i * i + i / 3) % expert_count;
    indices[i] = i % 5 == 4 ? -1 : expert == 1 ? 0 : expert;
  }
  return Array::from_integers({token_count, 2}, indices);
}

struct LayerShape {
  int64_t tokens;
  int experts;
  int64_t hidden;
  int64_t intermediate;
};

// The tensors of both passes of an expert layer.
struct ExpertLayer {
  Array x, dout, indices, weights, gate_up_bias, down_bias;
  Weight gate_up, down;
  Array out = x, dx = x, dweights = weights, dgate_up_bias = gate_up_bias, ddown_bias = down_bias;
  Array dgate_up = gate_up.values, ddown = down.values;

  ExpertLayer(DType dtype, const Format& format, const LayerShape& shape)
      : x(Array::make_random(dtype, {shape.tokens, shape.hidden})),
        dout(Array::make_random(dtype, {shape.tokens, shape.hidden})),
        indices(make_expert_indices(shape.tokens, shape.experts)),
        weights(Array::make_random(dtype, {shape.tokens, 2})),
        gate_up_bias(Array::make_random(dtype, {shape.experts, 2 * shape.intermediate})),
        down_bias(Array::make_random(dtype, {shape.experts, shape.hidden})),
        gate_up(format, shape.experts, 2 * shape.intermediate, shape.hidden),
        down(format, shape.experts, shape.hidden, shape.intermediate) {}

  Experts get_experts(DeviceCopies& on) const {
    return {gate_up.get_matrices(on), down.get_matrices(on), on(gate_up_bias), on(down_bias)};
  }
  void run_forward(DeviceCopies& on, const MoeOptions& options = {}) const {
    apply_moe(on(x), {on(indices), on(weights)}, get_experts(on), on(out), options);
  }
  void run_backward(DeviceCopies& on, const MoeOptions& options = {}) const {
    const bool is_float = !gate_up.is_quantized();
    apply_moe_backward(on(x), {on(indices), on(weights)}, get_experts(on),
                       {on(dout), on(dx), on(dweights), is_float ? on(dgate_up) : Tensor(),
                        is_float ? on(ddown) : Tensor(), on(dgate_up_bias), on(ddown_bias)},
                       options);
  }
};

class CudaLinear : public OnCuda {
 protected:
  static Format get_float_format() { return {dtype()}; }

  // `kernel` is part of the mangled name of a kernel that the call must launch.
  static void expect_kernel(const char* kernel, const Call& call) {
    const cuda::LaunchLog log;
    expect_same_as_cpu(call);
    EXPECT_GT(log.count_launches(kernel), 0) << kernel;
  }

  static void expect_linear(const char* kernel, const Format& format, int64_t rows, int64_t outputs,
                            int64_t inputs, ActivationFormat activation_format = ActivationFormat::kExact) {
    SCOPED_TRACE(testing::Message() << "format " << int{std::to_underlying(format.data)} << ", " << rows
                                    << " rows");
    const Weight weight(format, 1, outputs, inputs);
    const Array x = random({rows, inputs});
    const Array bias = random({outputs});
    const Array out = make_blank({rows, outputs});
    expect_kernel(kernel, [&](DeviceCopies& on) {
      linear(on(x), weight.get_matrix(on), on(bias), on(out), activation_format);
    });
  }
};

constexpr const char* kSmallGemv = "TileShapeELi8E";
constexpr const char* kLargeGemv = "TileShapeELi32E";
constexpr const char* kGemm = "QuantizedGemm";
constexpr const char* kFloatGemm = "QuantizedGemmIf";

TEST_P(CudaLinear, QuantizesAndDequantizesExactlyAsTheCpu) {
  for (const auto& [format, rows, columns] : {std::tuple{kMxfp4, 9, 96},
                                              {kBlockFp8, 20, 80},
                                              {kE8m0Fp8, 130, 144},
                                              {kRowInt8, 3, 2100},
                                              {kOddBlockInt8, 7, 45}}) {
    const Weight result(format, 2, rows, columns);
    Array x = random({2, rows, columns});
    for (int64_t i = 0; i < 32; ++i) x.set(columns + i, 0);
    const Array values = make_blank({2, rows, columns});
    const Array doubles(DType::kFloat64, {2, rows, columns});
    expect_within(0, [&](DeviceCopies& on) {
      quantize_tensor(on(x), result.get_matrices(on));
      dequantize_tensor(result.get_matrices(on), on(values));
      dequantize_tensor(result.get_matrices(on), on(doubles));
    });
  }
}

// K spans more steps than the pipeline has stages, and ends within a step.
TEST_P(CudaLinear, FewRowsTakeTheGemv) {
  for (const Format& format : kChunkedFormats) {
    expect_linear(kSmallGemv, format, 1, 37, 2592);
    expect_linear(kSmallGemv, format, 11, 20, 96);
    expect_linear(kLargeGemv, format, 19, 130, 864);
  }
}

TEST_P(CudaLinear, ManyRowsTakeTheGemm) {
  const char* gemm = get_limits().is_hopper ? "HopperQuantizedGemm" : "GeneralQuantizedGemm";
  const char* kernel = dtype() == DType::kFloat32 ? kLargeGemv : gemm;
  expect_linear(kernel, kMxfp4, 263, 139, 96);
  expect_linear(kernel, kBlockFp8, 135, 130, 48);
  expect_linear(kernel, kRowInt8, 40, 260, 400);
}

TEST_P(CudaLinear, OddWidthsAndBlocksAreDecodedByElement) {
  expect_linear(kFloatGemm, kOddBlockInt8, 3, 70, 64);
  expect_linear(kFloatGemm, kBlockFp8, 5, 19, 77);
}

TEST_P(CudaLinear, RoundsActivationsToInt8) {
  for (const Format& format : {kMxfp4, kOddBlockInt8, get_float_format()})
    expect_linear("ConvertActivations", format, 5, 40, 96, ActivationFormat::kInt8);
  expect_linear("ConvertActivations", kRowInt8, 130, 130, 48, ActivationFormat::kInt8);
}

TEST_P(CudaLinear, Fp32ResultsHaveNoRoundedOperand) {
  const Array x = random({130, 64});
  const Array out(DType::kFloat32, {130, 130});
  for (const Format& format : {kBlockFp8, get_float_format()}) {
    const Weight weight(format, 1, 130, 64);
    for (const ActivationFormat activation_format : {ActivationFormat::kExact, ActivationFormat::kInt8}) {
      expect_within(1e-5, [&](DeviceCopies& on) {
        linear(on(x), weight.get_matrix(on), {}, on(out), activation_format);
      });
    }
  }
}

TEST_P(CudaLinear, BackwardInEveryFormat) {
  const Array dout = random({70, 75});
  const Array dx = make_blank({70, 160});
  for (const Format& format : {kMxfp4, kBlockFp8, kRowInt8, kOddBlockInt8, get_float_format()}) {
    const Weight weight(format, 1, 75, 160);
    expect_same_as_cpu([&](DeviceCopies& on) { linear_backward(on(dout), weight.get_matrix(on), on(dx)); });
  }
}

TEST_P(CudaLinear, WeightsBeyondTheRangeOfFp16) {
  for (const auto& [weight_magnitude, x_magnitude] : {std::pair{0x1p22F, 0x1p-11F}, {0x1p-19F, 0x1p12F}}) {
    const Weight weight(kMxfp4, 1, 160, 160, weight_magnitude);
    for (const int64_t rows : {2, 130}) {
      Array x = random({rows, 160});
      for (int64_t i = 0; i < x.size(); ++i) x.set(i, static_cast<float>(x[i]) * x_magnitude);
      const Array out = make_blank({rows, 160});
      const Array dx = make_blank({rows, 160});
      expect_same_as_cpu([&](DeviceCopies& on) {
        linear(on(x), weight.get_matrix(on), {}, on(out));
        if (rows == 2) linear_backward(on(x), weight.get_matrix(on), on(dx));
      });
    }
  }
}

TEST_P(CudaLinear, StridedActivationsAndResults) {
  const Weight weight(kMxfp4, 1, 20, 64);
  const Array x = random({3, 129});
  const Array out = random({3, 41});
  expect_same_as_cpu([&](DeviceCopies& on) {
    linear(slice_channels(on(x), 1, 2, 64), weight.get_matrix(on), {}, slice_channels(on(out), 1, 2, 20));
  });
}

TEST_P(CudaLinear, ExpertsWithFewRows) {
  for (const auto& [format, activation] : {std::pair{kMxfp4, Activation::kSwiGluOai},
                                           {kBlockFp8, Activation::kSwiGlu},
                                           {kRowInt8, Activation::kGeGlu}}) {
    // One block for each row, and then for each tile.
    for (const LayerShape& shape : {LayerShape{5, 12, 64, 32}, {14, 4, 64, 32}}) {
      const ExpertLayer layer(dtype(), format, shape);
      expect_kernel("QuantizedGemv",
                    [&](DeviceCopies& on) { layer.run_forward(on, {.activation = activation}); });
    }
  }
}

TEST_P(CudaLinear, QuantizedExpertsInBothPasses) {
  for (const auto& [format, activation] : {std::pair{kMxfp4, Activation::kSwiGluOai},
                                           {kBlockFp8, Activation::kSwiGlu},
                                           {kOddBlockInt8, Activation::kGeGlu}}) {
    const ExpertLayer layer(dtype(), format, {format.data == DType::kUInt8 ? 150 : 60, 3, 64, 96});
    // The gradient is discontinuous at the limit, and the GEMM rounds scaled fp8 weights to 16 bits.
    const MoeOptions options{.activation = activation,
                             .limit = format.data == DType::kFloat8E4M3 ? 100 : 1.5};
    expect_kernel(kGemm, [&](DeviceCopies& on) {
      layer.run_forward(on, options);
      layer.run_backward(on, options);
    });
  }
}

TEST_P(CudaLinear, FloatExpertsTakeTheGroupedGemms) {
  const bool is_specialized = get_limits().is_hopper && dtype() != DType::kFloat32;
  for (const bool is_interleaved : {false, true}) {
    const ExpertLayer layer(dtype(), get_float_format(),
                            is_interleaved ? LayerShape{9, 3, 21, 13} : LayerShape{40, 3, 72, 40});
    expect_kernel(is_specialized && !is_interleaved ? "HopperGroupedGemm" : "GeneralGroupedGemm",
                  [&](DeviceCopies& on) {
                    layer.run_forward(on, {.interleaved = is_interleaved});
                    layer.run_backward(on, {.interleaved = is_interleaved});
                  });
  }
}

TEST_P(CudaLinear, ExpertsRoundActivationsToInt8) {
  for (const Format& format : {kMxfp4, get_float_format()}) {
    const ExpertLayer layer(dtype(), format, {5, 3, 32, 32});
    expect_same_as_cpu(
        [&](DeviceCopies& on) { layer.run_forward(on, {.activation_format = ActivationFormat::kInt8}); });
  }
}

TEST_P(CudaLinear, SortsMoreSlotsThanThreadsRepeatably) {
  const ExpertLayer layer(dtype(), get_float_format(), {600, 3, 8, 8});
  expect_same_as_cpu([&](DeviceCopies& on) { layer.run_forward(on); });
  expect_repeatable([&](DeviceCopies& on) { layer.run_backward(on); });
}

INSTANTIATE_TEST_SUITE_P(EveryDtype, CudaLinear, list_dtypes());

}  // namespace
}  // namespace treadle::test
