// Sorts the slots of the expert layer by expert, and adds the results of each token's slots.
#pragma once

#include "cuda/kernels/weight_gemm.h"

namespace treadle::cuda {

// A slot is token * k + j, and a row is a position in the sorted order. The sort is stable, and the skipped
// slots come last.
struct SlotOrder {
  int32_t* slot_rows;  // -1 for a skipped slot
  int32_t* row_slots;
  int32_t* row_tokens;
  int32_t* row_experts;  // the expert count for a skipped slot
};

class SortedSlots {
 public:
  // Queues the kernel that asserts and sorts the expert indices.
  explicit SortedSlots(const MoeProblem& problem);

  const SlotOrder& get_order() const { return order_; }
  int64_t get_row_count() const { return groups_.tokens; }
  // The rows of each expert.
  const Sequences& get_groups() const { return groups_; }
  // The same, followed by a group of the skipped slots, so that they cover all rows.
  RowGroups get_covering_groups() const;

  // Returns the GEMM from the sorted rows `x` to the sorted rows `out`.
  WeightGemm make_gemm(const Matrix& x, const WeightView& weight, const View<2>& bias,
                       const Matrix& out) const;
  // The same, where `x` has a row for each token.
  WeightGemm make_gathering_gemm(const View<2>& x, const WeightView& weight, const View<2>& bias,
                                 const Matrix& out) const;
  // Allocates `column_count` results of `weight` for each row, in fp32 if its kernels can write that.
  ScratchMatrix allocate_results(const WeightView& weight, int64_t column_count) const;

  // out[token] = the sum over its slots, in order, of their weight times their row. Absent `weights` are 1.
  void sum_slots(const ScratchMatrix& rows, const View<2>& weights, const View<2>& out) const;

 private:
  DType dtype_;
  int64_t slots_per_token_;
  Buffer<int32_t> indices_;
  ScratchOffsets offsets_;
  SlotOrder order_{};
  Sequences groups_;
};

}  // namespace treadle::cuda
