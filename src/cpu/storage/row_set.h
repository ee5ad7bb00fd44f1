// RowSet: the address table through which kernels read and write tensors.
#pragma once

#include "core/problems.h"
#include "cpu/scratch.h"
#include "cpu/simd/simd.h"

namespace treadle::cpu::TREADLE_ISA {

// The prefetch distance of a single stream: long enough to hide a page walk, short enough for the L1 cache.
constexpr int64_t kPrefetchBytes = 16 << 10;

constexpr int64_t pad_to_vectors(int64_t count) { return round_up(count, kLanes); }

// `count` rows of `width` elements, at a constant stride or at the offsets in a table, which describes pages,
// selected blocks and heads alike. Strides and offsets are in bytes.
struct RowSet {
  std::byte* base = nullptr;
  int64_t row_stride = 0;
  const int64_t* offsets = nullptr;  // from `base`; if set, replaces row_stride
  int64_t count = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  int64_t channel_stride = sizeof(float);

  static RowSet from_matrix(const Matrix& matrix) {
    return {matrix.data,  matrix.row_stride,   nullptr, matrix.rows, matrix.columns,
            matrix.dtype, matrix.column_stride};
  }
  static RowSet from_floats(float* data, int64_t count, int64_t width, int64_t stride) {
    return {reinterpret_cast<std::byte*>(data), stride * int64_t{sizeof(float)}, nullptr, count, width};
  }
  // `offsets` are relative to `head` of the first token of `view`.
  static RowSet from_view(const TokenView& view, int64_t head, const int64_t* offsets, int64_t count) {
    return {view.get_row(0, 0, head).data, 0, offsets, count, view.get_width(), view.dtype, view.strides[3]};
  }

  std::byte* get_address(int64_t row) const {
    return base + (offsets != nullptr ? offsets[row] : row * row_stride);
  }
  Row operator[](int64_t row) const { return {get_address(row), dtype, channel_stride}; }
  bool is_contiguous() const { return channel_stride == size_of(dtype); }

  bool has_full_vectors(int64_t multiple = kLanes) const { return is_contiguous() && width % multiple == 0; }

  RowSet slice(Interval rows) const {
    RowSet result = *this;
    result.count = rows.size();
    if (offsets != nullptr) {
      result.offsets += rows.begin;
    } else {
      result.base += rows.begin * row_stride;
    }
    return result;
  }
};

inline bool has_full_vectors(Row row, int64_t width) { return row.is_contiguous() && width % kLanes == 0; }

inline Row make_float_row(float* data) {
  return {reinterpret_cast<std::byte*>(data), DType::kFloat32, sizeof(float)};
}

}  // namespace treadle::cpu::TREADLE_ISA
