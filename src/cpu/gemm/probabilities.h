// The arguments and the shared loop of AttentionKernels, which produce P and dS in a compute type's layout.
#pragma once

#include "core/dropout.h"
#include "cpu/gemm/operands.h"
#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {

// One vector of each line of a score tile (see QueryTile).
struct ScoreColumn {
  float* data;
  int64_t stride;  // in floats
  int64_t lines;   // a multiple of kKeyAlignment
};

// Where the probabilities of one ScoreColumn go. With one element per word, they replace the scores.
struct ProbabilityOutput {
  const PackedB& values;  // operand B of P @ V
  // Receives words of P at the column's stride. It may be the column itself; if not, the column also receives
  // the fp32 probabilities.
  float* words;
  float* scales;  // receives one vector of quantization scales, for a quantized compute type
  int64_t key_count;
};

// Per lane, over one ScoreColumn.
struct ProbabilitySums {
  Floats exact;    // of the fp32 probabilities
  Floats rounded;  // of the probabilities as P @ V reads them
  // The variance that rounding P adds to the unnormalized output row, in units of kBFloat16Error^2.
  Floats error_variance{};
};

// The dropout of one ScoreColumn.
struct ColumnDropout {
  Words stream_low;
  Words stream_high;
  Ints first_keys;  // of line 0
  int64_t keys_per_line;
  uint32_t threshold;

  TREADLE_INLINE Ints get_keep_mask(int64_t line) const {
    const Ints keys = first_keys + static_cast<int32_t>(line * keys_per_line);
    return Dropout::draw(stream_low, stream_high, bit_cast_vector<Words>(keys)) >= threshold;
  }
};

// Calls emit(line, first, second) with the probabilities of each two lines, and returns their sum. The loop
// is bound by its instruction count, so software pipelining of the exponentials does not speed it up.
template <bool ForBFloat16, typename Emit>
TREADLE_INLINE Floats exponentiate(ScoreColumn column, Floats shift, Emit emit) {
  Floats sum{};
  for (int64_t line = 0; line < column.lines; line += 2) {
    const Floats first = exp<ForBFloat16>(load(column.data + line * column.stride) - shift);
    const Floats second = exp<ForBFloat16>(load(column.data + (line + 1) * column.stride) - shift);
    sum += first + second;
    emit(line, first, second);
  }
  return sum;
}

// Implements AttentionKernels::compute_probabilities with `Writer::write(column, shift, output, drop)`, which
// passes each line's probabilities through drop(line, probabilities).
template <typename Writer>
ProbabilitySums compute_probabilities(ScoreColumn column, Floats shift, const ProbabilityOutput& output,
                                      const ColumnDropout* dropout) {
  if (dropout == nullptr)
    return Writer::write(column, shift, output, [](int64_t /*line*/, Floats values) { return values; });
  const ProbabilitySums sums =
      Writer::write(column, shift, output, [mask = *dropout](int64_t line, Floats values) {
        return mask.get_keep_mask(line) ? values : Floats{};
      });
  return {sums.exact, sums.exact, sums.error_variance};  // the denominator includes the dropped keys
}

// The fp32 P and dS of the backward pass, each laid out as [key][lane] and padded to kKeyAlignment keys.
struct GradientTile {
  float* probabilities;
  float* dscores;  // may be overwritten
  float* buffer;   // as large as either
  int64_t key_count;
  int64_t row_count;
  int64_t lanes;
};

// Operand A of the GEMMs for dV, dK and dQ, in that order.
struct GradientOperands {
  OperandA probabilities_by_key;
  OperandA dscores_by_key;
  OperandA dscores_by_row;
};

}  // namespace treadle::cpu::TREADLE_ISA
