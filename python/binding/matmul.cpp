// Bindings of the batched and grouped GEMM operators.

#include "treadle/matmul.h"
#include "binding.h"
#include "treadle/grouped.h"

namespace treadle::binding {

void bind_matmul(nanobind::module_& module) {
  define_kernel(
      module, "baddbmm",
      [](TensorArg out, TensorArg input, TensorArg batch1, TensorArg batch2, double beta, double alpha) {
        if (!input && alpha == 1) return bmm(batch1, batch2, out);
        baddbmm(input, batch1, batch2, out, beta, alpha);
      });
  define_kernel(module, "grouped_matmul",
                [](TensorArg out, TensorArg x, TensorArg weight, TensorArg bias, TensorArg ends,
                   TensorArg sizes) { grouped_matmul(x, weight, bias, {ends, sizes}, out); });
  define_kernel(module, "grouped_matmul_weight_grad",
                [](TensorArg dweight, TensorArg x, TensorArg grad, TensorArg ends, TensorArg sizes) {
                  grouped_matmul_weight_grad(x, grad, {ends, sizes}, dweight);
                });
  define_kernel(module, "grouped_bias_add",
                [](TensorArg out, TensorArg x, TensorArg bias, TensorArg ends, TensorArg sizes) {
                  grouped_bias_add(x, bias, {ends, sizes}, out);
                });
  define_kernel(module, "grouped_bias_add_grad",
                [](TensorArg dbias, TensorArg grad, TensorArg ends, TensorArg sizes) {
                  grouped_bias_add_grad(grad, {ends, sizes}, dbias);
                });
}

}  // namespace treadle::binding
