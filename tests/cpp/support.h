// Owning tensors, and a fixture that runs a test on every CPU path in every float dtype.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <tuple>
#include <vector>

#include "core/elements.h"
#include "treadle/runtime.h"

namespace treadle::test {

// A contiguous tensor, initialized to NaN. It has no padding, so that AddressSanitizer detects any overrun.
class Array {
 public:
  Array(DType dtype, std::initializer_list<int64_t> shape)
      : view_(nullptr, dtype, shape), bytes_(view_.elements() * size_of(dtype), std::byte{0xff}) {}

  static Array make_random(DType dtype, std::initializer_list<int64_t> shape) {
    static std::mt19937 generator;  // NOLINT(cert-msc51-cpp): the same inputs in every run
    std::normal_distribution<float> normal;
    Array array(dtype, shape);
    for (int64_t i = 0; i < array.size(); ++i) array.set(i, normal(generator));
    return array;
  }

  static Array from_integers(std::initializer_list<int64_t> shape, const std::vector<int32_t>& values) {
    Array array(DType::kInt32, shape);
    std::memcpy(array.bytes_.data(), values.data(), array.bytes_.size());
    return array;
  }

  Tensor get_view() const {
    Tensor tensor = view_;
    tensor.data = const_cast<std::byte*>(bytes_.data());
    return tensor;
  }
  operator Tensor() const { return get_view(); }  // NOLINT(google-explicit-constructor)

  int64_t size() const { return view_.elements(); }
  double operator[](int64_t index) const {
    const std::byte* address = &bytes_[index * size_of(view_.dtype)];
    return view_.dtype == DType::kInt32 ? read<int32_t>(address)
                                        : static_cast<double>(read_float(address, view_.dtype));
  }
  void set(int64_t index, float value) {
    write_float(&bytes_[index * size_of(view_.dtype)], view_.dtype, value);
  }

  std::vector<double> to_vector() const {
    std::vector<double> result(size());
    for (int64_t i = 0; i < size(); ++i) result[i] = (*this)[i];
    return result;
  }

 private:
  Tensor view_;
  std::vector<std::byte> bytes_;
};

inline double compute_relative_error(const Array& actual, const std::vector<double>& exact) {
  EXPECT_EQ(actual.size(), std::ssize(exact));
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < actual.size(); ++i) {
    error += std::pow(actual[i] - exact[i], 2);
    norm += std::pow(exact[i], 2);
  }
  return std::sqrt(error / norm);
}

// The tolerance is a relative L2 error of 1e-5 in fp32, and otherwise twice the error of rounding `exact`.
inline void expect_accurate(const Array& actual, const std::vector<double>& exact) {
  Array rounded = actual;
  for (int64_t i = 0; i < rounded.size(); ++i) rounded.set(i, static_cast<float>(exact[i]));
  EXPECT_LE(compute_relative_error(actual, exact),
            actual.get_view().dtype == DType::kFloat32 ? 1e-5 : 2 * compute_relative_error(rounded, exact));
}

inline void expect_accurate_gradient(const Array& actual, const std::vector<double>& exact) {
  const DType dtype = actual.get_view().dtype;
  EXPECT_LE(compute_relative_error(actual, exact), dtype == DType::kFloat32   ? 1e-4
                                                   : dtype == DType::kFloat16 ? 2e-3
                                                                              : 1e-2);
}

template <typename Call>
std::string get_error_message(Call call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "no error";
}

class OnEveryPath : public testing::TestWithParam<std::tuple<std::string_view, DType>> {
 protected:
  void SetUp() override { set_cpu_path(std::get<0>(GetParam())); }
  static DType get_dtype() { return std::get<1>(GetParam()); }
  static Array make_random(std::initializer_list<int64_t> shape) {
    return Array::make_random(get_dtype(), shape);
  }
  static Array make_blank(std::initializer_list<int64_t> shape) { return {get_dtype(), shape}; }
};

inline auto list_isas_and_dtypes() {
  return testing::Combine(testing::ValuesIn(cpu_paths()),
                          testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));
}

}  // namespace treadle::test
