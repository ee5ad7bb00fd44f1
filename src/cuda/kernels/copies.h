// The kernels that only move values, and the scratch tensors that they move them through.
#pragma once

#include "core/problems.h"
#include "cuda/ptx/runtime.h"

namespace treadle::cuda {

struct Padding {
  TokenView view;  // optional
  float value = 0;
};
using Paddings = std::array<Padding, 6>;

// Sets the tokens that no sequence uses.
void fill_padding(const Sequences& sequences, const Paddings& paddings);

// to = scale * from, which broadcasts and may be `to` itself. An absent `from` is zero.
void convert(const View<4>& from, float scale, const View<4>& to);

// A row-major tensor whose rows begin on whole packs.
struct ScratchTensor {
  enum Start : uint8_t { kUnset, kZeros };

  Buffer<std::byte> memory;
  View<4> view;

  ScratchTensor() = default;
  ScratchTensor(DType dtype, const std::array<int64_t, 4>& shape, Start start = kUnset);
};

// The cumulative offsets of packed sequences, for a kernel to fill.
struct ScratchOffsets {
  Buffer<int64_t> memory;
  View<1> view;

  ScratchOffsets() = default;
  explicit ScratchOffsets(int64_t sequences)
      : memory(allocate<int64_t>(sequences + 1)),
        view(Tensor(memory.get(), DType::kInt64, {sequences + 1})) {}
};

}  // namespace treadle::cuda
