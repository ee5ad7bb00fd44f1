// Bindings of the position encodings: rotary and ALiBi.

#include "binding.h"
#include "treadle/rotary.h"

namespace treadle::binding {

void bind_positions(nanobind::module_& module) {
  define_kernel(
      module, "rotary",
      [](TensorArg out, TensorArg x, TensorArg cos, TensorArg sin, TensorArg offsets, TensorArg positions,
         TensorArg cu_seqlens, int64_t offset, bool interleaved, bool inverse) {
        rotary(x, cos, sin, out, {offset, offsets, positions, cu_seqlens, interleaved, inverse});
      });
  define_kernel(module, "rotary_tables", &rotary_tables);
  define_kernel(module, "alibi_slopes", &alibi_slopes);
}

}  // namespace treadle::binding
