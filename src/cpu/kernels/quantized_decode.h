// The steps of DecodeMainloop that are specific to a quantized cache. The GEMVs decode its elements in
// registers. A key's scale multiplies its scores, and a value's scale its probabilities.
#pragma once

#include "cpu/gemm/int8_gemv.h"
#include "cpu/kernels/kv_tile_iterator.h"
#include "cpu/kernels/query_tile_work.h"

namespace treadle::cpu::TREADLE_ISA {

class QuantizedDecode {
 public:
  // `query_tiles` has one tile per group of `item`. `int8_gemv` may be null.
  QuantizedDecode(const AttentionProblem& problem, const ForwardItem& item,
                  std::span<QueryTileWork> query_tiles, const Int8GemvKernels* int8_gemv, Scratch& scratch);

  // scores = scale * keys @ transpose(queries). A head uses integers if their error bound is within
  // tolerance.
  void compute_scores(const KvTileWork& kv_work, const GemvMatrix& scores, float scale);

  // Multiplies `probabilities` by the values' scales, with 0 in place of a scale that is not finite.
  void scale_probabilities(const KvTileWork& kv_work, const GemvMatrix& probabilities);
  // Whether that happened to head `index` of the last call.
  bool has_nonfinite_scale(int64_t index) const { return heads_[index].max_scale == kInfinity; }

  bool has_integer_axpy() const { return int8_gemv_ != nullptr; }
  // run_gemv_axpy for the result of scale_probabilities. Adds its error estimate to the softmax states.
  void run_integer_axpy(const KvTileWork& kv_work, const GemvMatrix& weights, const GemvAccumulator& outputs,
                        float* partial_sums);

  // Returns one head of a tile's values in fp32. Valid until the next call.
  RowSet dequantize_values(const KvTile& kv_tile, int64_t kv_head);

 private:
  struct GroupQueries {
    QuantizedGemvA quantized;
    bool has_floats = false;
  };
  // One head of the current KvTileWork.
  struct Head {
    float max_scale;  // of its keys, and later of its values
    bool uses_integers;
  };

  RowSet get_query_rows(int64_t group, PerLane<int64_t>& offsets) const;
  void compute_dots(const KvTileWork& kv_work, Interval heads, const GemvMatrix& scores, float scale);
  float* get_scales(int64_t head) const { return scales_ + head * (item_.plan->tile_keys + kLanes); }

  const AttentionProblem& problem_;
  const ForwardItem& item_;
  std::span<QueryTileWork> query_tiles_;
  const Int8GemvKernels* int8_gemv_;
  Scratch& scratch_;
  int64_t query_floats_;  // of each group, in each of the next two
  float* float_queries_;  // packed on first use
  float* integer_queries_ = nullptr;
  GroupQueries* queries_;
  Head* heads_;
  float* scales_;
  Floats* weight_scales_;  // per head: the largest weights, and then their quantization scales
  GemvMatrix words_{};
  float* value_buffer_ = nullptr;
};

}  // namespace treadle::cpu::TREADLE_ISA
