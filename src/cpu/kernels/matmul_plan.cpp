#include "cpu/kernels/matmul_plan.h"

#include "cpu/gemm/quantizer.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The cost of a kGemvAxpy block, in items. Narrower blocks would make the read streams of B too short.
constexpr int64_t kStreamedItemSize = 8;
// Packing a B this small takes less time than starting the read streams.
constexpr int64_t kMaxSmallBElements = 4096;
constexpr int64_t kMaxSmallK = 32;  // for a B of up to kMaxGemvRows columns
constexpr int64_t kMinUncachedElements = 1 << 19;
constexpr int64_t kMinPrefetchedElements = 2048;  // the hardware prefetcher covers a batch of smaller ones

constexpr int64_t kTileRows = 48;  // a multiple of the register tile's height

// Computes transpose(out) instead if that fills more lanes, or makes the output rows contiguous.
BatchedGemm select_orientation(const BatchedGemm& gemm) {
  const Matrix out = gemm.out;
  const bool is_small_n = out.columns <= kMaxGemvRows && out.columns < out.rows;
  const bool is_by_column = is_transposed(out) && out.rows > kMaxGemvRows;
  return is_small_n || is_by_column ? gemm.transposed() : gemm;
}

GemmAlgorithm select_algorithm(const Matrix& a, const Matrix& b, const ComputeTraits& compute) {
  if (compute.is_quantized()) return GemmAlgorithm::kPackedB;
  const int64_t size = b.rows * b.columns;
  if (b.columns > kMaxGemvRows ? size <= kMaxSmallBElements : b.rows <= kMaxSmallK)
    return GemmAlgorithm::kPackedB;
  if (a.rows <= kMaxGemvRows) return is_transposed(b) ? GemmAlgorithm::kGemvDot : GemmAlgorithm::kGemvAxpy;
  const bool is_memory_bound = a.rows <= compute.gemv.max_axpy_rows && size >= kMinUncachedElements;
  if (!is_transposed(b) && is_memory_bound) return GemmAlgorithm::kGemvAxpy;
  const bool transposing_b_costs_more =
      a.rows <= kPanelColumns && b.columns >= 2 * a.rows && b.rows >= 4 * a.rows;
  return is_transposed(b) && transposing_b_costs_more ? GemmAlgorithm::kSwappedOperands
                                                      : GemmAlgorithm::kPackedB;
}

// The packed operands and the sums share the L2 cache. The sums of a GEMV fit the L1 cache.
void select_block_sizes(MatmulPlan& plan) {
  const int64_t rows = plan.gemm.out.rows;
  const int64_t per_word = plan.compute.elements_per_word;
  const bool is_small_m = rows <= kPanelColumns;
  const bool is_small_k = plan.gemm.a.columns <= 128 * per_word;  // a single K block
  const bool is_quantized = plan.compute.is_quantized();          // A is quantized again for each block
  plan.block_rows = ceil_div(rows, ceil_div(rows, is_quantized ? 256 : 512));
  switch (plan.algorithm) {
    case GemmAlgorithm::kPackedB:
      plan.block_columns = is_small_m || is_small_k || is_quantized ? 512 : 128;
      plan.block_k = (is_small_m ? 64 : 128) * per_word;
      break;
    case GemmAlgorithm::kGemvAxpy:
      plan.block_columns = 4096 / count_lanes(rows);
      plan.block_k = kMaxGemvTileRows;
      break;
    case GemmAlgorithm::kGemvDot:
    case GemmAlgorithm::kSwappedOperands:
      plan.block_columns = kMaxGemvTileRows;
      plan.block_k = 1024 * per_word;
      break;
  }
}

// Halves the blocks until there are enough for the threads.
void shrink_blocks(MatmulPlan& plan, int64_t block_cost) {
  const int64_t matrix_cost = estimate_cost(plan.gemm) / plan.gemm.count;
  while (matrix_cost / (plan.count_row_blocks() * plan.count_column_blocks()) > block_cost) {
    if (plan.block_rows > std::max(plan.block_columns, kPanelColumns)) {
      plan.block_rows = ceil_div(plan.block_rows, 2);
    } else if (plan.block_columns > kPanelColumns) {
      plan.block_columns /= 2;
    } else {
      break;
    }
  }
}

int64_t select_tile_rows(const MatmulPlan& plan) {
  const int64_t rows = plan.gemm.out.rows;
  // Equal tiles, because the error estimate would often reject a last tile of very few rows.
  if (plan.compute.is_quantized()) return ceil_div(rows, ceil_div(rows, kTileRows));
  if (is_transposed(plan.gemm.a)) return kPanelColumns;  // packed as one column panel
  return plan.block_columns > 4 * kPanelColumns && rows > kPanelColumns ? kTileRows / 2 : 2 * kTileRows;
}

bool is_supported(const BatchedGemm& gemm, const ComputeTraits& compute) {
  return compute.supports_dtype(gemm.a.dtype) && compute.supports_dtype(gemm.b.dtype) &&
         (!compute.is_quantized() || compute.quantizer->supports_gemm(gemm));
}

}  // namespace

MatmulPlan::MatmulPlan(const BatchedGemm& argument, const ComputeTraits& preferred, int64_t item_cost)
    : gemm(select_orientation(argument)),
      compute(is_supported(gemm, preferred) ? preferred : get_fallback_compute()),
      algorithm(select_algorithm(gemm.a, gemm.b, compute)) {
  select_block_sizes(*this);
  shrink_blocks(*this, item_cost * (algorithm == GemmAlgorithm::kGemvAxpy ? kStreamedItemSize : 1));
  block_columns = round_up(ceil_div(gemm.out.columns, count_column_blocks()), kPanelColumns);
  tile_rows = select_tile_rows(*this);
  if (compute.is_quantized()) block_rows = round_up(block_rows, tile_rows);
  prefetches = gemm.b.rows * gemm.b.columns >= kMinPrefetchedElements;
  item_blocks = std::max<int64_t>(1, item_cost / (estimate_cost(gemm) / count_blocks()));
}

void MatmulPlan::locate_block(int64_t index, BatchedGemm& block) const {
  Interval rows{0, gemm.out.rows};
  Interval columns{0, gemm.out.columns};
  if (rows.end > block_rows || columns.end > block_columns) {
    const int64_t block_index = index % (count_row_blocks() * count_column_blocks());
    index /= count_row_blocks() * count_column_blocks();
    rows = rows.get_tile(block_index % count_row_blocks(), block_rows);
    columns = columns.get_tile(block_index / count_row_blocks(), block_columns);
  }
  block = gemm;
  restrict_to_block(block, index, rows, columns);
}

// Reading a matrix costs about as much as multiplying it by this many rows.
int64_t estimate_cost(const BatchedGemm& gemm) {
  constexpr int64_t kReadCostInRows = 16;
  return gemm.count * (gemm.out.rows + kReadCostInRows) * gemm.out.columns * (gemm.a.columns + 1);
}

BatchedGemm get_gemm_block(BatchedGemm gemm, int64_t index, Interval rows, Interval columns) {
  restrict_to_block(gemm, index, rows, columns);
  return gemm;
}

}  // namespace treadle::cpu::TREADLE_ISA
