// The intermediate matrices of the linear and expert layers, and the row loops between their GEMMs.
#pragma once

#include "cpu/parallel_ranges.h"
#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {

// An uninitialized row-major matrix that the threads of one call share. Its rows are padded to cache lines.
class MatrixBuffer {
 public:
  MatrixBuffer(DType dtype, int64_t rows, int64_t columns)
      : matrix_{nullptr,       dtype, rows, columns, round_up(columns * size_of(dtype), kCacheLine),
                size_of(dtype)},
        storage_(allocate_floats(rows * matrix_.row_stride / int64_t{sizeof(float)})) {
    matrix_.data = reinterpret_cast<std::byte*>(storage_.get());
  }

  const Matrix& get_matrix() const { return matrix_; }
  Matrix get_block(Interval rows) const { return matrix_.get_block(rows); }
  Row get_row(int64_t row) const { return matrix_.get_row(row); }
  float* get_floats(int64_t row) const { return reinterpret_cast<float*>(get_row(row).data); }

 private:
  Matrix matrix_;
  SharedFloats storage_;
};

// Calls visit(row) for each of `count` rows of `width` floats, in parallel.
template <typename Visit>
void parallel_for_rows(int64_t count, int64_t width, Visit visit) {
  parallel_for_ranges(
      1, 2 * width * int64_t{sizeof(float)}, [count](int64_t /*index*/) { return Interval{0, count}; },
      [&](int64_t /*index*/, Interval rows) {
        for (int64_t row = rows.begin; row < rows.end; ++row) visit(row);
      });
}

// Converts between any float dtypes.
inline void copy_row(Row from, int64_t width, Row to) {
  alignas(kCacheLine) std::array<float, 512> values;
  for (int64_t first = 0; first < width; first += std::ssize(values)) {
    const int64_t count = std::min<int64_t>(std::ssize(values), width - first);
    load_row(from.offset_by(first), count, values.data());
    store_row(values.data(), count, 1, to.offset_by(first));
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
