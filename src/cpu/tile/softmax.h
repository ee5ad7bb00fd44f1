// The online softmax of a query tile: each row's running maximum, sum and unnormalized output.
#pragma once

#include "cpu/tile/scores.h"

namespace treadle::cpu::TREADLE_ISA {

// A view of count_floats(rows, dim) floats, so that the state of a key split can outlive its work item.
class SoftmaxState {
 public:
  static int64_t count_floats(int64_t rows, int64_t dim) {
    return 5 * pad_to_vectors(rows) + rows * pad_to_vectors(dim);
  }

  SoftmaxState() = default;
  SoftmaxState(const QueryTile& query_tile, int64_t dim, float* memory)
      : query_tile_(&query_tile),
        stride_(pad_to_vectors(dim)),
        max_(memory),
        sum_(max_ + query_tile.get_line_width()),
        rounded_sum_(sum_ + query_tile.get_line_width()),
        error_variance_(rounded_sum_ + query_tile.get_line_width()),
        error_bias_(error_variance_ + query_tile.get_line_width()),
        out_(error_bias_ + query_tile.get_line_width()) {}

  // A sink acts as a first key with a zero value. `sinks` may be absent.
  void initialize(const View<1>& sinks);

  // Converts `scores` into probabilities P relative to the new maximum, rescales the output, and adds P @
  // values. If a word of `values` has several elements, packed P goes to `words`, which may be scores.data.
  void update(const ScoreTile& scores, const PackedB& values, const DropoutKeepMask& dropout, float* words,
              PrefetchList prefetch);

  // The same with an fp32 P, except that the caller adds P @ V to get_output().
  void update_without_values(const ScoreTile& scores, const DropoutKeepMask& dropout);

  // Completes an update() that ran on a finite copy of `values`.
  void add_nonfinite_values(const RowSet& values, const TileMask& mask) {
    add_nonfinite(values, 1, mask.over_keys, out_, stride_);
  }

  // Adds the error of a P @ V that the caller computed from a rounded P. The tile has one vector per line.
  void add_error_variance(Floats variance) { store(error_variance_, load(error_variance_) + variance); }

  // Adds the state of the same rows over other keys.
  void merge(const SoftmaxState& other);

  // Whether rounding P may have broken the accuracy rule, as where values cancel or are nearly subnormal.
  bool exceeds_error_tolerance(bool has_exact_values) const;

  // Normalizes the output, and writes those of out, residual, lse and stats that are present.
  void write_output(const AttentionProblem& problem, const Sequence& sequence);

  const float* get_max() const { return max_; }
  const float* get_sum() const { return sum_; }
  float* get_output() const { return out_; }

 private:
  // Updates all but the output, writes P, and returns the factor that rescales each output row.
  PerLane<float> update_statistics(const ScoreTile& scores, const PackedB& values,
                                   const DropoutKeepMask& dropout, float* words, float* quantization_scales);

  const QueryTile* query_tile_ = nullptr;
  int64_t stride_ = 0;
  float* max_ = nullptr;
  float* sum_ = nullptr;             // of the probabilities, for lse
  float* rounded_sum_ = nullptr;     // the output's denominator
  float* error_variance_ = nullptr;  // see ProbabilitySums
  // Equal probabilities round in the same direction, so their errors do not average out. This is the signed
  // sum of the rounding errors, times the values' norm.
  float* error_bias_ = nullptr;
  float* out_ = nullptr;
};

// Returns the value to subtract from scores: their maximum, or 0 while all are masked.
TREADLE_INLINE Floats get_softmax_shift(Floats max) { return max == -kInfinity ? Floats{} : max; }

}  // namespace treadle::cpu::TREADLE_ISA
