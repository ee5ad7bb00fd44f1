// Shared declarations of the Python extension. Tensors are borrowed through DLPack's C exchange API.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "treadle/tensor.h"

namespace treadle::binding {

// Sets `tensor` to a non-owning view of a torch.Tensor, or to an absent tensor for None. Returns false for
// any other `object`.
bool borrow_tensor_view(nanobind::handle object, Tensor& tensor) noexcept;

// Binds `function` as `module.name`. Every argument accepts None, and the call releases the GIL.
template <typename Function>
void define_kernel(nanobind::module_& module, const char* name, Function function) {
  [&]<typename... Arguments>(void (*pointer)(Arguments...)) {
    module.def(name, pointer, (static_cast<void>(sizeof(Arguments)), nanobind::arg().none())...,
               nanobind::call_guard<nanobind::gil_scoped_release>());
  }(+function);
}

void bind_attention(nanobind::module_& module);
void bind_nsa(nanobind::module_& module);
void bind_matmul(nanobind::module_& module);
void bind_linear(nanobind::module_& module);
void bind_positions(nanobind::module_& module);
void bind_decoder(nanobind::module_& module);
void bind_snapshot(nanobind::module_& module);

using TensorArg = const Tensor&;

}  // namespace treadle::binding

template <>
struct nanobind::detail::type_caster<treadle::Tensor> {
  NB_TYPE_CASTER(treadle::Tensor, const_name("torch.Tensor"))

  bool from_python(handle object, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return treadle::binding::borrow_tensor_view(object, value);
  }
};
