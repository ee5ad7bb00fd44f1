#include "cpu/kernels/block_selection.h"

#include <algorithm>
#include <numeric>

#include "core/block_scores.h"
#include "cpu/copies.h"
#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// add_weighted for a query tile of fewer than kLanes lanes.
void add_weighted_partial_vector(const float* probabilities, int64_t lanes, int64_t entries, Floats weights,
                                 std::span<float* const> totals, int64_t first_entry) {
  for (int64_t row = 0; row < std::ssize(totals); ++row) {
    for (int64_t entry = 0; entry < entries; ++entry)
      totals[row][first_entry + entry] += weights[row] * probabilities[entry * lanes + row];
  }
}

// Adds weights[row] * probabilities[entry][row] to totals[row][first_entry + entry]. Adjacent rows may share
// their totals.
void add_weighted(const float* probabilities, int64_t lanes, int64_t entries, Floats weights,
                  std::span<float* const> totals, int64_t first_entry) {
  if (lanes < kLanes)
    return add_weighted_partial_vector(probabilities, lanes, entries, weights, totals, first_entry);
  const int64_t rows = std::ssize(totals);
  const bool is_one_query = rows == kLanes && totals.front() == totals.back();
  for (int64_t entry = 0; entry < entries; entry += kLanes) {
    if (is_one_query && entry + kLanes <= entries) {  // half the shuffles of a transposition
      float* sums = totals[0] + first_entry + entry;
      store(sums, load(sums) + reduce_vectors([&](int i) {
                    return weights * load(probabilities + (entry + i) * lanes);
                  }));
      continue;
    }
    SquareTile square;
    TREADLE_UNROLL
    for (int i = 0; i < kLanes; ++i)
      square[i] = entry + i < entries ? load(probabilities + (entry + i) * lanes) : Floats{};
    transpose(square);
    Floats sum = load(totals[0] + first_entry + entry);
    TREADLE_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row >= rows) continue;
      sum += weights[row] * square[row];
      if (row + 1 < rows && totals[row + 1] == totals[row]) continue;
      store(totals[row] + first_entry + entry, sum);
      if (row + 1 < rows) sum = load(totals[row + 1] + first_entry + entry);
    }
  }
}

// Counts the scores whose bit pattern exceeds `bits`. They are non-negative, so their bit patterns sort as
// they do.
int64_t count_above(const float* scores, int64_t count, uint32_t bits) {
  Ints above{};
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) above -= load_as<Words>(scores + first) > bits;
  above -=
      (load_as<Words>(scores + first) > bits) & (get_lane_indices() < static_cast<int32_t>(count - first));
  int64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += above[lane];
  return total;
}

// The top k are the scores whose bit pattern exceeds `bits`, plus the first `tie_count` equal to it.
struct TopKThreshold {
  uint32_t bits;
  int64_t tie_count;
};

// Bisects the bit patterns, which unlike a sort has no unpredictable branch per score.
TopKThreshold find_top_k_threshold(const float* scores, int64_t count, int64_t k) {
  uint32_t low = 0;
  uint32_t high = std::numeric_limits<uint32_t>::max();
  while (low < high) {
    const uint32_t middle = std::midpoint(low, high);
    const int64_t above = count_above(scores, count, middle);
    if (above == k) return {middle, 0};
    low = above > k ? middle + 1 : low;
    high = above > k ? high : middle;
  }
  return {low, k - count_above(scores, count, low)};
}

}  // namespace

BlockSelector::BlockSelector(const AttentionProblem& problem, const Compression& compression,
                             const Sequence& sequence, int64_t entries, Scratch& scratch)
    : problem_(problem),
      compression_(compression),
      config_(compression.config),
      sequence_(sequence),
      group_size_(problem.get_group_size()),
      stride_(pad_to_vectors(entries)),
      max_pending_queries_(kLanes / group_size_ + 2) {
  const int64_t blocks = ceil_div(sequence.first_position + sequence.queries.length, config_.select_block);
  totals_ = scratch.allocate(max_pending_queries_ * stride_);
  fill(totals_, max_pending_queries_ * stride_, 0);
  scores_ = scratch.allocate(pad_to_vectors(blocks) + kLanes);  // count_above reads a vector past them
}

void BlockSelector::add_query_tile(const QueryTile& query_tile, const SoftmaxState& state,
                                   const ProbabilityBuffer& probability_buffer) {
  for (int64_t lane = 0; lane < query_tile.rows; lane += kLanes) {
    sum_heads(query_tile, state, probability_buffer, lane);
    const int64_t rows = std::min<int64_t>(kLanes, query_tile.rows - lane);
    for (int64_t last = group_size_ - 1 - rows_done_ % group_size_; last < rows; last += group_size_) {
      finish_query(query_tile.query[lane + last], query_tile.head[lane + last] / group_size_,
                   totals_ + (rows_done_ + last) / group_size_ % max_pending_queries_ * stride_);
    }
    rows_done_ += rows;
  }
}

