// NSA's importance scores and top-k, from the probabilities that compressed attention has just computed.
#pragma once

#include "cpu/tile/softmax.h"

namespace treadle::cpu::TREADLE_ISA {

// A query tile's unnormalized probabilities, buffered until its softmax sums are final. Each KV tile is
// stored as [entry][lane], followed by the row maxima that it is relative to. The tiles of consecutive key
// splits are `split_stride` floats apart.
struct ProbabilityBuffer {
  float* memory = nullptr;
  int64_t lanes = 0;
  int64_t first_key = 0;
  int64_t split_keys = 0;
  int64_t split_stride = 0;

  static int64_t count_floats(int64_t keys, int64_t lanes) {
    return ceil_div(keys, kTileKeys) * count_tile_floats(lanes);
  }
  static int64_t count_tile_floats(int64_t lanes) { return kTileKeys * lanes + kQueryTileRows; }

  float* get_tile(int64_t key) const {
    key -= first_key;
    return memory + key / split_keys * split_stride + key % split_keys / kTileKeys * count_tile_floats(lanes);
  }
  float* get_max(int64_t key) const { return get_tile(key) + kTileKeys * lanes; }
};

// Receives finished query tiles in row order, and selects a query's blocks once all heads of its group have
// arrived.
class BlockSelector {
 public:
  BlockSelector(const AttentionProblem& problem, const Compression& compression, const Sequence& sequence,
                int64_t entries, Scratch& scratch);

  void add_query_tile(const QueryTile& query_tile, const SoftmaxState& state,
                      const ProbabilityBuffer& probability_buffer);

 private:
  void sum_heads(const QueryTile& query_tile, const SoftmaxState& state,
                 const ProbabilityBuffer& probability_buffer, int64_t first_lane);
  void finish_query(int64_t query, int64_t kv_head, float* totals);
  void score_blocks(const float* totals, int64_t entries, int64_t blocks);
  void select_blocks(int64_t candidates, Row indices);

  const AttentionProblem& problem_;
  const Compression& compression_;
  const nsa::Config& config_;
  const Sequence& sequence_;
  int64_t group_size_;
  int64_t stride_;               // of totals_
  int64_t max_pending_queries_;  // the most queries with rows in one vector
  float* totals_;                // [pending query][entry]: probabilities summed over heads
  float* scores_;
  int64_t rows_done_ = 0;
};

}  // namespace treadle::cpu::TREADLE_ISA
