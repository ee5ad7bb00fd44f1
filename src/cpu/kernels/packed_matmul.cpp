#include "cpu/kernels/packed_matmul.h"

#include <optional>

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm_counts.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Returns the rows of the addend and of `out` that the epilogue of `rows` accesses.
std::array<RowSet, 2> get_output_rows(const BatchedGemm& block, Interval rows) {
  const bool reads_addend = block.beta != 0 && block.addend.row_stride != 0;
  return {reads_addend ? RowSet::from_matrix(block.addend).slice(rows) : RowSet{},
          RowSet::from_matrix(block.out).slice(rows)};
}

// Packs `matrix`, of either storage order, as operand B.
PackedB pack_columns(const Matrix& matrix, const ComputeTraits& compute, float* buffer) {
  return is_transposed(matrix)
             ? pack_b_transposed(get_stored_rows(matrix), compute, pad_to_vectors(matrix.columns), buffer)
             : pack_b_rows(RowSet::from_matrix(matrix), compute, buffer);
}

// A fused epilogue needs the final sums, so K must be a single block.
bool can_fuse_epilogue(const MatmulPlan& plan) {
  const GemmKernels& kernels = plan.compute.gemm;
  return kernels.can_fuse_epilogue != nullptr && plan.gemm.a.columns <= plan.block_k &&
         kernels.can_fuse_epilogue(plan.gemm);
}

}  // namespace

PackedMatmul::PackedMatmul(const MatmulPlan& plan, Scratch& scratch)
    : plan_(plan),
      a_buffer_(scratch.allocate(count_packed_floats(plan.block_rows, plan.block_k))),
      b_buffer_(scratch.allocate(count_packed_floats(plan.block_k, plan.block_columns))),
      sums_(scratch.allocate(count_packed_floats(plan.block_rows, plan.block_columns))),
      fuses_epilogue_(can_fuse_epilogue(plan)) {
  if (plan.compute.is_quantized())
    quantizer_ = plan.compute.quantizer->make_gemm_quantizer(plan.block_rows, plan.block_columns, scratch);
}

// Calls finish(sums, stride, rows) for each tile of rows, while its final sums are in the L1 cache.
template <typename Finish>
void PackedMatmul::multiply_block(const BatchedGemm& block, const BatchedGemm* next,
                                  const ComputeTraits& compute, Finish finish) {
  const int64_t k = block.a.columns;
  for (int64_t start = 0; start < k; start += plan_.block_k) {
    const Interval k_range{start, std::min(start + plan_.block_k, k)};
    const bool is_last = k_range.end == k;
    const auto next_rows =
        is_last ? get_operand_prefetch(next, 0) : get_operand_prefetch(&block, k_range.end);
    const PackedB b = pack_b(block.b, k_range, compute);
    for (int64_t first = 0; first < block.out.rows; first += plan_.tile_rows) {
      const Interval rows{first, std::min(first + plan_.tile_rows, block.out.rows)};
      float* sums = sums_ + (k > plan_.block_k ? first * b.columns : 0);
      const auto get_prefetch_slice = [&](const RowSet& set) {
        return set.slice({set.count * rows.begin / block.out.rows, set.count * rows.end / block.out.rows});
      };
      std::array<RowSet, 4> prefetch;
      if (plan_.prefetches) {
        std::array<RowSet, 2> outputs;
        if (is_last) outputs = get_output_prefetch(block, rows, next);
        prefetch = {outputs[0], outputs[1], get_prefetch_slice(next_rows[0]),
                    get_prefetch_slice(next_rows[1])};
      }
      multiply_rows(block, rows, k_range, b, sums, plan_.prefetches ? prefetch : PrefetchList{});
      if (is_last) finish(sums, b.columns, rows);
    }
  }
}

void PackedMatmul::multiply_rows(const BatchedGemm& block, Interval rows, Interval k_range, const PackedB& b,
                                 float* sums, PrefetchList prefetch) {
  Accumulator c =
      k_range.begin == 0 ? Accumulator::overwrite(sums, b.columns) : Accumulator::accumulate(sums, b.columns);
  std::optional<FusedEpilogue> epilogue;
  if (const int64_t columns = count_fused_columns(block); columns > 0) {
    c.fused_epilogue = &epilogue.emplace(
        FusedEpilogue{RowSet::from_matrix(block.out.get_block(rows, {0, columns})),
                      RowSet::from_matrix(block.addend).slice(rows), block.alpha, block.beta});
  }
  run_gemm(pack_a(block.a, rows, k_range, b), b, c, prefetch);
}

// Returns the output rows to prefetch during the GEMM of `rows`: their own, or with a fused epilogue, which
// writes those meanwhile, the next tile's.
std::array<RowSet, 2> PackedMatmul::get_output_prefetch(const BatchedGemm& block, Interval rows,
                                                        const BatchedGemm* next) const {
  if (!fuses_epilogue_) return get_output_rows(block, rows);
  const auto get_tile_outputs = [&](const BatchedGemm& gemm, int64_t first) {
    return get_output_rows(gemm, Interval{first, gemm.out.rows}.get_tile(0, plan_.tile_rows));
  };
  if (rows.end < block.out.rows) return get_tile_outputs(block, rows.end);
  return next != nullptr ? get_tile_outputs(*next, 0) : std::array<RowSet, 2>{};
}

