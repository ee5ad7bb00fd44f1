// The validated calls of the operators other than attention, for any backend.
#pragma once

#include <vector>

#include "core/sequences.h"
#include "treadle/nsa.h"

namespace treadle {

struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;  // in bytes
  int64_t column_stride = 0;

  TREADLE_HOST_DEVICE static Matrix from_view(const View<3>& batch, int64_t index) {
    return {batch.get_row(index, 0).data,
            batch.dtype,
            batch.shape[1],
            batch.shape[2],
            batch.strides[1],
            batch.strides[2]};
  }
  TREADLE_HOST_DEVICE static Matrix from_view(const View<2>& view) {
    return {view.data, view.dtype, view.shape[0], view.shape[1], view.strides[0], view.strides[1]};
  }
  TREADLE_HOST_DEVICE Row get_row(int64_t index) const {
    return {data + index * row_stride, dtype, column_stride};
  }
  TREADLE_HOST_DEVICE Matrix transposed() const {
    return {data, dtype, columns, rows, column_stride, row_stride};
  }
  TREADLE_HOST_DEVICE Matrix get_block(Interval of_rows, Interval of_columns) const {
    return {get_row(of_rows.begin).offset_by(of_columns.begin).data,
            dtype,
            of_rows.size(),
            of_columns.size(),
            row_stride,
            column_stride};
  }
  TREADLE_HOST_DEVICE Matrix get_block(Interval of_rows) const { return get_block(of_rows, {0, columns}); }
};

// out = beta * addend + alpha * a @ b, for `count` sets of matrices at constant strides, which are in bytes.
struct BatchedGemm {
  Matrix a, b, addend, out;
  float alpha = 1;
  float beta = 0;
  int64_t count = 1;
  int64_t a_stride = 0, b_stride = 0, addend_stride = 0, out_stride = 0;

  // Returns the batch that computes transpose(out) from the transposed operands.
  BatchedGemm transposed() const {
    return {b.transposed(), a.transposed(), addend.transposed(), out.transposed(), alpha, beta, count,
            b_stride,       a_stride,       addend_stride,       out_stride};
  }
};

// Consecutive rows, given by their ends or their sizes. With neither, each batch entry is a group.
struct RowGroups {
  int64_t count = 0;
  View<1> ends, sizes;

  // Reads the ends or sizes, so only for the CPU.
  std::vector<Matrix> split(const View<3>& rows) const;
};

// y = x @ weight + bias, with a weight and a bias for each group. A view that the operator lacks is absent.
// For a gradient, y holds that of the result, and the weight or the bias receives its own.
struct GroupedProblem {
  RowGroups groups;
  View<3> x, y;
  View<2> bias;
  View<3> weight;
};

struct RotaryProblem {
  TokenView x, out;
  View<2> cos, sin;
  Sequences sequences;
  int64_t offset = 0;
  View<1> offsets;
  View<2> positions;
  bool interleaved = false;
  bool inverse = false;

  // The channels beyond the rotated ones, which are copied unless `out` is `x`.
  int64_t count_copied_channels() const {
    return x.data == out.data ? 0 : x.get_width() - 2 * cos.get_width();
  }

  TREADLE_HOST_DEVICE int64_t get_position(int64_t batch, const Extent& extent, int64_t token) const {
    if (positions) return positions.get_row(batch).get_integer(extent.start + token);
    return offset + (offsets ? offsets.get_row().get_integer(batch) : 0) + token;
  }
};

struct AppendProblem {
  TokenView k_cache, v_cache, k, v;
  Sequences cached, fresh;
  View<1> start;
  TokenView k_scales, v_scales;  // of a quantized cache: fp32, one channel wide
};

// A weighted sum of tensors with one weight per row: merge_attention, and NSA's gated sum.
struct WeightedSumProblem {
  enum class Weights : uint8_t { kSoftmax, kGiven };
  struct Part {
    TokenView rows;
    TokenView weight;  // the lse or the gate, one channel wide
  };

  Weights weights = Weights::kGiven;
  std::vector<Part> parts;
  Part result;                  // the result, or in the backward pass its gradient
  std::vector<Part> gradients;  // of the parts, in the backward pass
};

struct CompressProblem {
  nsa::Config config;
  TokenView x, y;  // in the backward pass, y is its gradient
  // Packed entries follow one another without gaps; the kernel computes their offsets.
  Sequences tokens, entries;
  View<1> entry_offsets;   // optional: receives them
  View<2> weight;          // optional
  View<1> start, lengths;  // only when appending: each sequence's tokens before and after it grew
  TokenView dx;
  View<2> dweight;
  TokenView x_scales, y_scales;  // only when appending, of each cache that is quantized

  TREADLE_HOST_DEVICE Interval get_entry_range(int64_t batch) const {
    if (!start) return {0, config.entries(tokens[batch].length)};
    return {config.entries(start.get_row().get_integer(batch)),
            config.entries(lengths.get_row().get_integer(batch))};
  }
  // Returns the entries whose compression windows contain `token`.
  TREADLE_HOST_DEVICE Interval get_covering_entries(int64_t batch, int64_t token) const {
    return get_entry_range(batch).intersect({config.entries(token), token / config.compress_stride + 1});
  }
  TREADLE_HOST_DEVICE float get_weight(int64_t offset, int64_t head) const {
    return weight ? weight.get_row(offset).get(head) : 1;
  }
  // The factor on the weighted sum: without weights, it is a mean.
  TREADLE_HOST_DEVICE float get_scale() const {
    return weight ? 1 : 1 / static_cast<float>(config.compress_block);
  }
};

}  // namespace treadle
