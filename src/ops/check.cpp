#include "ops/check.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ops/overlap.h"

namespace treadle {
namespace {

constexpr int64_t kMaxHeadDim = 1024;
// The limit on a tensor's element count and span. Byte offsets, and sums of them, then fit in 64 bits.
constexpr double kMaxExtent = 0x1p56;

std::string_view get_dtype_name(DType dtype) {
  static constexpr std::array kNames = {"float32", "bfloat16",      "float16",        "float64",
                                        "int32",   "int64",         "bool",           "int8",
                                        "uint8",   "float8_e4m3fn", "float8_e8m0fnu", "an unsupported dtype"};
  return kNames[std::to_underlying(std::min(dtype, DType::kOther))];
}

// Returns "a", "a or b", "a, b or c" and so on.
std::string format_dtype_list(std::span<const DType> dtypes) {
  const std::string_view last = get_dtype_name(dtypes.back());
  if (dtypes.size() == 1) return std::string(last);
  return std::format("{:n:s} or {}", dtypes.first(dtypes.size() - 1) | std::views::transform(get_dtype_name),
                     last);
}

std::string format_device(const Tensor& tensor) {
  if (tensor.device == Device::kCuda) return std::format("CUDA device {}", tensor.device_index);
  return tensor.device == Device::kCpu ? "the CPU" : "an unsupported device";
}

}  // namespace

std::string Check::format_message(std::string_view format, std::format_args args) const {
  return std::format("{}: {}", operator_name_, std::vformat(format, args));
}

void Check::require_same_device(NamedTensor argument) const {
  const auto& [name, tensor] = argument;
  if (!first_tensor_) {
    if (!has_backend(tensor.device)) {
      throw_error("{} is on {}, but this build supports only {}", name, format_device(tensor),
                  has_backend(Device::kCuda) ? "the CPU and CUDA" : "the CPU");
    }
    first_tensor_ = tensor;
    first_name_ = name;
  }
  const bool is_cuda = tensor.device == Device::kCuda;
  if (tensor.device != first_tensor_.device || (is_cuda && tensor.device_index != first_tensor_.device_index))
    throw_error("{} is on {}, but {} is on {}", name, format_device(tensor), first_name_,
                format_device(first_tensor_));
  require_true(!is_cuda || tensor.stream == first_tensor_.stream, "{} must be on the same stream as {}", name,
               first_name_);
  if (is_cuda) require_alignment(argument);  // a GPU faults on a misaligned element
}

// An axis of size 0 counts as size 1, because kernels still multiply the sizes and strides of the others.
void Check::require_valid_extent(NamedTensor argument) const {
  const auto& [name, tensor] = argument;
  require_true(tensor.rank < Tensor::kMaxRank, "{} must have at most 4 axes, but has {}", name, tensor.rank);
  double elements = 1;
  double span = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require_true(tensor.shape[axis] >= 0, "{} must have non-negative sizes, but axis {} has size {}", name,
                 axis, tensor.shape[axis]);
    const auto size = static_cast<double>(std::max<int64_t>(1, tensor.shape[axis]));
    elements *= size;
    span += size * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  require_true(elements <= kMaxExtent, "{} must have at most 2^56 elements, but its sizes multiply to {:g}",
               name, elements);
  require_true(span <= kMaxExtent, "{} must span at most 2^56 elements, but its strides span {:g}", name,
               span);
  require_true(tensor.data != nullptr || tensor.elements() == 0, "{} has elements but no data", name);
}

void Check::require_alignment(NamedTensor argument) const {
  require_true(reinterpret_cast<uintptr_t>(argument.tensor.data) % size_of(argument.tensor.dtype) == 0,
               "{} must be aligned to its element size of {} bytes", argument.name,
               size_of(argument.tensor.dtype));
}

void Check::require_cpu(NamedTensor argument) const {
  if (argument.tensor.device != Device::kCpu)
    throw_error("{} must be on the CPU, but is on {}", argument.name, format_device(argument.tensor));
}

void Check::require_dtype(NamedTensor argument, std::initializer_list<DType> allowed) const {
  const auto& [name, tensor] = argument;
  require_true(static_cast<bool>(tensor), "{} is required", name);
  require_same_device(argument);
  if (!std::ranges::contains(allowed, tensor.dtype)) {
    throw_error<DTypeError>("{} must be {}, but is {}", name, format_dtype_list(allowed),
                            get_dtype_name(tensor.dtype));
  }
  require_valid_extent(argument);
}

void Check::require_float(NamedTensor argument) const {
  require_dtype(argument, {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

void Check::require_float(NamedTensor argument, const Shape& expected) const {
  require_float(argument);
  require_shape(argument, expected);
}

void Check::require_float_or_float64(NamedTensor argument) const {
  require_dtype(argument, {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64});
}

void Check::require_dtype_or_float32(NamedTensor argument, DType expected) const {
  expected == DType::kFloat32 ? require_dtype(argument, {expected})
                              : require_dtype(argument, {expected, DType::kFloat32});
}

void Check::require_integer(NamedTensor argument, const Shape& expected) const {
  require_dtype(argument, {DType::kInt32, DType::kInt64});
  require_shape(argument, expected);
}

void Check::require_tensor(NamedTensor argument, DType expected_dtype, const Shape& expected) const {
  require_dtype(argument, {expected_dtype});
  require_shape(argument, expected);
}

void Check::require_shape(NamedTensor argument, const Shape& expected) const {
  if (expected.matches_tensor(argument.tensor)) return;
  throw_error("{} must have shape {}, but has {}", argument.name, expected, Shape(argument.tensor));
}

void Check::require_shape(NamedTensor argument, const Shape& alternative1, const Shape& alternative2) const {
  if (alternative1.matches_tensor(argument.tensor) || alternative2.matches_tensor(argument.tensor)) return;
  throw_error("{} must have shape {} or {}, but has {}", argument.name, alternative1, alternative2,
              Shape(argument.tensor));
}

void Check::require_broadcastable(NamedTensor argument, const Shape& target) const {
  const Tensor& tensor = argument.tensor;
  bool is_broadcastable = tensor.rank <= target.rank;
  for (int axis = -tensor.rank; is_broadcastable && axis < 0; ++axis) {
    is_broadcastable = tensor.size(axis) == 1 || tensor.size(axis) == target.sizes[target.rank + axis];
  }
  require_true(is_broadcastable, "{} must broadcast to {}, but has shape {}", argument.name, target,
               Shape(tensor));
}

void Check::require_head_dim(NamedTensor argument) const {
  const int64_t dim = argument.tensor.size(-1);
  require_true(dim >= 1 && dim <= kMaxHeadDim, "{} must have a head dimension from 1 to {}, but has {}",
               argument.name, kMaxHeadDim, dim);
}

void Check::require_no_overlap(std::span<const NamedTensor> outputs,
                               std::span<const NamedTensor> inputs) const {
  for (const NamedTensor& output : outputs) {
    if (output.tensor.elements() == 0) continue;
    require_true(!has_internal_overlap(output.tensor),
                 "{} is an output, so it must not overlap itself in memory", output.name);
    for (const auto others : {inputs, outputs.first(&output - outputs.data())}) {
      for (const NamedTensor& other : others) {
        require_true(!has_overlap(output.tensor, other.tensor),
                     "{} is an output, so it must not overlap {} in memory", output.name, other.name);
      }
    }
  }
}

Sequences Check::validate_sequences(NamedTensor tokens, NamedTensor cu_seqlens) const {
  const Tensor& tensor = tokens.tensor;
  if (!cu_seqlens.tensor) {
    require_true(tensor.rank == 4,
                 "{} must be (batch, seq, heads, dim), or (tokens, heads, dim) with {}, but has shape {}",
                 tokens.name, cu_seqlens.name, Shape(tensor));
    return {.count = tensor.size(0), .tokens = tensor.size(1)};
  }
  require_true(tensor.rank == 3, "with {}, {} must be (tokens, heads, dim), but has shape {}",
               cu_seqlens.name, tokens.name, Shape(tensor));
  require_integer(cu_seqlens, {kAny});
  const Sequences packed{.count = cu_seqlens.tensor.size(0) - 1,
                         .tokens = tensor.size(0),
                         .offsets = View<1>(cu_seqlens.tensor)};
  const Row offsets = packed.offsets.get_row();
  require_true(packed.count >= 0, "{} must start with 0, but is empty", cu_seqlens.name);
  if (!can_read_values()) return packed;
  require_true(offsets.get_integer(0) == 0, "{}[0] must be 0, but is {}", cu_seqlens.name,
               offsets.get_integer(0));
  for (int64_t i = 1; i <= packed.count; ++i) {
    require_true(offsets.get_integer(i) >= offsets.get_integer(i - 1),
                 "{} must be non-decreasing, but [{}] is {} after {}", cu_seqlens.name, i,
                 offsets.get_integer(i), offsets.get_integer(i - 1));
  }
  require_true(offsets.get_integer(packed.count) <= packed.tokens, "{} ends at {}, but {} has {} tokens",
               cu_seqlens.name, offsets.get_integer(packed.count), tokens.name, packed.tokens);
  return packed;
}

Sequences Check::validate_cache_sequences(NamedTensor cache, NamedTensor block_table, int64_t count) const {
  require_shape(cache, {block_table.tensor ? kAny : count, kAny, kAny, kAny});
  const int64_t slot_count = cache.tensor.size(1);
  if (!block_table.tensor) return {.count = count, .tokens = slot_count};
  require_integer(block_table, {count, kAny});
  const double tokens = static_cast<double>(block_table.tensor.size(1)) * static_cast<double>(slot_count);
  require_true(tokens <= kMaxExtent, "{} must cover at most 2^56 tokens per sequence, but covers {:g}",
               block_table.name, tokens);
  return {.count = count,
          .tokens = block_table.tensor.size(1) * slot_count,
          .block_table = View<2>(block_table.tensor),
          .page_size = slot_count,
          .pool_pages = cache.tensor.size(0)};
}

View<1> Check::validate_lengths(NamedTensor argument, const Sequences& sequences) const {
  require_integer(argument, {sequences.count});
  const View<1> view(argument.tensor);
  for (int64_t batch = 0; can_read_values() && batch < sequences.count; ++batch) {
    const int64_t length = view.get_row().get_integer(batch);
    const int64_t capacity = sequences[batch].capacity;
    require_true(length >= 0 && length <= capacity,
                 "{}[{}] is {}, but must be from 0 to the sequence's {} stored tokens", argument.name, batch,
                 length, capacity);
  }
  return view;
}

void Check::require_pages_in_pool(std::string_view table_name, const Sequences& sequences, int64_t batch,
                                  Interval tokens) const {
  if (!sequences.block_table || tokens.empty()) return;
  const Row table = sequences.block_table.get_row(batch);
  const int64_t end = ceil_div(tokens.end, sequences.page_size);
  for (int64_t index = tokens.begin / sequences.page_size; index < end; ++index) {
    const int64_t page = table.get_integer(index);
    if (page < 0 || page >= sequences.pool_pages) {
      throw_error("{}[{}, {}] is {}, but the pool has {} pages", table_name, batch, index, page,
                  sequences.pool_pages);
    }
  }
}

void Check::require_distinct_slots(std::string_view table_name, const Sequences& sequences,
                                   const std::function<Interval(int64_t)>& get_written_range) const {
  if (!sequences.block_table || !can_read_values()) return;
  std::vector<Slot> runs;
  for (int64_t batch = 0; batch < sequences.count; ++batch) {
    for (Interval tokens = get_written_range(batch); !tokens.empty(); tokens.begin += runs.back().run) {
      runs.push_back(sequences.get_slot(batch, tokens.begin));
      runs.back().run = std::min(runs.back().run, tokens.size());
    }
  }
  std::ranges::sort(runs, {}, [](const Slot& slot) { return std::pair(slot.page, slot.index); });
  const auto collision = std::ranges::adjacent_find(
      runs, [](const Slot& a, const Slot& b) { return a.page == b.page && a.index + a.run > b.index; });
  if (collision != runs.end())
    throw_error("{} maps two writes to slot {} of page {}", table_name, collision[1].index, collision->page);
}

}  // namespace treadle
