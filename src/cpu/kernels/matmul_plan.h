// Partitions a batch of GEMMs into cache blocks and work items.
//
// The algorithm and the K blocks depend only on the GEMM's shape, and determine the order of its sums. The
// row and column blocks also depend on the thread count, and change no bits: with a quantized compute type
// they hold whole tiles of tile_rows x kPanelColumns, whose errors are estimated separately.
#pragma once

#include "cpu/gemm/gemv.h"
#include "cpu/gemm/pack.h"
#include "cpu/storage/gemm_block.h"

namespace treadle::cpu::TREADLE_ISA {

enum class GemmAlgorithm : uint8_t {
  kPackedB,         // B is packed, and reused by many rows of A
  kGemvAxpy,        // small M: each output row is a weighted sum of B's rows
  kGemvDot,         // small M, column-major B: each output is a dot product
  kSwappedOperands  // M up to 64, column-major B: packs transpose(A), and broadcasts B
};

struct MatmulPlan {
  BatchedGemm gemm;
  const ComputeTraits& compute;
  GemmAlgorithm algorithm;
  int64_t block_rows = 0;
  int64_t block_columns = 0;
  int64_t block_k = 0;
  int64_t tile_rows = 0;  // rows per microkernel call and epilogue
  bool prefetches = false;
  int64_t item_blocks = 1;
  int64_t first_item = 0;

  // `item_cost` is in the units of estimate_cost.
  MatmulPlan(const BatchedGemm& argument, const ComputeTraits& preferred, int64_t item_cost);

  int64_t count_row_blocks() const { return ceil_div(gemm.out.rows, block_rows); }
  int64_t count_column_blocks() const { return ceil_div(gemm.out.columns, block_columns); }
  int64_t count_blocks() const { return gemm.count * count_row_blocks() * count_column_blocks(); }
  int64_t count_items() const { return ceil_div(count_blocks(), item_blocks); }
  // Sets `block` to the sub-GEMM `index`, which spans all of K.
  void locate_block(int64_t index, BatchedGemm& block) const;
};

// Returns the rows of `matrix`, or its columns if it is column-major.
inline RowSet get_stored_rows(const Matrix& matrix) {
  return RowSet::from_matrix(is_transposed(matrix) ? matrix.transposed() : matrix);
}

// Returns the estimated time, in multiply-adds.
int64_t estimate_cost(const BatchedGemm& gemm);

// Returns the sub-GEMM that computes `rows` and `columns` of batch entry `index`.
BatchedGemm get_gemm_block(BatchedGemm gemm, int64_t index, Interval rows, Interval columns);

}  // namespace treadle::cpu::TREADLE_ISA
