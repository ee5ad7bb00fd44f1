// Batched GEMMs through cuBLAS. An operand with strides that it does not support is copied first.

#include <optional>

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/matrix_views.h"

namespace treadle::cuda {
namespace {

// The transposes of a batch, as column-major matrices, if its rows are dense enough.
std::optional<BlasMatrix> try_row_major(const View<4>& view) {
  const int64_t size = size_of(view.dtype);
  const int64_t leading = view.shape[2] == 1 ? view.get_width() : view.strides[2] / size;
  if ((view.get_width() > 1 && view.strides[3] != size) || leading < view.get_width() || view.strides[1] < 0)
    return std::nullopt;
  return BlasMatrix{view.data, view.dtype, false, leading, view.strides[1] / size};
}

struct BlasOperand {
  ScratchTensor copy;
  BlasMatrix matrix{};

  explicit BlasOperand(const View<4>& view) {
    if (const std::optional<BlasMatrix> direct = try_row_major(view)) {
      matrix = *direct;
    } else if (const std::optional<BlasMatrix> transposed = try_row_major(view.transposed(2, 3))) {
      matrix = *transposed;
      matrix.is_transposed = true;
    } else {
      copy = ScratchTensor(view.dtype, view.shape);
      convert(view, 1, copy.view);
      matrix = try_row_major(copy.view).value_or(matrix);
    }
  }
};

// Solves for out's transpose if only its columns are contiguous.
BatchedGemm orient_gemm(const BatchedGemm& gemm) {
  const View<4> out = make_batch_view(gemm.out, gemm.count, gemm.out_stride);
  return !try_row_major(out) && try_row_major(out.transposed(2, 3)) ? gemm.transposed() : gemm;
}

}  // namespace

void matmul(const BatchedGemm& original) {
  if (original.count == 0 || original.out.rows == 0 || original.out.columns == 0) return;
  const BatchedGemm gemm = orient_gemm(original);
  const View<4> out = make_batch_view(gemm.out, gemm.count, gemm.out_stride);
  const View<4> addend =
      gemm.beta != 0 ? make_batch_view(gemm.addend, gemm.count, gemm.addend_stride) : View<4>{};
  if (gemm.alpha == 0 || gemm.a.columns == 0) return convert(addend, gemm.beta, out);
  const BlasOperand a(make_batch_view(gemm.a, gemm.count, gemm.a_stride));
  const BlasOperand b(make_batch_view(gemm.b, gemm.count, gemm.b_stride));
  const ScratchTensor scratch = try_row_major(out) ? ScratchTensor() : ScratchTensor(out.dtype, out.shape);
  const View<4>& target = scratch.view ? scratch.view : out;
  if (addend && addend.data != target.data) convert(addend, 1, target);
  // Column-major, so this is transpose(out) = transpose(b) @ transpose(a).
  run_blas_gemm({b.matrix, a.matrix, BlasOperand(target).matrix, gemm.out.columns, gemm.out.rows,
                 gemm.a.columns, gemm.count, gemm.alpha, gemm.beta});
  if (scratch.view) convert(scratch.view, 1, out);
}

}  // namespace treadle::cuda
