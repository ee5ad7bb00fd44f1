#include "argument_generator.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "core/views.h"

namespace treadle::fuzz {
namespace {

constexpr int64_t kMinInteger = std::numeric_limits<int64_t>::min();
constexpr int64_t kMaxInteger = std::numeric_limits<int64_t>::max();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

constexpr std::array<int64_t, 14> kExtremeIntegers = {0,
                                                      -1,
                                                      -2,
                                                      1LL << 30,
                                                      (1LL << 31) - 129,
                                                      (1LL << 31) - 1,
                                                      1LL << 31,
                                                      -(1LL << 31) + 129,
                                                      1LL << 32,
                                                      1LL << 60,
                                                      kMaxInteger / 2,
                                                      kMaxInteger - 1,
                                                      kMaxInteger,
                                                      kMinInteger};
constexpr std::array kExtremeReals = {0.0,  -1.0,  1.0,       1e-42,      1e-300,
                                      3e38, 1e300, kInfinity, -kInfinity, kNaN};
// Sizes and strides that exceed any address space.
constexpr std::array<int64_t, 5> kOverflowingExtents = {1LL << 60, 1LL << 62, kMaxInteger, -(1LL << 61),
                                                        kMinInteger};

// Returns the offset, in elements, of the element whose row-major index is `index`.
int64_t get_element_offset(const Tensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int axis = tensor.rank - 1; axis >= 0; index /= tensor.shape[axis--])
    offset += index % tensor.shape[axis] * tensor.strides[axis];
  return offset;
}

int64_t count_elements(const Sizes& shape) {
  return std::ranges::fold_left(shape, int64_t{1}, std::multiplies{});
}

}  // namespace

int64_t ArgumentGenerator::draw_size(int64_t common_max, int64_t rare_max) {
  if (rare_max > 0 && draw_one_in(8) && rare_size_budget_-- > 0) return draw_integer(0, rare_max);
  return draw_integer(1, common_max + 1) % (common_max + 1);  // 1 once the input is exhausted
}

int64_t ArgumentGenerator::mutate_integer(int64_t valid) {
  if (!draw_one_in(32)) return valid;
  return draw_one_in(2) ? bytes_.PickValueInArray(kExtremeIntegers) : valid + draw_integer(-2, 2);
}

double ArgumentGenerator::mutate_real(double valid) {
  return draw_one_in(16) ? bytes_.PickValueInArray(kExtremeReals) : valid;
}

Tensor ArgumentGenerator::mark_as_output(const Tensor& tensor) {
  const auto* data = static_cast<const std::byte*>(tensor.data);
  for (Buffer& buffer : buffers_)
    buffer.is_output |= buffer.bytes.data() <= data && data < buffer.bytes.data() + buffer.bytes.size();
  return tensor;
}

Tensor ArgumentGenerator::make_indices(const Sizes& shape, std::vector<int64_t> values) {
  if (!values.empty() && draw_one_in(4)) {
    int64_t& value = values[draw_integer(0, std::ssize(values) - 1)];
    value = mutate_integer(value);
  }
  return make_tensor(draw_one_in(2) ? DType::kInt64 : DType::kInt32, shape, false, values);
}

Tensor ArgumentGenerator::make_random_indices(const Sizes& shape, int64_t min, int64_t max) {
  random_engine_.seed(draw_integer(1, 255));
  std::vector<int64_t> values(count_elements(shape));
  for (int64_t& value : values)
    value = std::uniform_int_distribution(min, std::max(min, max))(random_engine_);
  return make_indices(shape, values);
}

std::vector<int64_t> ArgumentGenerator::draw_permutation(int64_t count) {
  std::vector<int64_t> values(count);
  std::ranges::iota(values, 0);
  std::ranges::shuffle(values, random_engine_);
  return values;
}

bool ArgumentGenerator::is_memory_unmodified(bool include_outputs) const {
  return std::ranges::all_of(buffers_, [&](const Buffer& buffer) {
    return (buffer.is_output && !include_outputs) || buffer.bytes == buffer.original;
  });
}

Tensor ArgumentGenerator::make_tensor(DType dtype, const Sizes& shape, bool is_output,
                                      const std::vector<int64_t>& values) {
  Tensor tensor;
  tensor.dtype = dtype;
  tensor.rank = static_cast<int>(shape.size());
  std::ranges::copy(shape, tensor.shape.begin());
  if (should_corrupt()) corrupt_dtype_or_shape(tensor);
  choose_strides(tensor, is_output);
  allocate_buffer(tensor, is_output, values);
  if (should_corrupt()) corrupt_view(tensor);
  return tensor;
}

