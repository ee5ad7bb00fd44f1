#include "treadle/matmul.h"

#include "ops/check.h"
#include "ops/overlap.h"

namespace treadle {
namespace {

void run_batched_gemm(const Check& check, const Tensor& input, const Tensor& batch1, const Tensor& batch2,
                      const Tensor& out, float beta, float alpha) {
  check.require_float({"batch1", batch1}, {kAny, kAny, kAny});
  check.require_tensor({"batch2", batch2}, batch1.dtype, {batch1.size(0), batch1.size(2), kAny});
  const Shape shape{batch1.size(0), batch1.size(1), batch2.size(2)};
  check.require_dtype_or_float32({"out (or out_dtype)", out}, batch1.dtype);
  check.require_shape({"out", out}, shape);
  if (input || beta != 0) {
    out.dtype == batch1.dtype ? check.require_dtype({"input", input}, {batch1.dtype})
                              : check.require_dtype_or_float32({"input", input}, batch1.dtype);
    check.require_broadcastable({"input", input}, shape);
  }
  const Tensor absent;
  check.require_no_overlap(
      {{"out", out}},
      {{"batch1", batch1}, {"batch2", batch2}, {"input", is_same_view(input, out) ? absent : input}});

  const View<3> a(batch1);
  const View<3> b(batch2);
  const View<3> addend(input);
  const View<3> result(out);
  const BatchedGemm gemm{Matrix::from_view(a, 0),
                         Matrix::from_view(b, 0),
                         Matrix::from_view(addend, 0),
                         Matrix::from_view(result, 0),
                         alpha,
                         beta,
                         out.size(0),
                         a.strides[0],
                         b.strides[0],
                         addend.strides[0],
                         result.strides[0]};
  check.run_kernel(&Kernels::matmul, gemm);
}

}  // namespace

void baddbmm(const Tensor& input, const Tensor& batch1, const Tensor& batch2, const Tensor& out, double beta,
             double alpha) {
  run_batched_gemm(Check("baddbmm"), input, batch1, batch2, out, static_cast<float>(beta),
                   static_cast<float>(alpha));
}

void bmm(const Tensor& batch1, const Tensor& batch2, const Tensor& out) {
  run_batched_gemm(Check("bmm"), {}, batch1, batch2, out, 0, 1);
}

}  // namespace treadle
