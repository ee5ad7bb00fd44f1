// Non-owning strided tensor views, and the rules that all operators share:
//
// - The caller allocates the outputs. An output must not overlap itself, another output or an input, unless
//   its operator says so. All tensors of a call are on one device, and have at most 4 axes.
// - A "float" tensor is fp32, bf16 or fp16, and an "integer" tensor is int32 or int64.
// - An invalid argument throws std::invalid_argument before anything is written: DTypeError if its dtype is
//   the cause. On CUDA, an invalid value inside an integer tensor fails a device assertion instead.
// - A failed allocation of scratch memory throws std::bad_alloc.
//
// The examples in these headers assume `using namespace treadle`.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

#define TREADLE_API __attribute__((visibility("default")))

namespace treadle {

// The element type. kOther represents any type that no operator supports, so that a binding can leave the
// error message to the operator.
enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt32,
  kInt64,
  kBool,
  kInt8,  // this and the next three are for quantized tensors
  kUInt8,
  kFloat8E4M3,
  kFloat8E8M0,
  kOther
};

// The memory space of a tensor's data, which selects the backend. Every operator rejects kOther.
enum class Device : uint8_t { kCpu, kCuda, kOther };

// Returns the size of one element of `dtype` in bytes.
constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kFloat64 || dtype == DType::kInt64 ? 8 : 1;
}

// A view of memory that the caller owns. A default-constructed Tensor is absent: pass one to omit an optional
// argument. Operators write only to their outputs, although every view holds a mutable pointer.
//
// Example:
//   const float data[] = {1, 2, 3, 4, 5, 6};
//   const Tensor matrix(data, DType::kFloat32, {2, 3});
//   assert(matrix.elements() == 6 && matrix.size(-1) == 3 && matrix.stride(0) == 3);
//   assert(matrix.transposed(0, 1).stride(0) == 1 && !Tensor());
struct TREADLE_API Tensor {
  static constexpr int kMaxRank = 5;  // the capacity of `shape` and `strides`

  void* data = nullptr;           // the element at index (0, ..., 0); may be null if the tensor is empty
  DType dtype = DType::kFloat32;  // the element type
  Device device = Device::kCpu;   // where `data` is
  int device_index = 0;           // on CUDA: the device ordinal
  void* stream = nullptr;  // on CUDA: the cudaStream_t that a call runs on, the same for all of its tensors
  int rank = -1;           // the number of axes; negative if the tensor is absent
  std::array<int64_t, kMaxRank> shape{};    // the size of each axis
  std::array<int64_t, kMaxRank> strides{};  // in elements; may be zero or negative

  Tensor() = default;
  // Constructs a view of CPU memory, contiguous and row-major if `strides` is empty. Throws
  // std::invalid_argument if `shape` has more than kMaxRank axes, or `strides` has a different length.
  Tensor(const void* data, DType dtype, std::initializer_list<int64_t> shape,
         std::initializer_list<int64_t> strides = {});

  // Returns whether the tensor is present.
  explicit operator bool() const { return rank >= 0; }
  // Return the size and the stride of `axis`, which must be in [-rank, rank). Axis -1 is the last.
  int64_t size(int axis) const { return shape[axis < 0 ? axis + rank : axis]; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + rank : axis]; }
  // Returns the element count, which is 0 for an absent tensor.
  int64_t elements() const;
  // Returns a view with two axes swapped. Throws std::invalid_argument unless both are in [0, rank).
  Tensor transposed(int first_axis, int second_axis) const;
};

// Thrown for an argument whose dtype the operator does not support.
struct TREADLE_API DTypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

}  // namespace treadle
