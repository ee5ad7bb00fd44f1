// Converts a query's probabilities, summed over its heads, into NSA's block scores and selected blocks.
#pragma once

#include "core/attention_problem.h"
#include "core/block_scores.h"
#include "cuda/tile/warp.h"

namespace treadle::cuda {

// How many selection blocks a sequence of a compressed problem may have.
TREADLE_HOST_DEVICE int64_t get_max_blocks(const AttentionProblem& problem) {
  const nsa::Config& config = problem.compression->config;  // NOLINT(bugprone-unchecked-optional-access)
  return ceil_div(problem.keys.tokens * config.compress_stride + config.compress_block, config.select_block);
}

// A block's rank is 1 plus the bits of its score, which order as it does since it is not negative. A NaN
// ranks as infinity, and 0 stands for no block.
class TopKSelector {
 public:
  // `ranks` is scratch, with room for every block.
  TREADLE_DEVICE TopKSelector(const AttentionProblem& problem, const Sequence& sequence, int64_t query,
                              int64_t kv_head, uint32_t* ranks)
      : mask_(problem.mask),
        compression_(*problem.compression),
        sequence_(sequence),
        query_(static_cast<int>(query)),
        kv_head_(static_cast<int>(kv_head)),
        candidates_(static_cast<int>(count_candidate_blocks(compression_.config, sequence, query))),
        ranks_(ranks) {}

  // The share of one of some threads in writing the scores and ranks.
  TREADLE_DEVICE void score_blocks(const float* totals, int thread, int threads) const {
    const Row scores = get_row(compression_.scores);
    const auto stored = static_cast<int>(compression_.scores.get_width());
    const auto entries = static_cast<uint32_t>(mask_.get_key_range(sequence_, query_).end);
    const Interval ranked = get_ranked_blocks(compression_.config, candidates_);
    for (int first = thread; first < std::max(candidates_, stored); first += kRun * threads) {
      const std::array<float, kRun> sums = sum_entries(totals, entries, first, threads);
      TREADLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int block = first + i * threads;
        if (block < stored) write(scores.offset_by(block).data, block < candidates_ ? sums[i] : 0);
        if (block < candidates_)
          ranks_[block] = ranked.contains(block)
                              ? std::bit_cast<uint32_t>(fminf(fabsf(sums[i]), kInfinity)) + 1
                              : kForced;
      }
    }
  }

  // With one warp, in which lane i reads the ranks of blocks i, i + 32 and so on.
  TREADLE_DEVICE void write_indices() const {
    if (candidates_ <= kFewRanks * kWarpLanes) return write_from_registers<kFewRanks>();
    if (candidates_ <= kManyRanks * kWarpLanes) return write_from_registers<kManyRanks>();
    write_top_k([&](auto visit) {
      TREADLE_UNROLL_BY(4)
      for (int first = 0; first < candidates_; first += kWarpLanes) visit(first, read_rank(first));
    });
  }

 private:
  static constexpr int kRun = 8;  // blocks of a thread whose loads are in flight together
  static constexpr int kFewRanks = 8;
  static constexpr int kManyRanks = 32;
  static constexpr uint32_t kForced = 0xffffffff;

  // The scores of the blocks `first`, `first + stride` and so on.
  TREADLE_DEVICE std::array<float, kRun> sum_entries(const float* totals, uint32_t entries, int first,
                                                     int stride) const {
    const BlockScoreWeights weights(compression_.config);
    std::array<float, kRun> sums{};
    for (int back = 0; back < weights.get_width(); ++back) {
      const float weight = weights.get_weight(back);
      TREADLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const auto entry = static_cast<uint32_t>(weights.get_entry(first + i * stride, back));
        sums[i] += weight * (entry < entries ? totals[entry] : 0);
      }
    }
    return sums;
  }

  TREADLE_DEVICE Row get_row(const TokenView& view) const {
    return view.get_row(sequence_.batch, sequence_.queries.start + query_, kv_head_);
  }

  TREADLE_DEVICE uint32_t read_rank(int first) const {
    const int block = first + get_lane_index();
    return block < candidates_ ? ranks_[block] : 0;
  }

  template <int Count>
  TREADLE_DEVICE void write_from_registers() const {
    std::array<uint32_t, Count> ranks;
    TREADLE_UNROLL
    for (int i = 0; i < Count; ++i) ranks[i] = read_rank(i * kWarpLanes);
    write_top_k([&](auto visit) {
      TREADLE_UNROLL
      for (int i = 0; i < Count; ++i) visit(i * kWarpLanes, ranks[i]);
    });
  }

  // for_each_rank(visit) calls visit(first, rank of block first + lane) on each run of 32 blocks.
  template <typename ForEachRank>
  TREADLE_DEVICE void write_top_k(ForEachRank for_each_rank) const {
    const auto count_from = [&](uint32_t min_rank) {
      int own = 0;
      for_each_rank([&](int, uint32_t rank) { own += rank >= min_rank ? 1 : 0; });
      return warp_sum(own);
    };
    const int64_t select_count = compression_.config.select_count;
    const auto count = static_cast<int>(std::min<int64_t>(select_count, candidates_));
    // Bisects for a threshold that at least `count` ranks reach, and at most that many exceed. If each lane
    // has a block that goes by score, 32 reach the smallest of the lanes' best.
    int own_best = 0;
    for_each_rank([&](int, uint32_t rank) { own_best = std::max(own_best, static_cast<int>(rank)); });
    uint32_t low = std::max(1, count <= kWarpLanes ? warp_min(own_best) : 0);
    for (uint32_t high = warp_max(own_best) + 1U; count < candidates_ && low + 1 < high;) {
      const uint32_t middle = low + (high - low) / 2;
      const int reached = count_from(middle);
      low = reached >= count ? middle : low;
      high = reached > count ? high : middle;
    }
    // Ascending order, with ties to the lower block, and then -1.
    const Row indices = get_row(compression_.block_indices);
    int ties_left = count - count_from(low + 1);
    int written = 0;
    for_each_rank([&](int first, uint32_t rank) {
      const uint32_t ties = ballot(rank == low);
      const bool is_taken = rank > low || (rank == low && count_lower_lanes(ties) < ties_left);
      const uint32_t taken = ballot(is_taken);
      if (is_taken) indices.set_integer(written + count_lower_lanes(taken), first + get_lane_index());
      ties_left -= count_ones(ties);
      written += count_ones(taken);
    });
    for (int64_t i = count + get_lane_index(); i < select_count; i += kWarpLanes) indices.set_integer(i, -1);
  }

  const AttentionMask& mask_;
  const Compression& compression_;
  const Sequence& sequence_;
  int query_;
  int kv_head_;
  int candidates_;
  uint32_t* ranks_;
};

// With one warp.
TREADLE_DEVICE void select_top_k(const AttentionProblem& problem, const Sequence& sequence, int64_t query,
                                 int64_t kv_head, Row totals, Row ranks) {
  const TopKSelector selector(problem, sequence, query, kv_head, reinterpret_cast<uint32_t*>(ranks.data));
  selector.score_blocks(reinterpret_cast<const float*>(totals.data), get_lane_index(), kWarpLanes);
  selector.write_indices();
}

}  // namespace treadle::cuda
