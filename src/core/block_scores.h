// How NSA scores its selection blocks from the probabilities of compressed entries, and which blocks are
// candidates.
#pragma once

#include "core/attention_mask.h"
#include "treadle/nsa.h"

namespace treadle {

// The non-zero band of the coefficient matrix. A block's score is the sum over `back` in [0, get_width()) of
// get_weight(back) * P[get_entry(block, back)].
struct BlockScoreWeights {
  int64_t per_block;  // entries
  int64_t per_entry;  // strides
  int64_t lead;

  constexpr explicit BlockScoreWeights(const nsa::Config& config)
      : per_block(config.select_block / config.compress_stride),
        per_entry(config.compress_block / config.compress_stride),
        lead(per_block - (config.alignment == nsa::Alignment::kOverlap ? 1 : 0)) {}

  constexpr int64_t get_width() const { return per_block + per_entry - 1; }
  constexpr int64_t get_entry(int64_t block, int64_t back) const { return block * per_block + lead - back; }
  // How many pairs m < per_block, n < per_entry sum to `back`.
  constexpr float get_weight(int64_t back) const {
    return static_cast<float>(std::min({back + 1, get_width() - back, per_block, per_entry}));
  }
};

// The blocks that have begun by a query's position.
constexpr int64_t count_candidate_blocks(const nsa::Config& config, const Sequence& sequence, int64_t query) {
  return ceil_div(std::max<int64_t>(0, sequence.first_position + query + 1), config.select_block);
}

// The candidates that are ranked by score. The first and the local blocks are always selected.
constexpr Interval get_ranked_blocks(const nsa::Config& config, int64_t candidates) {
  return {config.first_blocks, candidates - config.local_blocks};
}

constexpr int64_t count_ranked_blocks(const nsa::Config& config) {
  return config.select_count - config.first_blocks - config.local_blocks;
}

}  // namespace treadle
