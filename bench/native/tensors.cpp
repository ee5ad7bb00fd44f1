#include "tensors.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <memory_resource>
#include <random>

#include "core/elements.h"

namespace bench {
namespace {

using treadle::DType;
using treadle::Tensor;

constexpr int64_t kAlignment = 64;  // bytes, as in PyTorch's CPU allocator
// Generating gigabytes of random values would take longer than the benchmark, so they repeat with this
// period, in elements. It is prime so that rows differ.
constexpr int64_t kPeriod = 131071;

const std::vector<std::byte>& get_random_period(DType dtype) {
  static std::map<DType, std::vector<std::byte>> periods;
  std::vector<std::byte>& period = periods[dtype];
  if (!period.empty()) return period;
  period.resize(kPeriod * size_of(dtype));
  std::mt19937 generator;
  std::normal_distribution<float> normal;
  for (int64_t index = 0; index < kPeriod; ++index)
    treadle::write_float(&period[index * size_of(dtype)], dtype, normal(generator));
  return period;
}

}  // namespace

Tensor make_empty_tensor(DType dtype, Shape shape) {
  static std::pmr::monotonic_buffer_resource memory;
  Tensor tensor(nullptr, dtype, shape);
  tensor.data = memory.allocate(tensor.elements() * size_of(dtype), kAlignment);
  return tensor;
}

Tensor make_random_tensor(DType dtype, Shape shape) {
  static std::mt19937 generator;
  const Tensor tensor = make_empty_tensor(dtype, shape);
  const std::vector<std::byte>& period = get_random_period(dtype);
  const int64_t bytes = tensor.elements() * size_of(dtype);
  // Each tensor starts at a random offset in the period, so that q and k differ.
  int64_t start = std::uniform_int_distribution<int64_t>(0, kPeriod - 1)(generator) * size_of(dtype);
  for (int64_t offset = 0; offset < bytes; start = 0) {
    const int64_t length = std::min(std::ssize(period) - start, bytes - offset);
    std::memcpy(static_cast<std::byte*>(tensor.data) + offset, &period[start], length);
    offset += length;
  }
  return tensor;
}

Tensor make_index_tensor(const std::vector<int64_t>& values, Shape shape) {
  const Tensor tensor = make_empty_tensor(DType::kInt64, shape);
  std::ranges::copy(values, static_cast<int64_t*>(tensor.data));
  return tensor;
}

Tensor make_index_tensor(const std::vector<int64_t>& values) {
  return make_index_tensor(values, {std::ssize(values)});
}

}  // namespace bench