// Summing a group's heads first divides the work of score_blocks by group_size.
void BlockSelector::sum_heads(const QueryTile& query_tile, const SoftmaxState& state,
                              const ProbabilityBuffer& probability_buffer, int64_t first_lane) {
  const int64_t rows = std::min<int64_t>(kLanes, query_tile.rows - first_lane);
  std::array<float*, kLanes> totals{};
  for (int64_t row = 0; row < rows; ++row)
    totals[row] = totals_ + (rows_done_ + row) / group_size_ % max_pending_queries_ * stride_;
  const Floats shift = get_softmax_shift(load(state.get_max() + first_lane));
  const Floats sum = load(state.get_sum() + first_lane);
  const Floats inverse = sum == 0 ? Floats{} : 1 / sum;
  const int64_t entries = query_tile.end_key[first_lane + rows - 1];  // the last row has the most
  for (int64_t first = 0; first < entries; first += kTileKeys) {
    const Floats weights = exp(load(probability_buffer.get_max(first) + first_lane) - shift) * inverse;
    add_weighted(probability_buffer.get_tile(first) + first_lane, query_tile.lanes,
                 std::min(kTileKeys, entries - first), weights, {totals.data(), static_cast<size_t>(rows)},
                 first);
  }
}

void BlockSelector::finish_query(int64_t query, int64_t kv_head, float* totals) {
  const int64_t token = sequence_.queries.start + query;
  const int64_t candidates = count_candidate_blocks(config_, sequence_, query);
  score_blocks(totals, problem_.mask.get_key_range(sequence_, query).end, candidates);
  fill(totals, stride_, 0);
  if (compression_.scores) {
    const Row scores = compression_.scores.get_row(sequence_.batch, token, kv_head);
    store_row(scores_, candidates, 1, scores);
    cpu::fill(scores.offset_by(candidates), compression_.scores.get_width() - candidates, 0);
  }
  select_blocks(candidates, compression_.block_indices.get_row(sequence_.batch, token, kv_head));
}

// Multiplies `totals` by the banded coefficient matrix, one nonzero diagonal at a time.
void BlockSelector::score_blocks(const float* totals, int64_t entries, int64_t blocks) {
  const BlockScoreWeights weights(config_);
  const int64_t per_block = weights.per_block;
  fill(scores_, blocks, 0);
  // The band may be far wider than the sequence, so the loop covers only the diagonals that contain an entry.
  const Interval diagonals = Interval{0, weights.get_width()}.intersect(
      {weights.lead - entries + 1, weights.get_entry(blocks - 1, 0) + 1});
  for (int64_t diagonal = diagonals.begin; entries > 0 && diagonal < diagonals.end; ++diagonal) {
    const int64_t shift = weights.get_entry(0, diagonal);  // block j takes entry j * per_block + shift
    const int64_t end = std::min(blocks, ceil_div(std::max<int64_t>(0, entries - shift), per_block));
    const float weight = weights.get_weight(diagonal);
    float* __restrict scores = scores_;
    for (int64_t block = ceil_div(std::max<int64_t>(0, -shift), per_block); block < end; ++block) {
      scores[block] += weight * totals[block * per_block + shift];
    }
  }
}

void BlockSelector::select_blocks(int64_t candidates, Row indices) {
  int64_t written = 0;
  const auto append_blocks = [&](Interval blocks) {
    for (int64_t block = blocks.begin; block < blocks.end; ++block) indices.set_integer(written++, block);
  };
  if (candidates <= config_.select_count) {
    append_blocks({0, candidates});
    return cpu::fill(indices.offset_by(candidates), config_.select_count - candidates, -1);
  }
  const Interval ranked = get_ranked_blocks(config_, candidates);
  const TopKThreshold threshold =
      find_top_k_threshold(scores_ + ranked.begin, ranked.size(), count_ranked_blocks(config_));
  append_blocks({0, ranked.begin});
  for (int64_t block = ranked.begin, tie_count = threshold.tie_count; block < ranked.end; ++block) {
    const auto bits = std::bit_cast<uint32_t>(scores_[block]);
    if (bits > threshold.bits || (bits == threshold.bits && tie_count-- > 0))
      append_blocks({block, block + 1});
  }
  append_blocks({ranked.end, candidates});
}

}  // namespace treadle::cpu::TREADLE_ISA
