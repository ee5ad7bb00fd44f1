#include "cpu/compute/int16_error_estimate.h"

#include <cfloat>

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Caps the margin of one result, so that a few large results cannot hide the error of the rest.
constexpr float kMaxMargin = 4;

Floats sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// For non-negative arguments whose squares may overflow. Propagates NaN and infinity.
Floats hypot(Floats a, Floats b) {
  const Floats sum = a + b;
  const Floats fraction = a / sum;
  return sum == 0 ? sum : sum * sqrt(fraction * fraction + (1 - fraction) * (1 - fraction));
}

// Returns one bit for each lane in which `values` is below `threshold`, or either is NaN.
uint64_t find_failures(Floats values, Floats threshold) {
  const Floats bits = __builtin_convertvector(1 << get_lane_indices(), Floats);
  return static_cast<uint64_t>(reduce_sum(values >= threshold ? Floats{} : bits)[0]);
}

// The inverse standard deviation of each row or column of a tile, which normalizes its results.
struct ErrorWeights {
  std::array<float, kPanelColumns> inverses{};
  std::array<float, kPanelColumns> is_nonzero{};  // a zero row or column has no error, and is not counted
  float nonzero_count = 0;
  uint64_t nonfinite = 0;  // one bit per variance; these are not counted either

  explicit ErrorWeights(std::span<const float> variances) {
    Floats nonzero_counts{};
    for (int64_t first = 0; first < std::ssize(variances); first += kLanes) {
      const Ints is_in_tile = get_lane_indices() < static_cast<int32_t>(std::ssize(variances) - first);
      const Floats scales = is_in_tile ? sqrt(load(variances.data() + first)) : Floats{};
      const Ints is_counted = (scales > 0) & (scales < kInfinity);
      store(&inverses[first], is_counted ? 1 / scales : Floats{});
      store(&is_nonzero[first], is_counted ? splat(1) : Floats{});
      nonzero_counts += load(&is_nonzero[first]);
      nonfinite |= find_failures(splat(FLT_MAX), scales) << first;
    }
    nonzero_count = reduce_sum(nonzero_counts)[0];
  }
};

// Whether a result is within 1/32 ulp of a bf16 value. It may then be exact, as sums of few terms are, and
// has no rounding error of its own to cover the quantization error.
Ints is_nearly_bf16(Floats results) { return ((bit_cast_vector<Words>(results) + 0x800) & 0xf000) == 0; }

}  // namespace

// Within one K block, the error variance is each operand's squared scale times the other's squared norm, and
// the product of the two operands' `term` bounds it. By the Cauchy-Schwarz inequality, the product of the
// terms' L2 norms over the K blocks bounds the sum.
Floats add_block_variances(Floats variances, Floats scales, Floats squared_norms) {
  const Floats term = (scales * scales + squared_norms * (1 / (kMaxNorm * kMaxNorm))) / 2;
  return hypot(variances, term);
}

// A result's margin is (result / smallest result that its error allows)^2. The mean margin must reach 1 in
// every row and every column separately, since any other may be an outlier.
RejectedResults check_errors(const float* results, int64_t stride, std::span<const float> row_variances,
                             std::span<const float> column_variances, float max_relative_error) {
  const ErrorWeights by_row(row_variances);
  const ErrorWeights by_column(column_variances);
  const int64_t row_count = std::ssize(row_variances);
  const float unit = max_relative_error / estimate_dot_error(1, 1);
  RejectedResults rejected{by_row.nonfinite, by_column.nonfinite != 0, by_column.nonfinite != 0};
  std::array<Floats, kPanelColumns> row_margins;
  std::fill_n(row_margins.begin(), pad_to_vectors(row_count), Floats{});
  for (int64_t first = 0; first < std::ssize(column_variances); first += kLanes) {
    const Floats inverses = unit * load(&by_column.inverses[first]);
    Floats column_margins{};
    for (int64_t row = 0; row < row_count; ++row) {
      const Floats result = load(results + row * stride + first);
      const Floats ratio = result * by_row.inverses[row] * inverses;
      const Floats margins = is_nearly_bf16(result)       ? Floats{}
                             : ratio * ratio > kMaxMargin ? splat(kMaxMargin)
                                                          : ratio * ratio;
      column_margins += margins;
      row_margins[row] += margins;
    }
    if (find_failures(column_margins, by_row.nonzero_count * load(&by_column.is_nonzero[first])) != 0)
      rejected.has_column = true;
  }
  for (int64_t first = 0; first < row_count; first += kLanes) {
    rejected.rows |= find_failures(reduce_vectors([&](int row) { return row_margins[first + row]; }),
                                   by_column.nonzero_count * load(&by_row.is_nonzero[first]))
                     << first;
  }
  return rejected;
}

}  // namespace treadle::cpu::TREADLE_ISA