// Returns the number of leading columns that the microkernel writes to `out` itself.
int64_t PackedMatmul::count_fused_columns(const BatchedGemm& block) const {
  return fuses_epilogue_ ? round_down(block.out.columns, kPanelColumns) : 0;
}

// Returns the rows of B and A in the K block that starts at `first`, if they are to be prefetched.
std::array<RowSet, 2> PackedMatmul::get_operand_prefetch(const BatchedGemm* block, int64_t first) const {
  if (block == nullptr || !plan_.prefetches) return {};
  const Interval k = Interval{first, block->a.columns}.get_tile(0, plan_.block_k);
  return {get_stored_rows(block->b.get_block(k)), get_stored_rows(block->a.get_block({0, block->a.rows}, k))};
}

PackedB PackedMatmul::pack_b(const Matrix& b, Interval k_range, const ComputeTraits& compute) {
  PackedB packed = pack_columns(b.get_block(k_range), compute, b_buffer_);
  if (compute.is_quantized()) quantizer_->quantize_columns(packed, k_range.begin);
  return packed;
}

OperandA PackedMatmul::pack_a(const Matrix& full_a, Interval rows, Interval k_range, const PackedB& b) {
  const Matrix a = full_a.get_block(rows, k_range);
  const bool is_quantized = b.compute->is_quantized();
  if (!is_quantized && !is_transposed(a)) return view_or_pack_a(RowSet::from_matrix(a), b, a_buffer_);
  PackedB packed = pack_columns(a.transposed(), *b.compute, a_buffer_);
  if (is_quantized) quantizer_->quantize_rows(packed, rows.begin, k_range.begin);
  OperandA result = view_transposed_a(packed.words, a.rows, packed.k_stride);
  result.quantization_scales = packed.column_scales;
  return result;
}

void PackedMatmul::run(const BatchedGemm& block, const BatchedGemm* next) {
  if (quantizer_ != nullptr) quantizer_->clear();
  multiply_block(block, next, plan_.compute, [&](float* sums, int64_t stride, Interval rows) {
    if (quantizer_ != nullptr) return write_accepted(sums, stride, block, rows);
    const Interval rest{count_fused_columns(block), block.out.columns};
    if (rest.begin == 0) return run_epilogue(sums, stride, block, rows, plan_.compute);
    if (!rest.empty())
      run_epilogue(sums + rest.begin, stride, get_gemm_block(block, 0, rows, rest), {0, rows.size()},
                   plan_.compute);
  });
  if (quantizer_ == nullptr) return;
  const int64_t tiles =
      ceil_div(block.out.rows, plan_.tile_rows) * ceil_div(block.out.columns, kPanelColumns);
  add_gemm_counts({tiles - std::ssize(rejected_), std::ssize(rejected_)});
  if (!rejected_.empty()) recompute_rejected(block);
}

// Writes the tiles within tolerance, and records the others. No element is written twice, since `out` may
// alias the addend.
void PackedMatmul::write_accepted(float* sums, int64_t stride, const BatchedGemm& block, Interval rows) {
  const Interval tile_rows{0, rows.size()};
  BatchedGemm rest = get_gemm_block(block, 0, rows, {0, block.out.columns});
  if (block.beta != 0) {  // the addend may cancel the product, so the estimate must include it
    BatchedGemm to_sums = rest;
    to_sums.out = {reinterpret_cast<std::byte*>(sums),
                   DType::kFloat32,
                   tile_rows.end,
                   block.out.columns,
                   stride * kWordBytes,
                   kWordBytes};
    run_epilogue(sums, stride, to_sums, tile_rows, get_fallback_compute());
    rest.alpha = 1;
    rest.beta = 0;
  }
  for (int64_t first = 0; first < block.out.columns; first += kPanelColumns) {
    const Interval columns{first, std::min(first + kPanelColumns, block.out.columns)};
    if (quantizer_->accepts(sums + first, stride, rows, columns, block.beta != 0 ? block.alpha : 1)) {
      run_epilogue(sums + first, stride, get_gemm_block(rest, 0, tile_rows, columns), tile_rows,
                   get_fallback_compute());
    } else {
      rejected_.push_back({rows, columns});
    }
  }
}

// Recomputes the bounding rectangle of the rejected tiles in the fallback compute type, and writes those
// tiles.
void PackedMatmul::recompute_rejected(const BatchedGemm& block) {
  Tile bounds;
  for (const Tile& tile : rejected_)
    bounds = {bounds.rows.extend_to(tile.rows), bounds.columns.extend_to(tile.columns)};
  auto tile = rejected_.begin();
  multiply_block(get_gemm_block(block, 0, bounds.rows, bounds.columns), nullptr, get_fallback_compute(),
                 [&](float* sums, int64_t stride, Interval rows) {
                   for (; tile != rejected_.end() && tile->rows.begin == bounds.rows.begin + rows.begin;
                        ++tile) {
                     run_epilogue(sums + tile->columns.begin - bounds.columns.begin, stride,
                                  get_gemm_block(block, 0, tile->rows, tile->columns), {0, rows.size()},
                                  get_fallback_compute());
                   }
                 });
  rejected_.clear();
}

}  // namespace treadle::cpu::TREADLE_ISA
