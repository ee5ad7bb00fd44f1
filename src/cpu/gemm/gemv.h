// GEMV and small-M GEMM: a few rows of A against an operand B that is read once, in place. They are bound by
// memory, and read B in the order of gemm/read_streams.h. The order of each sum depends only on the shape of
// one head.
//
// With B in the L2 cache, the arithmetic takes half as long as a read from memory at 4 rows of A, and about
// as long at 8. That sets kMaxGemvRows.
#pragma once

#include "core/attention_problem.h"
#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

// Returns the lanes for `count` rows: a power of two below kLanes, so that they tile a vector, else full
// vectors.
constexpr int64_t count_lanes(int64_t count) {
  return count < kLanes ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)))
                        : pad_to_vectors(count);
}

// Operand B: 1 to kMaxGemvTileRows rows of nonzero width, for each of `heads` independent GEMVs.
struct StreamedRows {
  RowSet rows;  // of the first head
  int64_t heads = 1;
  int64_t head_stride = 0;  // in bytes
};

// One float for each row of B and row of A, laid out as [head][row of B][lane].
struct GemvMatrix {
  float* data;
  int64_t lanes;
  int64_t head_stride = 0;  // in floats

  float* get_address(int64_t head, int64_t b_row) const { return data + head * head_stride + b_row * lanes; }
};

// `count` fp32 rows per head, laid out as [head][row][pad_to_vectors(width)].
struct GemvAccumulator {
  float* data;
  int64_t count;
  int64_t head_stride = 0;  // in floats
};

// Returns the size of one head's packed A, or of its partial sums.
constexpr int64_t count_gemv_floats(int64_t count, int64_t width) {
  return count * round_up(width, 2 * kLanes);
}

// Packs one head of A for run_gemv_dot, as count_lanes(a.count) rows.
inline void pack_gemv_a(const RowSet& a, DType b_dtype, const ComputeTraits& compute, float* buffer) {
  compute.gemv.pack_a(a, b_dtype, buffer);
}

// dots = scale * B @ transpose(A), where `a` holds the packed heads consecutively.
// `next` is the caller's next operand B, whose start is prefetched. It may be empty.
void run_gemv_dot(const StreamedRows& b, const StreamedRows& next, const float* a,
                  const ComputeTraits& compute, const GemvMatrix& dots, float scale);

// sums += transpose(weights) @ B, overwriting `weights`. With several elements per word, the weights must be
// exact in `compute`, and weights.lanes a multiple of kLanes. `buffer` holds the partial sums of every head.
void run_gemv_axpy(const StreamedRows& b, const StreamedRows& next, const ComputeTraits& compute,
                   const GemvMatrix& weights, const GemvAccumulator& sums, float* buffer);

// run_gemv_axpy in the fallback compute type, if all results are finite. Otherwise it returns false, and
// leaves `sums` and `weights` unchanged.
bool try_finite_gemv_axpy(const StreamedRows& b, const StreamedRows& next, const GemvMatrix& weights,
                          const GemvAccumulator& sums, float* buffer);

}  // namespace treadle::cpu::TREADLE_ISA
