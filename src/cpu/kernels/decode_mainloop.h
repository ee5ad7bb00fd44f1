// The forward mainloop for groups of up to kMaxGemvRows rows, as in decoding. All groups of a KvTileWork go
// through each GEMV together, so that the KV cache is read in address order.
#pragma once

#include "cpu/kernels/quantized_decode.h"

namespace treadle::cpu::TREADLE_ISA {

class DecodeMainloop {
 public:
  // `query_tiles` has one tile per group of `item`. Their softmax states are `state_stride` floats apart.
  DecodeMainloop(const AttentionProblem& problem, const ForwardItem& item,
                 std::span<QueryTileWork> query_tiles, int64_t state_stride,
                 ForwardComputeTypes compute_types, bool buffers_probabilities, Scratch& scratch);

  void process_kv_tile(const KvTileWork& kv_work);

 private:
  void compute_probabilities(QueryTileWork& work, const KvTile& kv_tile, float* data);
  bool try_add_values(const KvTileWork& kv_work, const QueryTileWork& first_work, bool is_masked);
  void add_finite_values(QueryTileWork& work, const RowSet& values, float* weights);

  const AttentionProblem& problem_;
  const ForwardItem& item_;
  std::span<QueryTileWork> query_tiles_;
  int64_t state_stride_;
  const ComputeTraits& compute_;
  bool buffers_probabilities_;
  Scorer scorer_;
  FiniteCopier finite_copier_;
  std::optional<QuantizedDecode> quantized_;  // for a quantized cache, in place of the next two
  int64_t query_floats_ = 0;                  // of each group
  float* queries_ = nullptr;
  GemvMatrix scores_;
  float* partial_sums_;
};

}  // namespace treadle::cpu::TREADLE_ISA
