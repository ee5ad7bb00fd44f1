// The grid and the shared-memory layout of the decoding kernel.
#pragma once

#include "cuda/kernels/attention_output.h"
#include "cuda/kernels/attention_plan.h"
#include "cuda/ptx/tuning.h"
#include "cuda/tile/top_k.h"

namespace treadle::cuda {

// The keys of a warp's tile. It has the same bytes for a 16-bit and for an 8-bit cache.
constexpr int get_decode_tile_keys(int element_bytes) { return 2 * kTileSide / element_bytes; }

// Up to 16 rows of unnormalized output in shared memory, each followed by its OnlineSoftmaxRow.
struct PartialRows {
  int offset;
  int dim;

  constexpr int bytes() const { return kTileSide * (dim + kPackFloats) * static_cast<int>(sizeof(float)); }
  TREADLE_DEVICE std::byte* get_row(int row) const {
    return get_shared_memory() + (offset + row * (bytes() / kTileSide));
  }
  TREADLE_DEVICE OnlineSoftmaxRow& get_softmax(std::byte* row) const {
    return *reinterpret_cast<OnlineSoftmaxRow*>(row + dim * sizeof(float));
  }
  TREADLE_DEVICE void add_to(PartialPack& total, std::byte* row, int first) const {
    total.add(get_softmax(row), load_whole_pack<float>(row + first * sizeof(float)));
  }
};

// How a call is partitioned into blocks, and a block's shared memory.
struct DecodePlan {
  static constexpr int kRows = kTileSide;
  static constexpr int kMaxStages = 4;

  int dim, value_dim;       // padded
  TileScheduler scheduler;  // its splits are clusters
  int cluster_blocks;
  int warps;
  int stages;
  QueryTile query_tile;
  TensorTile<BFloat16> queries;
  PartialRows block_rows;
  SharedArray<SoftmaxStats> stats;
  SharedArray<uint32_t> key_bits;  // [warp][stage]
  SharedArray<float> scores;       // [row][score_stride], for the top-k
  int score_stride = 0;            // 0 without one
  // [warp][stage]: K, then V. Later each warp's PartialRows, and at last the totals and ranks of the top-k.
  int buffers;
  int shared_bytes;
  int stage_bytes;
  int element_bytes;  // of k and v

  explicit DecodePlan(const AttentionProblem& problem)
      : scheduler(problem, kRows, problem.block_indices ? problem.get_group_size() : kRows),
        element_bytes(static_cast<int>(size_of(problem.k.dtype))) {
    const int64_t width = std::max(problem.q.get_width(), problem.v.get_width());
    dim = width <= 64 ? 64 : width <= 128 ? 128 : width <= 192 && problem.v.get_width() <= 128 ? 192 : 256;
    value_dim = dim == 192 ? 128 : dim;
    stage_bytes =
        get_decode_tile_keys(element_bytes) * (SharedTile<Int8>{0, dim * element_bytes}.get_stride() +
                                               SharedTile<Int8>{0, value_dim * element_bytes}.get_stride());
    const bool may_select = may_select_blocks(problem);
    choose_grid(problem, may_select);
    if (!may_select) {
      lay_out(problem, 0);
      return;
    }
    const int64_t tokens = std::min(problem.queries.tokens, kRows / problem.get_group_size());
    const int keys = get_decode_tile_keys(element_bytes);
    lay_out(problem,
            static_cast<int>(ceil_div(ceil_div(problem.keys.tokens, keys), cluster_blocks) * keys + 8));
    const int64_t top_k_bytes = tokens * (problem.keys.tokens + get_max_blocks(problem)) * sizeof(float);
    if (shared_bytes > get_device_limits().shared_bytes || top_k_bytes > shared_bytes - buffers) {
      choose_grid(problem, false);
      lay_out(problem, 0);
    }
  }

 private:
  // A query tile must hold whole tokens.
  static bool may_select_blocks(const AttentionProblem& problem) {
    constexpr int64_t kMaxEntries = 1 << 16;
    return problem.compression && problem.compression->block_indices && problem.keys.tokens <= kMaxEntries &&
           (kRows % problem.get_group_size() == 0 ||
            problem.get_group_size() * problem.queries.tokens <= kRows);
  }

  void choose_grid(const AttentionProblem& problem, bool needs_one_cluster) {
    constexpr int64_t kMaxClusters = 32;
    const DeviceLimits limits = get_device_limits();
    const int64_t tiles =
        std::max<int64_t>(1, ceil_div(get_max_visible_keys(problem), get_decode_tile_keys(element_bytes)));
    scheduler.splits = 1;
    warps = static_cast<int>(std::min<int64_t>(tiles, get_tuning("TREADLE_DECODE_WARPS", 4)));
    // A quantized tile takes more instructions, so it has few enough stages for two blocks on a
    // multiprocessor.
    stages = get_tuning("TREADLE_DECODE_STAGES", dim <= 64 ? 4 : dim <= 128 && !problem.k_scales ? 3 : 2);
    const int64_t blocks_to_fill = int64_t{limits.multiprocessors} * get_tuning("TREADLE_DECODE_BLOCKS", 2);
    const int64_t splits = std::clamp<int64_t>(blocks_to_fill / std::max<int64_t>(1, scheduler.count_items()),
                                               1, ceil_div(tiles, warps));
    cluster_blocks =
        static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(splits, limits.max_cluster_blocks)));
    // A merge between clusters is another launch, which pays only if they would leave most of the GPU idle.
    if (!needs_one_cluster && splits >= get_tuning("TREADLE_DECODE_MERGE", 4) * cluster_blocks)
      scheduler.splits = std::min(splits / cluster_blocks, kMaxClusters);
  }

  void lay_out(const AttentionProblem& problem, int stride) {
    SharedLayout layout;
    query_tile = QueryTile::allocate(layout, kRows);
    queries = layout.tile<BFloat16>(kRows, dim, problem.q);
    block_rows = {layout.array<std::byte>(PartialRows{0, value_dim}.bytes()).offset, value_dim};
    stats = layout.array<SoftmaxStats>(kRows);
    key_bits = layout.array<uint32_t>(warps * kMaxStages);
    scores = layout.array<float>(kRows * stride);
    score_stride = stride;
    buffers = layout.bytes();
    const auto get_bytes = [&] { return buffers + warps * stages * stage_bytes; };
    while (get_bytes() > get_device_limits().shared_bytes && stages > 2) --stages;
    while (get_bytes() > get_device_limits().shared_bytes && warps > 1 && stride == 0) --warps;
    shared_bytes = get_bytes();
  }
};

}  // namespace treadle::cuda
