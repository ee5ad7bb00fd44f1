// The operands of Q @ K and P @ V. Each is packed on first use, and is quantized only where the error
// estimate is within tolerance. That choice depends on one query tile and its visible keys, and not on the
// schedule.
#pragma once

#include "cpu/gemm_counts.h"
#include "cpu/kernels/quantized_kv.h"
#include "cpu/tile/score_order.h"

namespace treadle::cpu::TREADLE_ISA {

// The queries of one query tile, in each compute type that has been needed.
struct PackedQueries {
  std::optional<PackedB> exact;
  std::optional<PackedB> quantized;
  float max_scale = 0;
};

// The exact compute type of each GEMM, used where the operands are not quantized.
struct ForwardComputeTypes {
  const ComputeTraits& scores;
  const ComputeTraits& values;
  const Int8GemvKernels* int8_gemv = nullptr;  // if set, decoding prefers these
};

// A score's absolute error becomes the output's relative error. Rounding to bf16 contributes 1.7e-3, and the
// accuracy rule allows twice that. Compressed attention also ranks its probabilities, to within 1e-3.
inline float get_max_score_error(const AttentionProblem& problem) {
  return problem.compression ? 8e-4F : 2e-3F;
}

class ForwardOperands {
 public:
  struct ScoreOperands {
    OperandA keys;
    const PackedB& queries;
  };
  struct KvRows {
    RowSet keys;
    RowSet values;
  };

  // `quantized` may be null.
  ForwardOperands(const AttentionProblem& problem, const SequencePlan& plan, const QuantizedKv* quantized,
                  ForwardComputeTypes compute_types, Scratch& scratch);
  ForwardOperands(const ForwardOperands&) = delete;
  ForwardOperands& operator=(const ForwardOperands&) = delete;
  ~ForwardOperands();

  bool is_quantized() const { return quantized_ != nullptr; }

  // Makes `kv_tile` current. `query_tiles` is the number of query tiles that will read it.
  void select_kv_tile(const KvTile& kv_tile, int64_t kv_head, int64_t query_tiles);
  // Here and below, `rows` index the current KV tile.
  ScoreOperands get_score_operands(const QueryTile& query_tile, PackedQueries& queries, Interval rows);
  PackedB get_values(Interval rows);
  // Whether get_values(rows) may contain NaN or infinity.
  bool has_nonfinite_values(Interval rows) const;
  // get_values(rows), with zeros for the non-finite elements.
  PackedB pack_finite_values(Interval rows);
  RowSet get_value_rows(Interval rows) const { return values_.get_rows().slice(rows); }

  // Returns the rows that processing `kv_tile` will read. Valid until the next call.
  KvRows get_prefetch_rows(const KvTile& kv_tile, int64_t kv_head);

 private:
  using Offsets = std::array<int64_t, kTileKeys>;

  KvRows get_records(const KvTile& kv_tile, int64_t kv_head, Offsets& offsets) const;
  void count_gemm(const ComputeTraits& compute) { ++(is_fallback(compute) ? counts_.fp32 : counts_.paired); }
  bool has_quantized_values(Interval rows) const;
  PackedB pack_exact_values(const RowSet& rows);
  PackedB pack_queries(const QueryTile& query_tile, const ComputeTraits& compute);

  const AttentionProblem& problem_;
  const SequencePlan& plan_;
  const QuantizedKv* quantized_;  // null unless it contains this sequence
  ForwardComputeTypes compute_types_;
  Scratch& scratch_;
  float* key_buffer_;
  float* value_buffer_;
  float* quantized_buffer_ = nullptr;    // for values
  float* dequantized_values_ = nullptr;  // only for a quantized cache
  FiniteCopier finite_copier_;

  RowSet keys_;
  OperandRows values_;
  bool is_reused_ = false;
  std::optional<OperandA> exact_keys_;
  std::optional<PackedB> exact_values_;

  KvRows records_;
  std::optional<PackedB> quantized_values_;
  Offsets offsets_, next_offsets_;
  std::array<float, kTileKeys + kLanes> key_scales_, value_scales_, value_norms_;
  GemmCounts counts_;
};

}  // namespace treadle::cpu::TREADLE_ISA
