// Generates arguments from the fuzzer's input. Each is corrupted with a low probability, so that most calls
// pass most checks. Buffers have no padding, so that AddressSanitizer detects any access out of bounds.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <deque>
#include <random>
#include <vector>

#include "treadle/tensor.h"

namespace treadle::fuzz {

using Sizes = std::vector<int64_t>;

class ArgumentGenerator {
 public:
  ArgumentGenerator(const uint8_t* bytes, size_t count) : bytes_(bytes, count) {}

  int64_t draw_integer(int64_t min, int64_t max) { return bytes_.ConsumeIntegralInRange(min, max); }
  bool draw_one_in(int odds) { return draw_integer(1, odds) == odds; }
  // Returns a size up to `common_max`, or rarely up to `rare_max`, which crosses the kernels' tile
  // boundaries. rare_size_budget_ limits the rare sizes of a call, and so its run time.
  int64_t draw_size(int64_t common_max, int64_t rare_max = 0);
  int64_t draw_positive_size(int64_t common_max, int64_t rare_max = 0) {
    return 1 + draw_size(common_max, rare_max);
  }
  DType draw_float_dtype() { return static_cast<DType>(draw_integer(0, 2)); }
  // Returns `float_dtype`, or the element type of a quantized cache.
  DType draw_cache_dtype(DType float_dtype) {
    return draw_one_in(3) ? (draw_one_in(2) ? DType::kInt8 : DType::kFloat8E4M3) : float_dtype;
  }

  // Return `valid`, or rarely an adjacent or extreme value.
  int64_t mutate_integer(int64_t valid);
  double mutate_real(double valid);

  Tensor make_input(DType dtype, const Sizes& shape) { return make_tensor(dtype, shape, false, {}); }
  Tensor make_output(DType dtype, const Sizes& shape) { return make_tensor(dtype, shape, true, {}); }
  Tensor make_optional_input(DType dtype, const Sizes& shape) {
    return draw_one_in(3) ? make_input(dtype, shape) : Tensor{};
  }
  Tensor make_optional_output(DType dtype, const Sizes& shape) {
    return draw_one_in(2) ? make_output(dtype, shape) : Tensor{};
  }
  // Returns the scales of a cache whose leading axes are those of `shape`, or no tensor for a float cache.
  Tensor make_cache_scales(DType cache_dtype, Sizes shape, bool is_output) {
    shape.back() = 1;
    return (size_of(cache_dtype) == 1) != should_corrupt()
               ? make_tensor(DType::kFloat32, shape, is_output, {})
               : Tensor{};
  }
  // Marks the buffer of `tensor` as writable, for an in-place call.
  Tensor mark_as_output(const Tensor& tensor);

  // `values` are in row-major order.
  Tensor make_indices(const Sizes& shape, std::vector<int64_t> values);
  Tensor make_indices(const std::vector<int64_t>& values) {
    return make_indices({std::ssize(values)}, values);
  }
  Tensor make_random_indices(const Sizes& shape, int64_t min, int64_t max);
  std::vector<int64_t> draw_permutation(int64_t count);

  // Returns whether the input buffers, and optionally the output buffers, have their initial contents.
  bool is_memory_unmodified(bool include_outputs) const;

 private:
  struct Buffer {
    std::vector<std::byte> bytes;
    std::vector<std::byte> original;
    bool is_output = false;
  };

  bool should_corrupt() { return draw_one_in(128); }
  Tensor make_tensor(DType dtype, const Sizes& shape, bool is_output, const std::vector<int64_t>& values);
  void corrupt_dtype_or_shape(Tensor& tensor);
  void choose_strides(Tensor& tensor, bool is_output);
  void allocate_buffer(Tensor& tensor, bool is_output, const std::vector<int64_t>& values);
  void fill_tensor(const Tensor& tensor, const std::vector<int64_t>& values);
  void corrupt_view(Tensor& tensor);

  FuzzedDataProvider bytes_;
  std::minstd_rand random_engine_;  // NOLINT(cert-msc51-cpp): an input must always make the same call
  std::deque<Buffer> buffers_;
  int rare_size_budget_ = 2;
};

}  // namespace treadle::fuzz
