// Keeps NaN and infinity from crossing a mask. A masked pair of a query and a key has the weight 0, but 0 *
// NaN and 0 * inf are NaN. So in a tile with masked pairs, the GEMM runs on a copy of the operand with zeros
// for its non-finite elements, which are then added for the visible pairs only.
#pragma once

#include <optional>

#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {

bool has_nonfinite(const RowSet& rows);

// The rows of an operand, with properties that are computed on first use.
class OperandRows {
 public:
  OperandRows() = default;
  explicit OperandRows(const RowSet& rows) : rows_(rows) {}

  const RowSet& get_rows() const { return rows_; }
  bool has_nonfinite() const;
  // The largest L2 norm of a finite row, or infinity if its square overflows.
  float get_max_norm() const;

 private:
  RowSet rows_;
  mutable std::optional<bool> has_nonfinite_;
  mutable std::optional<float> max_norm_;
};

// Takes its memory from `scratch` on first use, which most work items never reach.
class FiniteCopier {
 public:
  FiniteCopier(int64_t max_count, int64_t max_width, Scratch& scratch)
      : float_count_(max_count * pad_to_vectors(max_width)), scratch_(scratch) {}

  // Returns `rows` in the same dtype, with zeros for non-finite elements. Valid until the next call.
  RowSet copy_rows(const RowSet& rows);

 private:
  int64_t float_count_;
  Scratch& scratch_;
  float* buffer_ = nullptr;
};

// Which rows of operand B contribute to which output rows of a GEMM: those whose entry is not -inf.
struct PairMask {
  const float* entries;
  int64_t operand_stride;
  int64_t output_stride;
  int64_t output_count;

  bool is_visible(int64_t operand_row, int64_t output_row) const {
    return entries[operand_row * operand_stride + output_row * output_stride] != -kInfinity;
  }
};

// Adds `weight` times the non-finite elements of `rows` to the rows of `sums` that `mask` pairs them with.
// Only the sign of `weight` matters.
void add_nonfinite(const RowSet& rows, float weight, const PairMask& mask, float* sums, int64_t stride);

}  // namespace treadle::cpu::TREADLE_ISA
