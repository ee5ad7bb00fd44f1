#include <dlpack/dlpack.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "binding.h"
#include "cpu/huge_pages.h"
#include "ops/benchmark_hooks.h"
#include "treadle/cuda.h"
#include "treadle/runtime.h"

namespace treadle::binding {
namespace {

namespace nb = nanobind;

static_assert(DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 2, "the exchange API requires DLPack 1.2");

const DLPackExchangeAPI* exchange_api = nullptr;
PyTypeObject* tensor_type = nullptr;

void load_exchange_api() {
  nb::object type = nb::module_::import_("torch").attr("Tensor");
  const nb::object capsule = type.attr("__dlpack_c_exchange_api__");
  exchange_api =
      static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange_api == nullptr) throw nb::python_error();
  if (exchange_api->header.version.major != DLPACK_MAJOR_VERSION)
    throw nb::import_error("treadle requires a PyTorch whose DLPack exchange API has major version 1");
  tensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

struct ScratchAllocationError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Allocates from PyTorch's caching allocator on its current stream, on which every kernel is launched.
CudaAllocator::Allocation allocate_scratch(int64_t byte_count, int device_index, void* /*stream*/) {
  DLTensor prototype{.data = nullptr,
                     .device = {kDLCUDA, device_index},
                     .ndim = 1,
                     .dtype = {kDLUInt, 8, 1},
                     .shape = &byte_count,
                     .strides = nullptr,
                     .byte_offset = 0};
  DLManagedTensorVersioned* scratch = nullptr;
  std::string error_message;
  const auto set_error = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  if (exchange_api->managed_tensor_allocator(&prototype, &scratch, &error_message, set_error) == 0)
    return {static_cast<std::byte*>(scratch->dl_tensor.data) + scratch->dl_tensor.byte_offset, scratch};
  if (error_message.contains("out of memory")) throw ScratchAllocationError(error_message);
  throw std::runtime_error(error_message);
}

void release_scratch(void* handle, void* /*stream*/) {
  auto* scratch = static_cast<DLManagedTensorVersioned*>(handle);
  scratch->deleter(scratch);
}

DType convert_dtype(DLDataType dtype) {
  const auto matches = [&](DLDataTypeCode code, uint8_t bits) {
    return dtype.code == code && dtype.bits == bits;
  };
  if (matches(kDLBfloat, 16)) return DType::kBFloat16;
  if (matches(kDLFloat, 32)) return DType::kFloat32;
  if (matches(kDLFloat, 16)) return DType::kFloat16;
  if (matches(kDLFloat, 64)) return DType::kFloat64;
  if (matches(kDLInt, 32)) return DType::kInt32;
  if (matches(kDLInt, 64)) return DType::kInt64;
  if (matches(kDLInt, 8)) return DType::kInt8;
  if (matches(kDLUInt, 8)) return DType::kUInt8;
  if (matches(kDLFloat8_e4m3fn, 8)) return DType::kFloat8E4M3;
  if (matches(kDLFloat8_e8m0fnu, 8)) return DType::kFloat8E8M0;
  return matches(kDLBool, 8) ? DType::kBool : DType::kOther;
}

Device convert_device(DLDevice device) {
  if (device.device_type == kDLCPU) return Device::kCpu;
  return device.device_type == kDLCUDA ? Device::kCuda : Device::kOther;
}

// Whether the storage of `object` contains every element of `view`. Resizing a storage can violate this.
bool is_within_storage(nb::handle object, const DLTensor& view) noexcept {
  int64_t last_offset = 0;
  for (int axis = 0; axis < view.ndim; ++axis) {
    if (view.shape[axis] == 0) return true;
    last_offset += (view.shape[axis] - 1) * view.strides[axis];
  }
  try {
    last_offset += nb::cast<int64_t>(object.attr("storage_offset")());
    const auto byte_count = nb::cast<int64_t>(object.attr("untyped_storage")().attr("nbytes")());
    return last_offset < byte_count / std::max(1, view.dtype.bits / 8);
  } catch (const std::exception&) {
    return false;  // the tensor has no accessible storage
  }
}

// DLPack omits the storage size, and querying PyTorch for it would slow a small call. So the size is checked
// only for large tensors, and for addresses low enough to be a freed storage's null pointer plus an offset.
bool has_storage(nb::handle object, const DLTensor& view) noexcept {
  constexpr uintptr_t kMaxStorageBytes = uintptr_t{1} << 38;
  constexpr double kMinCheckedElements = 1 << 20;
  const double element_count = std::accumulate(view.shape, view.shape + view.ndim, 1.0, std::multiplies<>());
  const bool is_exempt =
      reinterpret_cast<uintptr_t>(view.data) > kMaxStorageBytes && element_count < kMinCheckedElements;
  return is_exempt || is_within_storage(object, view);
}

void translate_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const DTypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const ScratchAllocationError& error) {
    PyErr_SetString(nb::module_::import_("torch").attr("OutOfMemoryError").ptr(), error.what());
  }
}

}  // namespace