// Runs before allocation, so the buffer matches the corrupted dtype or shape.
void ArgumentGenerator::corrupt_dtype_or_shape(Tensor& tensor) {
  const int64_t kind = draw_integer(0, 2);
  if (kind == 0) {
    tensor.dtype = static_cast<DType>(draw_integer(0, std::to_underlying(DType::kOther) + 1));
  } else if (kind == 1 || tensor.rank == 0) {
    std::fill(tensor.shape.begin() + tensor.rank, tensor.shape.end(), 1);
    tensor.rank = static_cast<int>(draw_integer(0, Tensor::kMaxRank));
  } else {
    int64_t& size = tensor.shape[draw_integer(0, tensor.rank - 1)];
    size = draw_integer(0, size + 2);
  }
}

// The strides may be permuted, padded, negative or zero.
void ArgumentGenerator::choose_strides(Tensor& tensor, bool is_output) {
  const bool is_contiguous = !draw_one_in(4);
  std::array order = {4, 3, 2, 1, 0};
  if (!is_contiguous) std::swap(order[draw_integer(0, 4)], order[draw_integer(0, 4)]);
  int64_t stride = 1;
  for (const int axis : order) {
    if (axis >= tensor.rank) continue;
    const int64_t kind = is_contiguous ? 0 : draw_integer(0, 7);
    if (kind == 5) ++stride;
    tensor.strides[axis] = kind == 6 ? -stride : kind == 7 && (!is_output || draw_one_in(8)) ? 0 : stride;
    stride *= std::max<int64_t>(1, tensor.shape[axis]);
  }
}

// An empty tensor has no data, as in PyTorch.
void ArgumentGenerator::allocate_buffer(Tensor& tensor, bool is_output, const std::vector<int64_t>& values) {
  if (tensor.elements() == 0) return;
  int64_t origin_offset = 0;
  int64_t bytes = size_of(tensor.dtype);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t span = (tensor.shape[axis] - 1) * tensor.strides[axis] * size_of(tensor.dtype);
    origin_offset += std::max<int64_t>(0, -span);
    bytes += std::abs(span);
  }
  if (!buffers_.empty() && should_corrupt()) {  // alias another argument's buffer
    Buffer& other = buffers_[draw_integer(0, std::ssize(buffers_) - 1)];
    if (const int64_t spare_bytes = std::ssize(other.bytes) - bytes; spare_bytes >= 0) {
      tensor.data = other.bytes.data() + origin_offset + draw_integer(0, spare_bytes);
      other.is_output |= is_output;
      return;
    }
  }
  const int64_t misalignment = should_corrupt() ? 1 : 0;
  Buffer& buffer = buffers_.emplace_back(Buffer{std::vector<std::byte>(misalignment + bytes), {}, is_output});
  tensor.data = buffer.bytes.data() + misalignment + origin_offset;
  if (!is_output) fill_tensor(tensor, values);
  buffer.original = buffer.bytes;
}

void ArgumentGenerator::fill_tensor(const Tensor& tensor, const std::vector<int64_t>& values) {
  const Row row{static_cast<std::byte*>(tensor.data), tensor.dtype, size_of(tensor.dtype)};
  const int64_t count = tensor.elements();
  if (tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64) {
    for (int64_t i = 0; i < std::min(count, std::ssize(values)); ++i)
      row.set_integer(get_element_offset(tensor, i), values[i]);
  } else if (size_of(tensor.dtype) == 1) {
    for (int64_t i = 0; i < count; ++i)
      row.data[get_element_offset(tensor, i)] = std::byte{random_engine_() % 4 != 0};
  } else {
    // Fills about 64 elements, because only integer values determine the addresses that a kernel accesses.
    for (int64_t i = 0; i < count; i += 1 + count / 64)
      row.set(get_element_offset(tensor, i), static_cast<float>(random_engine_() % 64) / 16 - 2);
    row.set(get_element_offset(tensor, static_cast<int64_t>(random_engine_() % count)),
            static_cast<float>(mutate_real(1)));
  }
}

// Runs after allocation, and corrupts the view itself: its presence, pointer, device, rank, size or stride.
void ArgumentGenerator::corrupt_view(Tensor& tensor) {
  const int64_t axis = draw_integer(0, Tensor::kMaxRank - 1);
  switch (draw_integer(0, 5)) {
    case 0:
      tensor = {};
      break;
    case 1:
      tensor.data = nullptr;
      break;
    case 2:
      tensor.device = static_cast<Device>(draw_integer(1, 3));
      break;
    case 3:
      tensor.rank = draw_one_in(2) ? -7 : Tensor::kMaxRank + 1;
      break;
    case 4:
      tensor.shape[axis] = bytes_.PickValueInArray(kOverflowingExtents);
      tensor.strides[axis] = 0;
      break;
    default:
      tensor.strides[axis] = bytes_.PickValueInArray(kOverflowingExtents);
  }
}

}  // namespace treadle::fuzz
