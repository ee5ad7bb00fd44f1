// Packs rows of a tensor as operands of a tile GEMM. Each `buffer` holds at least
// count_packed_floats(rows.count, rows.width) floats. Padding is filled with zeros.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int64_t count_packed_floats(int64_t count, int64_t width) {
  return round_up(count, kPanelColumns) * round_up(width, kPanelColumns);
}

// A = rows, so K is rows.width.
OperandA pack_a_copy(const RowSet& rows, const ComputeTraits& compute, float* buffer);
// The same without a copy, if `rows` are already full words of the compute type of `b`.
OperandA view_or_pack_a(const RowSet& rows, const PackedB& b, float* buffer);

// B = transpose(rows), so K is rows.width. `columns` is rows.count, padded to full vectors.
PackedB pack_b_transposed(const RowSet& rows, const ComputeTraits& compute, int64_t columns, float* buffer);
// The same, folded (see kFold) if B is one vector wide and `compute` has a folded microkernel.
PackedB pack_b_folded(const RowSet& rows, const ComputeTraits& compute, int64_t columns, float* buffer);

// Writes transpose(rows) as fp32, with `stride` floats per row, and with both extents padded to full vectors.
// An fp32 source keeps its bits, so it may hold any words.
void transpose_rows(const RowSet& rows, float* buffer, int64_t stride);

// B = rows, so K is rows.count.
PackedB pack_b_rows(const RowSet& rows, const ComputeTraits& compute, float* buffer);
// The same for up to kTileKeys values of attention. If the error estimate of `compute` needs their squared
// norms, it writes them to `squared_norms`, padded to full vectors.
PackedB pack_values(const RowSet& rows, const ComputeTraits& compute, float* buffer, float* squared_norms);

}  // namespace treadle::cpu::TREADLE_ISA
