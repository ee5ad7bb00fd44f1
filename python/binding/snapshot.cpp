// Detects changes to the attributes of a model's modules, in a small fraction of a decoding step. The weights
// evict these objects from the caches in every step, so the cost is that of the cache misses.

#include <algorithm>

#include "binding.h"

namespace treadle::binding {
namespace {

namespace nb = nanobind;

bool have_same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.dtype == b.dtype && a.rank == b.rank && a.shape == b.shape &&
         a.strides == b.strides && a.device == b.device && a.device_index == b.device_index &&
         a.stream == b.stream;
}

// Returns a number that changes with each write to `dict`, or nothing if this Python keeps none.
std::optional<uint64_t> get_dict_version([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  return std::nullopt;
#endif
}

// The contents of a list of dicts: the identity of each key and value, the class of each value, and the
// address and layout of each tensor. It holds no references. The caller keeps alive the dicts, and the
// objects whose address must not be reused. A tensor needs no reference, since one with the same view is
// equivalent.
class DictSnapshot {
 public:
  explicit DictSnapshot(const nb::list& dicts) {
    for (const nb::handle handle : dicts) {
      const auto dict = nb::cast<nb::dict>(handle);
      dicts_.push_back({dict.ptr(), get_dict_version(dict.ptr()), items_.size(), dict.size()});
      for (const auto [key, value] : dict) {
        items_.emplace_back(key.ptr(), value.ptr());
        // Only an instance of a heap type can change its class.
        if (PyType_HasFeature(Py_TYPE(value.ptr()), Py_TPFLAGS_HEAPTYPE) != 0)
          classes_.emplace_back(value.ptr(), Py_TYPE(value.ptr()));
        if (Tensor view; borrow_tensor_view(value, view) && view) tensors_.emplace_back(value.ptr(), view);
      }
    }
  }

  // The recorded values are alive once the dicts are known to hold them, so the dicts are checked first.
  bool is_current() const {
    for (const Dict& dict : dicts_) __builtin_prefetch(dict.object);
    for (const auto& [object, type] : classes_) __builtin_prefetch(object);
    if (!std::ranges::all_of(dicts_, [&](const Dict& dict) { return has_same_items(dict); })) return false;
    if (std::ranges::any_of(classes_, [](const auto& entry) { return Py_TYPE(entry.first) != entry.second; }))
      return false;
    for (const auto& [object, view] : tensors_) prefetch_tensor(object);
    return std::ranges::all_of(tensors_, [](const auto& entry) {
      Tensor view;
      return borrow_tensor_view(entry.first, view) && have_same_view(view, entry.second);
    });
  }

 private:
  struct Dict {
    PyObject* object;
    std::optional<uint64_t> version;
    size_t first_item, item_count;
  };

  bool has_same_items(const Dict& dict) const {
    if (dict.version && get_dict_version(dict.object) == dict.version) return true;
    if (static_cast<size_t>(PyDict_GET_SIZE(dict.object)) != dict.item_count) return false;
    Py_ssize_t position = 0;
    for (size_t index = 0; index < dict.item_count; ++index) {
      std::pair<PyObject*, PyObject*> item;
      PyDict_Next(dict.object, &position, &item.first, &item.second);
      if (item != items_[dict.first_item + index]) return false;
    }
    return true;
  }

  // The first field of a torch.Tensor points to its TensorImpl. If it did not, this would only be useless.
  static void prefetch_tensor(PyObject* tensor) {
    constexpr int kTensorImplBytes = 192;
    const auto* implementation = *reinterpret_cast<const std::byte* const*>(tensor + 1);
    for (int offset = 0; offset < kTensorImplBytes; offset += 64) __builtin_prefetch(implementation + offset);
  }

  std::vector<Dict> dicts_;
  std::vector<std::pair<PyObject*, PyObject*>> items_;
  std::vector<std::pair<PyObject*, PyTypeObject*>> classes_;
  std::vector<std::pair<PyObject*, Tensor>> tensors_;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  nb::class_<DictSnapshot>(module, "DictSnapshot")
      .def(nb::init<const nb::list&>())
      .def("is_current", &DictSnapshot::is_current);
}

}  // namespace treadle::binding
