// Selects the kernel of a WeightGemm, and converts its activations to the form that this kernel reads.

#include "cuda/kernels/weight_gemm.h"

#include "cuda/kernels/groups.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/quantized_tiles.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

constexpr int kFloatTerms = 3;  // the bf16 values whose sum is any float

// Gathers rows, rounds them to the ActivationFormat, and splits each into `term_count` rows.
struct ConvertActivations {
  Matrix from, to;
  const int32_t* from_rows;
  ActivationFormat format;
  int term_count;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const Row row = from.get_row(from_rows != nullptr ? from_rows[coordinate.token] : coordinate.token);
    Pack pack = load_pack(row, coordinate.first, from.columns);
    if (format == ActivationFormat::kInt8) round_to_int8(row, coordinate.first, pack);
    TREADLE_NO_UNROLL
    for (int term = 0; term < term_count; ++term)
      store_pack(to.get_row(coordinate.token * term_count + term), coordinate.first, to.columns,
                 term + 1 < term_count ? extract_high_parts(pack) : pack);
  }

  TREADLE_DEVICE void round_to_int8(Row row, int64_t first, Pack& pack) const {
    const int64_t block_begin = round_down(first, kActivationBlockColumns);
    uint32_t max_bits = 0;
    TREADLE_NO_UNROLL
    for (int offset = 0; offset < kActivationBlockColumns; offset += kPackFloats)
      max_bits = find_max_magnitude_bits(load_pack(row, block_begin + offset, from.columns), max_bits);
    const float scale = select_scale(std::bit_cast<float>(max_bits), DType::kInt8);
    TREADLE_UNROLL
    for (float& value : pack)
      value = multiply_rounded(static_cast<float>(Int8::round(value / get_divisor(scale))), scale);
  }

  // Returns the values truncated to bf16, and leaves their residuals in `pack`.
  static TREADLE_DEVICE Pack extract_high_parts(Pack& pack) {
    Pack high_parts;
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) {
      const bool is_finite = std::isfinite(pack[i]);
      high_parts[i] =
          is_finite ? std::bit_cast<float>(std::bit_cast<uint32_t>(pack[i]) & 0xffff0000) : pack[i];
      pack[i] = is_finite ? pack[i] - high_parts[i] : 0;
    }
    return high_parts;
  }
};

struct ApplyActivation {
  Matrix gate_up, out;
  GatedActivation activation;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const GateUpPacks packs = GateUpPacks::load(gate_up.get_row(coordinate.token), coordinate.first,
                                                out.columns, activation.is_interleaved);
    store_pack(out.get_row(coordinate.token), coordinate.first, out.columns, packs.apply(activation));
  }
};

// Replaces gemm.x by a converted copy, which the result owns.
ScratchMatrix convert_activations(WeightGemm& gemm, DType dtype, bool gathers, int term_count = 1) {
  const bool has_output_rows = gathers || gemm.x_rows == nullptr;
  const Sequences rows =
      has_output_rows ? merge_groups(gemm.groups) : Sequences{.count = 1, .tokens = gemm.x.rows};
  ScratchMatrix copy(dtype, rows.tokens * term_count, gemm.x.columns);
  for_each_pack(rows, 1, gemm.x.columns,
                ConvertActivations{gemm.x, copy.matrix, gathers ? gemm.x_rows : nullptr,
                                   gemm.activation_format, term_count});
  gemm.x = copy.matrix;
  return copy;
}

bool is_exact_in(const WeightGemm& gemm, DType dtype) {
  return gemm.x.dtype == dtype && gemm.activation_format == ActivationFormat::kExact;
}

// The same, unless a quantized kernel can read gemm.x as it is.
ScratchMatrix prepare_activations(WeightGemm& gemm, DType dtype, int term_count = 1) {
  if (is_exact_in(gemm, dtype) && has_chunked_rows(make_view<2>(gemm.x))) return {};
  return convert_activations(gemm, dtype, false, term_count);
}

void run_float_gemm(WeightGemm gemm) {
  const DType dtype = gemm.weight.data.dtype;
  const bool is_direct = is_exact_in(gemm, dtype) && gemm.x_rows == nullptr;
  const ScratchMatrix x = is_direct ? ScratchMatrix() : convert_activations(gemm, dtype, true);
  const View<4> weight = gemm.is_backward ? gemm.weight.data : gemm.weight.data.transposed(2, 3);
  const ScratchMatrix gate_up =
      gemm.is_gated ? ScratchMatrix(dtype, gemm.out.rows, gemm.count_result_columns()) : ScratchMatrix();
  const Matrix& result = gemm.is_gated ? gate_up.matrix : gemm.out;
  if (gemm.groups.offsets) {
    run_grouped_matmul({{gemm.groups.count},
                        make_view<3>(gemm.x),
                        make_view<3>(result),
                        gemm.bias,
                        drop_leading_axes<3>(weight)},
                       gemm.groups);
  } else {
    const Matrix bias{gemm.bias.data, gemm.bias.dtype, result.rows, result.columns, 0, gemm.bias.strides[1]};
    matmul({.a = gemm.x,
            .b = get_matrix(weight, 0),
            .addend = bias,
            .out = result,
            .beta = gemm.bias ? 1.0F : 0.0F});
  }
  if (gemm.is_gated)
    for_each_pack(merge_groups(gemm.groups), 1, gemm.out.columns,
                  ApplyActivation{result, gemm.out, gemm.activation});
}

