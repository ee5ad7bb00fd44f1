// dequantize_tensor, and the backward pass of linear layers, which dequantizes one panel of a weight at a
// time.

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/matrix_buffer.h"
#include "cpu/weights/weight_rows.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The width of a panel selects its GEMM algorithm, so it must not depend on the thread count.
constexpr int64_t kPanelBytes = 2 << 20;

}  // namespace

void dequantize_tensor(const ConversionProblem& problem) {
  const int64_t row_count = problem.values.shape[2];
  const int64_t column_count = problem.values.get_width();
  if (row_count == 0 || column_count == 0) return;
  parallel_for_ranges(
      1, column_count * size_of(problem.values.dtype),
      [&](int64_t /*index*/) { return Interval{0, problem.quantized.count_matrices() * row_count}; },
      [&](int64_t /*index*/, Interval all_rows) {
        for (int64_t index = all_rows.begin / row_count; index * row_count < all_rows.end; ++index) {
          const Interval rows = Interval{0, row_count}.intersect(
              {all_rows.begin - index * row_count, all_rows.end - index * row_count});
          dequantize_block(problem.quantized[index], rows, {0, column_count},
                           get_matrix(problem.values, index).get_block(rows));
        }
      });
}

// A bf16 gradient takes a bf16 panel, whose rounding is within the gradients' tolerance. fp16 lacks the
// range.
void linear_backward(const Projection& projection, const ComputeTraits& preferred) {
  const auto& [dx, weight, bias, dy] = projection;
  if (!weight.is_quantized()) return matmul({dy, weight.data, {}, dx}, preferred);
  if (dx.rows == 0) return;
  const DType dtype = dy.dtype == DType::kBFloat16 ? dy.dtype : DType::kFloat32;
  const int64_t row_count = weight.get_row_count();
  const int64_t panel_columns = round_up(1 + kPanelBytes / (1 + row_count * size_of(dtype)), kBlockK);
  const MatrixBuffer buffer(dtype, row_count, std::min(panel_columns, dx.columns));
  for (int64_t index = 0; index < ceil_div(dx.columns, panel_columns); ++index) {
    const Interval columns = Interval{0, dx.columns}.get_tile(index, panel_columns);
    const Matrix panel = buffer.get_matrix().get_block({0, row_count}, {0, columns.size()});
    parallel_for_ranges(
        1, columns.size() * size_of(dtype), [&](int64_t /*index*/) { return Interval{0, row_count}; },
        [&](int64_t /*index*/, Interval rows) {
          dequantize_block(weight, rows, columns, panel.get_block(rows));
        });
    matmul({dy, panel, {}, dx.get_block({0, dx.rows}, columns)}, preferred);
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
