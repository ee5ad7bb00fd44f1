// The schedule of batched and grouped matrix multiplication: plans each GEMM, and runs its blocks.

#include "cpu/gemm/epilogue.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/packed_matmul.h"
#include "cpu/kernels/streamed_matmul.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kItemsPerThread = 16;
constexpr int64_t kMinItemCost = 1 << 18;

// The `Matmul` for alpha = 0 or K = 0, where A and B must not be read.
class AddendWriter {
 public:
  AddendWriter(const MatmulPlan& plan, Scratch& scratch) : zeros_(scratch.allocate(plan.block_columns)) {
    fill(zeros_, plan.block_columns, 0);
  }

  void run(BatchedGemm block, const BatchedGemm* /*next*/) const {
    block.alpha = 0;
    run_epilogue(zeros_, 0, block, {0, block.out.rows}, get_fallback_compute());
  }

 private:
  float* zeros_;
};

template <typename Matmul>
void run_blocks(const MatmulPlan& plan, Interval indices) {
  Scratch scratch;
  Matmul matmul(plan, scratch);
  std::array<BatchedGemm, 2> blocks;
  plan.locate_block(indices.begin, blocks[indices.begin % 2]);
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const bool has_next = index + 1 < indices.end;
    if (has_next) plan.locate_block(index + 1, blocks[(index + 1) % 2]);
    matmul.run(blocks[index % 2], has_next ? &blocks[(index + 1) % 2] : nullptr);
  }
}

void run_item(const MatmulPlan& plan, int64_t item) {
  const Interval indices = Interval{0, plan.count_blocks()}.get_tile(item, plan.item_blocks);
  if (plan.gemm.alpha == 0 || plan.gemm.a.columns == 0) return run_blocks<AddendWriter>(plan, indices);
  plan.algorithm == GemmAlgorithm::kPackedB ? run_blocks<PackedMatmul>(plan, indices)
                                            : run_blocks<StreamedMatmul>(plan, indices);
}

}  // namespace

void run_gemms(std::span<const BatchedGemm> batches, const ComputeTraits& preferred) {
  int64_t cost = 0;
  for (const BatchedGemm& gemm : batches) cost += gemm.out.rows == 0 ? 0 : estimate_cost(gemm);
  const int64_t item_cost = std::max(kMinItemCost, cost / (get_max_threads() * kItemsPerThread));
  std::vector<MatmulPlan> plans;
  int64_t items = 0;
  for (const BatchedGemm& gemm : batches) {
    if (gemm.count == 0 || gemm.out.rows == 0 || gemm.out.columns == 0) continue;
    MatmulPlan& plan = plans.emplace_back(gemm, preferred, item_cost);
    plan.first_item = std::exchange(items, items + plan.count_items());
  }
  parallel_for(items, estimate_equivalent_bytes(cost), [&](int64_t index) {
    const MatmulPlan& plan = *(std::ranges::upper_bound(plans, index, {}, &MatmulPlan::first_item) - 1);
    run_item(plan, index - plan.first_item);
  });
}

void matmul(const BatchedGemm& gemm, const ComputeTraits& preferred) { run_gemms({&gemm, 1}, preferred); }

}  // namespace treadle::cpu::TREADLE_ISA
