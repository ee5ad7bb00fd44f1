// The GemmQuantizer of int16 pairs.

#include <new>

#include "cpu/compute/int16_error_estimate.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

class Int16GemmQuantizer final : public GemmQuantizer {
 public:
  Int16GemmQuantizer(int64_t rows, int64_t columns, Scratch& scratch);

  void clear() override;
  void quantize_rows(PackedB& a, int64_t first_row, int64_t first_k) override;
  void quantize_columns(PackedB& b, int64_t first_k) override;
  bool accepts(const float* results, int64_t stride, Interval rows, Interval columns,
               float alpha) const override;

 private:
  void quantize(PackedB& packed, int64_t first_k, float* scales, float* variances);

  int64_t rows_;
  int64_t columns_;
  float* row_variances_;
  float* column_variances_;
  float* row_scales_;
  float* column_scales_;
  float* squares_;
};

Int16GemmQuantizer::Int16GemmQuantizer(int64_t rows, int64_t columns, Scratch& scratch)
    : rows_(rows + kLanes),
      columns_(columns),
      row_variances_(scratch.allocate(pad_to_vectors(rows_))),
      column_variances_(scratch.allocate(pad_to_vectors(columns))),
      row_scales_(scratch.allocate(kPanelColumns)),
      column_scales_(scratch.allocate(pad_to_vectors(columns))),
      squares_(scratch.allocate(std::max(kPanelColumns, pad_to_vectors(columns)))) {}

void Int16GemmQuantizer::clear() {
  fill(row_variances_, rows_, 0);
  fill(column_variances_, columns_, 0);
}

void Int16GemmQuantizer::quantize_rows(PackedB& a, int64_t first_row, int64_t first_k) {
  quantize(a, first_k, row_scales_, row_variances_ + first_row);
}

void Int16GemmQuantizer::quantize_columns(PackedB& b, int64_t first_k) {
  quantize(b, first_k, column_scales_, column_variances_);
}

void Int16GemmQuantizer::quantize(PackedB& packed, int64_t first_k, float* scales, float* variances) {
  quantize_gemm_operand(packed, scales, squares_, first_k);
  for (int64_t i = 0; i < packed.columns; i += kLanes)
    store(variances + i, add_block_variances(load(variances + i), load(scales + i), load(squares_ + i)));
}

bool Int16GemmQuantizer::accepts(const float* results, int64_t stride, Interval rows, Interval columns,
                                 float alpha) const {
  const RejectedResults rejected = check_errors(
      results, stride, {row_variances_ + rows.begin, row_variances_ + rows.end},
      {column_variances_ + columns.begin, column_variances_ + columns.end}, kMaxRelativeError / alpha);
  return rejected.rows == 0 && !rejected.has_column;
}

}  // namespace

GemmQuantizer* make_int16_gemm_quantizer(int64_t rows, int64_t columns, Scratch& scratch) {
  return new (scratch.allocate<Int16GemmQuantizer>(1)) Int16GemmQuantizer(rows, columns, scratch);
}

}  // namespace treadle::cpu::TREADLE_ISA
