// Position encodings: rotary (RoPE) and ALiBi. treadle/tensor.h states the rules for dtypes, outputs and
// errors.
#pragma once

#include "treadle/tensor.h"

namespace treadle {

// The options of `rotary`. All are optional, and at most one of offset, offsets and positions may be set.
struct RotaryOptions {
  int64_t offset = 0;        // the position of the first token of every sequence
  Tensor offsets;            // integer (B) or (): the position of the first token of each sequence
  Tensor positions;          // integer (B, S), (1, S), (S) or (T): the position of each token
  Tensor cu_seqlens;         // integer (B + 1): the sequence offsets of a packed x
  bool interleaved = false;  // pairs channel 2i with 2i + 1, instead of i with i + R
  bool inverse = false;      // rotates by the negated angle, which is the backward pass
};

// Rotates R channel pairs (a, b) of each head to (a * cos - b * sin, b * cos + a * sin), and copies the other
// channels. Throws std::invalid_argument if a position is outside [0, length).
//   x         float (B, S, H, D) or (T, H, D); without cu_seqlens, the latter is one sequence
//   cos, sin  (length, R) in one float dtype, with 2 * R <= D
//   out       like x; it may be the same view as x
//
// Example:
//   float cos[4], sin[4], pair[] = {1, 0};
//   const Tensor cos_table(cos, DType::kFloat32, {4, 1}), sin_table(sin, DType::kFloat32, {4, 1});
//   rotary_tables(cos_table, sin_table);
//   const Tensor x(pair, DType::kFloat32, {1, 1, 1, 2});
//   rotary(x, cos_table, sin_table, x, {.offset = 3});
//   assert(std::abs(pair[0] - std::cos(3)) < 1e-6 && std::abs(pair[1] - std::sin(3)) < 1e-6);
TREADLE_API void rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out,
                        const RotaryOptions& options = {});

// Fills `cos` and `sin`, fp32 (length, R) on the CPU. The angle of element (p, i) is p * base ** (-i / R),
// computed in fp64. `base` must be positive and finite.
TREADLE_API void rotary_tables(const Tensor& cos, const Tensor& sin, double base = 10000);

// Fills `slopes`, fp32 (H) on the CPU. If H is a power of two, slope h is 2 ** (-8 * (h + 1) / H). Otherwise
// the slopes of the next lower power of two are followed by the even-indexed slopes of the next higher one.
//
// Example:
//   float slopes[8];
//   alibi_slopes(Tensor(slopes, DType::kFloat32, {8}));
//   assert(slopes[0] == 0.5 && slopes[7] == 1.0 / 256);
TREADLE_API void alibi_slopes(const Tensor& slopes);

}  // namespace treadle
