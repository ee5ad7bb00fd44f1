// Runs a call on the CPU and on CUDA, and compares every tensor argument.
#pragma once

#include <algorithm>
#include <functional>
#include <list>
#include <memory>

#include "../cpp/support.h"
#include "cuda/ptx/launch_log.h"
#include "cuda/ptx/runtime.h"
#include "transfer.h"

namespace treadle::test {

// Hands a call copies of arrays on one device; the same copy each time for the same array.
class DeviceCopies {
 public:
  explicit DeviceCopies(Device device) : device_(device) {}

  Tensor operator()(const Array& array) {
    auto copy = std::ranges::find(copies_, &array, &Copy::original);
    if (copy == copies_.end()) {
      copy = copies_.insert(copy, {&array, array});
      if (device_ == Device::kCuda) copy->memory.reset(to_device(array.get_view().data, count_bytes(array)));
    }
    Tensor tensor = copy->host.get_view();
    tensor.device = device_;
    if (device_ == Device::kCuda) tensor.data = copy->memory.get();
    return tensor;
  }

  // In the order in which they were first asked for.
  std::vector<Array> copy_results() {
    std::vector<Array> arrays;
    for (const Copy& copy : copies_) {
      if (device_ == Device::kCuda)
        to_host(copy.host.get_view().data, copy.memory.get(), count_bytes(copy.host));
      arrays.push_back(copy.host);
    }
    return arrays;
  }

 private:
  struct Copy {
    const Array* original;
    Array host;
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, free_device};
  };

  static size_t count_bytes(const Array& array) { return array.size() * size_of(array.get_view().dtype); }

  Device device_;
  std::list<Copy> copies_;
};

// Integers, infinities and NaNs must be the same. The rest may differ by this relative L2 distance.
inline void expect_close(const Array& actual, const Array& expected, double tolerance) {
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    const bool is_same = actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]));
    const bool may_differ = std::isfinite(expected[i]) && expected.get_view().dtype != DType::kInt32;
    ASSERT_TRUE(is_same || may_differ) << "element " << i << " is " << actual[i] << ", not " << expected[i];
    error += may_differ ? std::pow(actual[i] - expected[i], 2) : 0;
    norm += may_differ ? std::pow(expected[i], 2) : 0;
  }
  EXPECT_LE(std::sqrt(error), tolerance * std::sqrt(norm));
}

using Call = std::function<void(DeviceCopies&)>;

class OnCuda : public testing::TestWithParam<DType> {
 protected:
  // The portable ISA rounds only its results.
  void SetUp() override { set_cpu_path("portable"); }
  static cuda::DeviceLimits get_limits() {
    const cuda::StreamScope scope(0, nullptr);
    return cuda::get_device_limits();
  }
  static DType dtype() { return GetParam(); }
  static Array random(std::initializer_list<int64_t> shape) { return Array::make_random(dtype(), shape); }
  static Array make_blank(std::initializer_list<int64_t> shape) { return {dtype(), shape}; }

  // The tolerance is four roundings of the dtype: one for the CPU, and up to three for a gradient on CUDA.
  static void expect_same_as_cpu(const Call& call) {
    expect_within(dtype() == DType::kFloat32 ? 1e-5 : dtype() == DType::kFloat16 ? 8.4e-4 : 6.7e-3, call);
  }

  // `tolerance` is the relative L2 distance between the results on CUDA and on the CPU.
  static void expect_within(double tolerance, const Call& call) {
    DeviceCopies cpu(Device::kCpu);
    DeviceCopies cuda(Device::kCuda);
    call(cpu);
    call(cuda);
    const std::vector<Array> expected = cpu.copy_results();
    const std::vector<Array> actual = cuda.copy_results();
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(testing::Message()
                   << "tensor " << i << " of shape " << testing::PrintToString(expected[i].get_view().shape));
      expect_close(actual[i], expected[i], tolerance);
    }
  }

  static void expect_repeatable(const Call& call) {
    std::array<DeviceCopies, 2> runs = {DeviceCopies(Device::kCuda), DeviceCopies(Device::kCuda)};
    for (DeviceCopies& run : runs) call(run);
    const std::vector<Array> first = runs[0].copy_results();
    const std::vector<Array> second = runs[1].copy_results();
    for (size_t i = 0; i < first.size(); ++i) expect_close(second[i], first[i], 0);
  }
};

inline auto list_dtypes() { return testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16); }

// Returns a view of `count` channels of `tensor`, `stride` apart, from `first` on.
inline Tensor slice_channels(Tensor tensor, int64_t first, int64_t stride, int64_t count) {
  tensor.data = static_cast<std::byte*>(tensor.data) + first * size_of(tensor.dtype);
  tensor.shape[tensor.rank - 1] = count;
  tensor.strides[tensor.rank - 1] = stride;
  return tensor;
}

}  // namespace treadle::test
