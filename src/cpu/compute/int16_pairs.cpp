// The int16-pairs compute type: bf16 inputs quantized to two int16 elements per word, and multiplied by
// vpdpwssd or vpmaddwd into exact int32 sums, at twice the multiply-adds of fp32 per instruction.

#include "cpu/compute/compute_tables.h"
#include "cpu/compute/int16_quantization.h"
#include "cpu/compute/pair_packing.h"
#include "cpu/gemm/gemm_microkernel.h"
#include "cpu/gemm/probabilities.h"

#ifdef TREADLE_HAS_INT16_PAIRS

namespace treadle::cpu::TREADLE_ISA {
namespace {

struct Microkernel : VectorMicrokernel {
  static constexpr bool kSupportsFolding = false;

  static TREADLE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return dot_int16_pairs(sum, a, b);
  }

  template <int Rows, int Vectors>
  static TREADLE_INLINE void finish_tile(RegisterTile<Rows, Vectors>& sums, const GemmArguments& gemm,
                                         int64_t row, int64_t column) {
    dequantize_tile<Rows, Vectors>(sums, gemm.a, gemm.b, row, column);
    store_tile<Rows, Vectors>(sums, gemm.c, row, column);
  }
};

// Multiplies each probability by its value's scale, and quantizes the results with one scale per query row
// and tile.
struct ProbabilityWriter {
  template <typename Drop>
  static ProbabilitySums write(ScoreColumn column, Floats shift, const ProbabilityOutput& output, Drop drop) {
    constexpr float kMinScale = 0x1p-125F;
    const float* value_scales = output.values.k_scales;
    float* words = output.words;

    Floats total{};
    Floats maximum{};
    const Floats sum = exponentiate<true>(column, shift, [&](int64_t line, Floats first, Floats second) {
      store(column.data + line * column.stride, first = drop(line, first));
      store(column.data + (line + 1) * column.stride, second = drop(line + 1, second));
      first *= value_scales[line];
      second *= value_scales[line + 1];
      total += first + second;
      maximum = max(maximum, max(first, second));
    });
    const Floats scale =
        max(max(total * (1 / kMaxProbabilitySum), maximum * (1 / kMaxEntry)), splat(kMinScale));
    const Floats inverse_scale = 1 / scale;
    store(output.scales, scale);
    const auto quantize_line = [&](int64_t line) {
      return bit_cast_vector<Words>(load(column.data + line * column.stride) * value_scales[line] *
                                        inverse_scale +
                                    kDither[line] + kRoundingBias);
    };
    for (int64_t line = 0; line < column.lines; line += 2) {
      store_as(words + line / 2 * column.stride,
               (quantize_line(line) & 0xffff) | (quantize_line(line + 1) << 16));
    }
    // The integers of a quantized value have a root mean square of about 2500.
    constexpr float kVariancePerEntry = 2500.0F * 2500 * kDitherVariance / (kBFloat16Error * kBFloat16Error);
    return {
        sum, sum,
        scale * scale * (kVariancePerEntry * static_cast<float>(output.key_count * output.values.columns))};
  }
};

bool supports_gemm(const BatchedGemm& gemm) {
  // Smaller GEMMs do not amortize quantizing both operands and checking the results.
  constexpr int64_t kMinRowsAndColumns = 24;
  constexpr int64_t kMinK = 80;
  // The rounding error of an fp16 or fp32 output is too small to cover that of quantization.
  return gemm.out.dtype == DType::kBFloat16 &&
         std::min(gemm.out.rows, gemm.out.columns) >= kMinRowsAndColumns && gemm.a.columns >= kMinK;
}

// The dtype stands for any 16-bit element, since packing only copies bits.
RowSet view_rows(std::byte* base, const int64_t* offsets, int64_t count, int64_t width) {
  return {base, count_quantized_bytes(width), offsets, count, round_up(width, 2), DType::kBFloat16, 2};
}

constexpr Quantizer kQuantizer = {
    .supports_gemm = supports_gemm,
    .make_gemm_quantizer = make_int16_gemm_quantizer,
    .count_row_bytes = count_quantized_bytes,
    .view_rows = view_rows,
    .quantize_keys = quantize_keys,
    .quantize_values = quantize_values,
    .quantize_queries = quantize_queries,
    .estimate_dot_error = estimate_dot_error,
    .int8_gemv = &kInt16GemvKernels,
};

}  // namespace

constinit const ComputeTraits kInt16PairsCompute = {
    .elements_per_word = 2,
    .native_dtype = DType::kOther,
    .supports_dtype = [](DType dtype) { return dtype == DType::kBFloat16; },
    .pack = {.b_rows = pack_row_pairs, .b_transposed = pack_transposed_words<PairReader>},
    .gemm = {.multiply = multiply_tile<Microkernel>},
    .attention = {.compute_probabilities = compute_probabilities<ProbabilityWriter>},
    .quantizer = &kQuantizer,
};

}  // namespace treadle::cpu::TREADLE_ISA

#endif
