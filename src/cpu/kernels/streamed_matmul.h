// The small-M algorithms: runs the blocks of a MatmulPlan, reading B once and in place.
#pragma once

#include "cpu/kernels/matmul_plan.h"

namespace treadle::cpu::TREADLE_ISA {

class StreamedMatmul {
 public:
  StreamedMatmul(const MatmulPlan& plan, Scratch& scratch);

  // `next` is the block that will follow, or null.
  void run(const BatchedGemm& block, const BatchedGemm* next) const;

 private:
  template <typename Visit>
  void stream_b(const BatchedGemm& block, const BatchedGemm* next, Visit visit) const;
  void multiply_by_axpy(const BatchedGemm& block, const BatchedGemm* next) const;
  void multiply_by_dot(const BatchedGemm& block, const BatchedGemm* next) const;
  void multiply_swapped(const BatchedGemm& block, const BatchedGemm* next) const;
  void write_transposed(const BatchedGemm& block) const;

  const MatmulPlan& plan_;
  float* a_buffer_;
  float* b_buffer_;
  float* sums_;
};

}  // namespace treadle::cpu::TREADLE_ISA
