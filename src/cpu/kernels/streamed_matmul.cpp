#include "cpu/kernels/streamed_matmul.h"

#include "cpu/gemm/epilogue.h"

namespace treadle::cpu::TREADLE_ISA {

StreamedMatmul::StreamedMatmul(const MatmulPlan& plan, Scratch& scratch)
    : plan_(plan),
      a_buffer_(
          scratch.allocate(count_packed_floats(plan.block_rows, std::max(plan.block_k, plan.block_columns)))),
      b_buffer_(scratch.allocate(count_packed_floats(plan.block_k, kPanelColumns))),
      sums_(scratch.allocate(count_packed_floats(plan.block_rows, plan.block_columns))) {}

void StreamedMatmul::run(const BatchedGemm& block, const BatchedGemm* next) const {
  if (plan_.algorithm == GemmAlgorithm::kGemvAxpy) return multiply_by_axpy(block, next);
  plan_.algorithm == GemmAlgorithm::kGemvDot ? multiply_by_dot(block, next) : multiply_swapped(block, next);
  write_transposed(block);
}

// Calls visit(index, rows of A, rows of B, next rows of B) for each K block.
template <typename Visit>
void StreamedMatmul::stream_b(const BatchedGemm& block, const BatchedGemm* next, Visit visit) const {
  const auto get_k_range = [&](int64_t index) {
    return Interval{0, block.a.columns}.get_tile(index, plan_.block_k);
  };
  const auto get_b_rows = [&](const BatchedGemm* gemm, int64_t index) {
    return gemm != nullptr ? StreamedRows{get_stored_rows(gemm->b.get_block(get_k_range(index)))}
                           : StreamedRows{};
  };
  for (int64_t index = 0; !get_k_range(index).empty(); ++index) {
    visit(index, RowSet::from_matrix(block.a.get_block({0, block.a.rows}, get_k_range(index))),
          get_b_rows(&block, index),
          get_k_range(index + 1).empty() ? get_b_rows(next, 0) : get_b_rows(&block, index + 1));
  }
}

void StreamedMatmul::multiply_by_axpy(const BatchedGemm& block, const BatchedGemm* next) const {
  const int64_t stride = pad_to_vectors(block.out.columns);
  fill(sums_, block.out.rows * stride, 0);
  stream_b(block, next,
           [&](int64_t /*index*/, const RowSet& a, const StreamedRows& b, const StreamedRows& next_rows) {
             const int64_t lanes =
                 pack_b_transposed(a, get_fallback_compute(), pad_to_vectors(a.count), b_buffer_).columns;
             run_gemv_axpy(b, next_rows, plan_.compute, {b_buffer_, lanes}, {sums_, a.count}, a_buffer_);
           });
  run_epilogue(sums_, stride, block, {0, block.out.rows}, plan_.compute);
}

// This and multiply_swapped lay out the sums as [column][row].
void StreamedMatmul::multiply_by_dot(const BatchedGemm& block, const BatchedGemm* next) const {
  const int64_t lanes = count_lanes(block.a.rows);
  stream_b(block, next,
           [&](int64_t index, const RowSet& a, const StreamedRows& b, const StreamedRows& next_rows) {
             pack_gemv_a(a, b.rows.dtype, plan_.compute, a_buffer_);
             run_gemv_dot(b, next_rows, a_buffer_, plan_.compute, {index == 0 ? sums_ : b_buffer_, lanes}, 1);
             if (index > 0) add_row(make_float_row(b_buffer_), b.rows.count * lanes, 1, sums_);
           });
}

void StreamedMatmul::multiply_swapped(const BatchedGemm& block, const BatchedGemm* next) const {
  const int64_t lanes = count_lanes(block.a.rows);
  // Columns of B per microkernel call: a multiple of every register tile's height, and a few KiB.
  const int64_t count = lanes <= kLanes ? kFoldedRows * std::clamp<int64_t>(1024 / block.a.columns, 1, 16)
                                        : 24 * std::clamp<int64_t>(256 / block.a.columns, 1, 4);
  const auto get_b_chunk = [&](const BatchedGemm& gemm, int64_t k_block, int64_t chunk) {
    return get_stored_rows(gemm.b.get_block(Interval{0, gemm.b.rows}.get_tile(k_block, plan_.block_k),
                                            Interval{0, gemm.b.columns}.get_tile(chunk, count)));
  };
  const int64_t k_blocks = ceil_div(block.a.columns, plan_.block_k);
  const int64_t chunk_count = ceil_div(block.b.columns, count);
  for (int64_t index = 0; index < k_blocks; ++index) {
    const Matrix a =
        block.a.get_block({0, block.a.rows}, Interval{0, block.a.columns}.get_tile(index, plan_.block_k));
    const PackedB rows = pack_b_folded(RowSet::from_matrix(a), plan_.compute, lanes, a_buffer_);
    const RowSet final_prefetch =
        index + 1 < k_blocks || next == nullptr ? get_b_chunk(block, index + 1, 0) : get_b_chunk(*next, 0, 0);
    for (int64_t chunk = 0; chunk < chunk_count; ++chunk) {
      float* sums = sums_ + chunk * count * lanes;
      run_gemm(view_or_pack_a(get_b_chunk(block, index, chunk), rows, b_buffer_), rows,
               index > 0 ? Accumulator::accumulate(sums, lanes) : Accumulator::overwrite(sums, lanes),
               std::array{chunk + 1 < chunk_count ? get_b_chunk(block, index, chunk + 1) : final_prefetch});
    }
  }
}

void StreamedMatmul::write_transposed(const BatchedGemm& block) const {
  if (block.out.rows == 1) return run_epilogue(sums_, 0, block, {0, 1}, plan_.compute);
  const RowSet sums =
      RowSet::from_floats(sums_, block.out.columns, block.out.rows, count_lanes(block.a.rows));
  for (int64_t panel = 0; panel < ceil_div(sums.count, kPanelColumns); ++panel) {
    const Interval columns = Interval{0, sums.count}.get_tile(panel, kPanelColumns);
    const PackedB rows = pack_b_transposed(sums.slice(columns), get_fallback_compute(),
                                           pad_to_vectors(columns.size()), b_buffer_);
    run_epilogue(rows.words, rows.k_stride, get_gemm_block(block, 0, {0, block.out.rows}, columns),
                 {0, block.out.rows}, plan_.compute);
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