// Whether the average group has more than `min_rows` rows, and tiles of `shape` occupy half the GPU.
bool can_fill_tiles(const WeightGemm& gemm, TileShape shape, int min_rows, int term_count = 1) {
  const int64_t group_rows = ceil_div(gemm.out.rows, gemm.groups.count) * term_count;
  const int64_t tile_count = gemm.groups.count * ceil_div(group_rows, shape.rows) *
                             ceil_div(gemm.count_result_columns(), shape.columns);
  return group_rows > min_rows && 2 * tile_count > get_device_limits().multiprocessors;
}

void run_quantized(WeightGemm gemm) {
  const std::optional<BlockShifts> shifts = BlockShifts::find(gemm.weight);
  // In fp32, the GEMV's three bf16 MMAs take half the tensor-core time of the GEMM's 3xTF32.
  const bool prefers_gemm =
      gemm.operand_dtype != DType::kFloat32 && can_fill_tiles(gemm, kGemmTile, kLargeGemvTile.rows);
  if (!shifts || gemm.is_backward || prefers_gemm) {
    const ScratchMatrix x = prepare_activations(gemm, shifts ? gemm.operand_dtype : DType::kFloat32);
    if (!shifts || gemm.x.dtype == DType::kFloat32 || !get_device_limits().is_hopper)
      return run_quantized_gemm(gemm, shifts);
    return hopper::run_quantized_gemm(gemm, *shifts,
                                      can_fill_tiles(gemm, kLargeGemmTile, kGemmTile.rows / 2));
  }
  const bool is_half = gemm.x.dtype != DType::kFloat32 && gemm.activation_format == ActivationFormat::kExact;
  const int term_count = is_half ? 1 : kFloatTerms;
  const ScratchMatrix x = prepare_activations(gemm, is_half ? gemm.x.dtype : DType::kBFloat16, term_count);
  run_quantized_gemv(gemm, *shifts, term_count,
                     can_fill_tiles(gemm, kLargeGemvTile, kSmallGemvTile.rows, term_count));
}

WeightGemm make_dense_gemm(const Matrix& x, const WeightMatrix& weight, const Matrix& out) {
  return {.x = x,
          .weight = {make_batch_view(weight.data), make_batch_view(weight.scales), weight.block_rows,
                     weight.block_columns},
          .out = out,
          .groups = {.count = 1, .tokens = out.rows},
          .operand_dtype = out.dtype};
}

}  // namespace

Sequences merge_groups(const Sequences& groups) {
  View<1> end = groups.offsets;
  end.data += groups.count * end.strides[0];
  return {.count = 1, .tokens = groups.tokens, .used = end};
}

void run_weight_gemm(const WeightGemm& gemm) {
  if (gemm.groups.count == 0 || gemm.out.rows == 0 || gemm.out.columns == 0) return;
  if (std::max(gemm.x.columns, gemm.count_result_columns()) > kMaxPosition / 2)
    throw Unsupported("on CUDA, a weight must have fewer than 2^30 rows and columns");
  // cuBLAS would round int8 activations to the dtype of a 16-bit weight, which an fp32 result would show.
  const bool is_float_gemm =
      size_of(gemm.weight.data.dtype) > 1 &&
      (gemm.activation_format == ActivationFormat::kExact || gemm.weight.data.dtype == gemm.operand_dtype);
  is_float_gemm ? run_float_gemm(gemm) : run_quantized(gemm);
}

void linear(const LinearProblem& problem) {
  for (const auto& [x, weight, bias, y] : problem.projections) {
    WeightGemm gemm = make_dense_gemm(x, weight, y);
    if (bias.data != nullptr) gemm.bias = make_view<2>({bias.data, bias.dtype, 1, y.columns, 0, bias.stride});
    gemm.activation_format = problem.activation_format;
    run_weight_gemm(gemm);
  }
}

void linear_backward(const Projection& projection) {
  WeightGemm gemm = make_dense_gemm(projection.y, projection.weight, projection.x);
  gemm.is_backward = true;
  run_weight_gemm(gemm);
}

}  // namespace treadle::cuda
