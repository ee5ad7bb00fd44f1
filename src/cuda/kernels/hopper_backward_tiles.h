// The global scratch memory of the backward pass on Hopper, with one entry for each query tile of each head.
#pragma once

#include "cuda/kernels/backward_stats.h"

namespace treadle::cuda::hopper {

// All that the mainloop needs of a query tile besides Q and dO, in one bulk copy.
// A probability is exp2((score - shift) * log2(e) - offset). The shift is 0 unless the row's max is large.
template <int Queries>
struct alignas(kChunkBytes) QueryTileStats {
  std::array<float, Queries> offsets;  // +inf in a row without a gradient
  std::array<float, Queries> shifts;
  std::array<float, Queries> deltas;
  std::array<Span, Queries> visible;
  std::array<uint32_t, Queries / kWarpLanes> live_rows;  // a bit for each row with a gradient
  Span common_keys;                                      // visible to all of those
  Span key_range;                                        // the bounding interval of `visible`
  int has_shifts;
  float sink;
};

template <int Queries>
struct BackwardTiles {
  VarlenTileIndex index;
  int heads;
  int dim;  // padded
  QueryTileStats<Queries>* stats;
  // The fp32 sums of dQ, as the accumulators hold them: [16 rows][8 columns][lane][4].
  float* dq_sums;

  // `tile` counts in `index`.
  TREADLE_DEVICE int64_t get_entry(int tile, int head) const { return int64_t{tile} * heads + head; }
  // `row` is a multiple of 16, and `column` of 8.
  TREADLE_DEVICE float* get_dq_sums(int64_t entry, int row, int column) const {
    return dq_sums + entry * (Queries * dim) + (row * dim + column * kTileSide);
  }
};

template <int Queries>
class BackwardScratch {
 public:
  // Queues the kernel that writes the stats and clears the sums.
  BackwardScratch(const AttentionProblem& problem, const SoftmaxBackwardStats& stats, int dim);

  const BackwardTiles<Queries>& tiles() const { return tiles_; }
  // Queues dq = scale * sums.
  void write_dq(const TokenView& dq, float scale) const;

 private:
  Buffer<QueryTileStats<Queries>> stats_;
  Buffer<float> dq_sums_;
  BackwardTiles<Queries> tiles_;
};

}  // namespace treadle::cuda::hopper
