// Argument validation. Each error message names the operator, the argument, and the expected and actual
// values.
#pragma once

#include <format>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/backend.h"
#include "ops/shape.h"

namespace treadle {

// An argument, with the name that error messages use for it.
struct NamedTensor {
  std::string_view name;
  const Tensor& tensor;
};

// Validates the arguments of one operator call, and dispatches its kernel. The first tensor whose dtype is
// checked determines the device and stream of the call.
class Check {
 public:
  explicit Check(std::string_view operator_name) : operator_name_(operator_name) {}

  // Throws `Error` with the message "<operator>: <formatted text>".
  template <typename Error = std::invalid_argument, typename... Args>
  [[noreturn, gnu::cold, gnu::noinline]] void throw_error(std::format_string<const Args&...> format,
                                                          const Args&... args) const {
    throw Error(format_message(format.get(), std::make_format_args(args...)));
  }

  // `args` are evaluated on every call but formatted only on failure, so pass values that do not allocate.
  template <typename... Args>
  void require_true(bool condition, std::format_string<const Args&...> format, const Args&... args) const {
    if (!condition) throw_error(format, args...);
  }

  // Reading an integer tensor on a GPU would synchronize the stream. There the methods below skip their
  // checks of values, and the kernels assert them instead.
  bool can_read_values() const { return first_tensor_.device == Device::kCpu; }

  // Runs `kernel` on the backend of the checked tensors. Rethrows `Unsupported` with the operator's name.
  template <typename Kernel, typename... Problem>
  void run_kernel(Kernel Kernels::* kernel, const Problem&... problem) const {
    const auto call = [&](const Kernels& kernels) { (kernels.*kernel)(problem...); };
    try {
      dispatch_to_backend(first_tensor_, std::cref(call));
    } catch (const Unsupported& error) {
      throw_error("{}", error.what());
    }
  }

  void require_cpu(NamedTensor argument) const;

  // These also require that the tensor is present, is on the call's device, and has a valid extent. Call one
  // before any other method reads the tensor's shape. "float" is fp32, bf16 or fp16.
  void require_dtype(NamedTensor argument, std::initializer_list<DType> allowed) const;
  void require_float(NamedTensor argument) const;
  void require_float(NamedTensor argument, const Shape& expected) const;
  void require_float_or_float64(NamedTensor argument) const;
  void require_dtype_or_float32(NamedTensor argument, DType expected) const;
  void require_integer(NamedTensor argument, const Shape& expected) const;
  void require_tensor(NamedTensor argument, DType expected_dtype, const Shape& expected) const;
  void require_like(NamedTensor argument, const Tensor& prototype) const {
    require_tensor(argument, prototype.dtype, Shape(prototype));
  }

  void require_shape(NamedTensor argument, const Shape& expected) const;
  void require_shape(NamedTensor argument, const Shape& alternative1, const Shape& alternative2) const;
  void require_broadcastable(NamedTensor argument, const Shape& target) const;
  void require_head_dim(NamedTensor argument) const;
  void require_alignment(NamedTensor argument) const;

  // Rejects an output that overlaps itself, another output or an input. Absent tensors are skipped.
  void require_no_overlap(std::span<const NamedTensor> outputs, std::span<const NamedTensor> inputs) const;
  void require_no_overlap(std::initializer_list<NamedTensor> outputs,
                          std::initializer_list<NamedTensor> inputs) const {
    require_no_overlap(std::span(outputs), std::span(inputs));
  }

  // Returns the sequence layout of `tokens`: packed if `cu_seqlens` is present, else dense.
  Sequences validate_sequences(NamedTensor tokens, NamedTensor cu_seqlens) const;
  // Returns the layout of `count` sequences in `cache`: paged if `block_table` is present, else dense.
  Sequences validate_cache_sequences(NamedTensor cache, NamedTensor block_table, int64_t count) const;
  // Returns a view of `argument`, which must have one integer in [0, capacity] for each sequence.
  View<1> validate_lengths(NamedTensor argument, const Sequences& sequences) const;
  // Requires a valid page index in each block table entry that covers `tokens` of sequence `batch`.
  void require_pages_in_pool(std::string_view table_name, const Sequences& sequences, int64_t batch,
                             Interval tokens) const;
  // Rejects a block table that maps two tokens to one slot, among get_written_range(batch) of all sequences.
  void require_distinct_slots(std::string_view table_name, const Sequences& sequences,
                              const std::function<Interval(int64_t)>& get_written_range) const;

 private:
  // Out of line, so that the operators' files do not each compile std::vformat.
  std::string format_message(std::string_view format, std::format_args args) const;
  void require_same_device(NamedTensor argument) const;
  void require_valid_extent(NamedTensor argument) const;

  std::string_view operator_name_;
  mutable Tensor first_tensor_;
  mutable std::string_view first_name_;
};

}  // namespace treadle
