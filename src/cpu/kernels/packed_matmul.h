// GemmAlgorithm::kPackedB: runs the blocks of a MatmulPlan, packing B one K block at a time.
#pragma once

#include <vector>

#include "cpu/gemm/quantizer.h"
#include "cpu/kernels/matmul_plan.h"

namespace treadle::cpu::TREADLE_ISA {

class PackedMatmul {
 public:
  PackedMatmul(const MatmulPlan& plan, Scratch& scratch);

  // `next` is the block that will follow, or null.
  void run(const BatchedGemm& block, const BatchedGemm* next);

 private:
  // The unit of the error estimate, within a block.
  struct Tile {
    Interval rows;
    Interval columns;
  };

  template <typename Finish>
  void multiply_block(const BatchedGemm& block, const BatchedGemm* next, const ComputeTraits& compute,
                      Finish finish);
  void multiply_rows(const BatchedGemm& block, Interval rows, Interval k_range, const PackedB& b, float* sums,
                     PrefetchList prefetch);
  std::array<RowSet, 2> get_output_prefetch(const BatchedGemm& block, Interval rows,
                                            const BatchedGemm* next) const;
  std::array<RowSet, 2> get_operand_prefetch(const BatchedGemm* block, int64_t first) const;
  int64_t count_fused_columns(const BatchedGemm& block) const;
  PackedB pack_b(const Matrix& b, Interval k_range, const ComputeTraits& compute);
  OperandA pack_a(const Matrix& full_a, Interval rows, Interval k_range, const PackedB& b);
  void write_accepted(float* sums, int64_t stride, const BatchedGemm& block, Interval rows);
  void recompute_rejected(const BatchedGemm& block);

  const MatmulPlan& plan_;
  float* a_buffer_;
  float* b_buffer_;
  float* sums_;
  bool fuses_epilogue_;

  // Only for a quantized compute type.
  GemmQuantizer* quantizer_ = nullptr;
  std::vector<Tile> rejected_;
};

}  // namespace treadle::cpu::TREADLE_ISA