bool borrow_tensor_view(nb::handle object, Tensor& tensor) noexcept {
  tensor = {};
  if (object.is_none()) return true;
  if (PyObject_TypeCheck(object.ptr(), tensor_type) == 0) return false;
  DLTensor borrowed;
  if (exchange_api->dltensor_from_py_object_no_sync(object.ptr(), &borrowed) != 0) {
    PyErr_Clear();  // DLPack cannot represent the layout or dtype; the operator rejects it by name
    tensor.rank = 0;
    tensor.dtype = DType::kOther;
    return true;
  }
  // If `data` stays null, the operator rejects the tensor by name.
  if (has_storage(object, borrowed))
    tensor.data = static_cast<std::byte*>(borrowed.data) + borrowed.byte_offset;
  tensor.dtype = convert_dtype(borrowed.dtype);
  tensor.device = convert_device(borrowed.device);
  tensor.device_index = borrowed.device.device_id;
  if (borrowed.device.device_type == kDLCUDA &&
      exchange_api->current_work_stream(borrowed.device.device_type, tensor.device_index, &tensor.stream) !=
          0) {
    PyErr_Clear();
    tensor.device = Device::kOther;
  }
  tensor.rank = borrowed.ndim;
  std::copy_n(borrowed.shape, std::min(tensor.rank, Tensor::kMaxRank), tensor.shape.begin());
  std::copy_n(borrowed.strides, std::min(tensor.rank, Tensor::kMaxRank), tensor.strides.begin());
  return true;
}

}  // namespace treadle::binding

NB_MODULE(_core, module) {
  using namespace treadle;
  binding::load_exchange_api();
  set_cuda_allocator({binding::allocate_scratch, binding::release_scratch});
  nanobind::register_exception_translator(binding::translate_error);
  binding::bind_attention(module);
  binding::bind_nsa(module);
  binding::bind_matmul(module);
  binding::bind_linear(module);
  binding::bind_positions(module);
  binding::bind_decoder(module);
  binding::bind_snapshot(module);
  module.def("version", version);
  module.def("get_backends", get_backends);
  module.def("thread_count", thread_count);
  module.def("cpu_paths", cpu_paths,
             R"(Returns the names of the CPU paths (ISA variants) that this processor supports.

The last is the default.

Example:
    >>> "portable" in treadle.cpu_paths()
    True
)");
  module.def("cpu_path", cpu_path, R"(Returns the name of the CPU path (ISA variant) in use.

Example:
    >>> treadle.cpu_path() in treadle.cpu_paths()
    True
)");
  module.def("set_cpu_path", set_cpu_path, nanobind::arg("name"), R"(Selects the CPU path for every thread.

Args:
    name: One of `treadle.cpu_paths()`. Any other raises ValueError.

Example:
    >>> previous = treadle.cpu_path()
    >>> treadle.set_cpu_path("portable")
    >>> treadle.cpu_path()
    'portable'
    >>> treadle.set_cpu_path(previous)
)");
  module.def("get_cpu_identity", get_cpu_identity);
  module.def("get_cpu_compute_types", [] {
    const CpuComputeTypes types = get_cpu_compute_types();
    return nanobind::make_tuple(types.prefill, types.decoding, types.backward, types.matmul);
  });
  module.def("get_gemm_counts", [] {
    const cpu::GemmCounts counts = get_gemm_counts();
    return nanobind::make_tuple(counts.paired, counts.fp32);
  });
  module.def("measure_fma_peak", measure_fma_peak);
  module.def("measure_read_bandwidth", measure_read_bandwidth);
  module.def("has_storage", [](nanobind::handle object) {
    DLTensor view;
    if (PyObject_TypeCheck(object.ptr(), binding::tensor_type) != 0 &&
        binding::exchange_api->dltensor_from_py_object_no_sync(object.ptr(), &view) == 0) {
      return binding::has_storage(object, view);
    }
    PyErr_Clear();  // a layout that DLPack cannot represent has no single storage to check
    return true;
  });
  module.def("prefer_huge_pages", [](const Tensor& output) {
    if (output.device == Device::kCpu && output.rank < Tensor::kMaxRank)
      cpu::prefer_huge_pages(output.data, output.elements() * size_of(output.dtype));
  });
}
