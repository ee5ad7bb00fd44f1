// The scheduler and loaders of the backward pass on Hopper, which keeps a KV tile and streams query tiles
// past it.
#pragma once

#include "cuda/kernels/hopper_backward_tiles.h"
#include "cuda/kernels/hopper_plan.h"

namespace treadle::cuda::hopper {

// Its steps go through the query tiles from last to first, and for each through the heads.
template <int Keys>
struct KeyWorkTile {
  int step_count;
  int kv_head;
  int split;
  Span keys;  // stored, within the sequence
  Span heads;
  Span queries;    // to which a key may be visible
  int first_tile;  // the sequence's, in BackwardTiles::index
  uint32_t index;  // in the VarlenTileIndex of the keys
  bool has_masked_keys;
  std::array<uint32_t, Keys / kWarpLanes> visible_keys;  // to some query
  Sequence sequence;

  TREADLE_DEVICE int get_batch() const { return static_cast<int>(sequence.batch); }
  TREADLE_DEVICE TokenRun get_key_run(int first_key, int channel = 0) const {
    return {get_batch(), kv_head, static_cast<int>(sequence.keys.start) + first_key, channel};
  }
};

template <int Queries>
struct BackwardStep {
  int tile;  // within the sequence
  int head;

  template <int Keys>
  static TREADLE_DEVICE BackwardStep get_first(const KeyWorkTile<Keys>& work) {
    return {make_uniform((work.queries.end - 1) / Queries), make_uniform(work.heads.begin)};
  }
  template <int Keys>
  TREADLE_DEVICE BackwardStep get_next(const KeyWorkTile<Keys>& work) const {
    const bool is_last_head = head + 1 == make_uniform(work.heads.end);
    return {is_last_head ? tile - 1 : tile, is_last_head ? make_uniform(work.heads.begin) : head + 1};
  }
};

template <int Keys, int Queries>
struct KeyMajor {
  using WorkTile = KeyWorkTile<Keys>;
  using Step = BackwardStep<Queries>;

  TmaTensor k, v, q, dout;
  AttentionProblem problem;
  BackwardTiles<Queries> tiles;
  TileScheduler scheduler;  // it splits a group's heads
  int group_size;

  // A unit reads its Q and dO, and adds to its fp32 dQ.
  KeyMajor(const AttentionProblem& problem, const GradientViews& gradients,
           const BackwardTiles<Queries>& tiles)
      : k(TmaTensor::for_tokens(problem.k, Keys)),
        v(TmaTensor::for_tokens(problem.v, Keys)),
        q(TmaTensor::for_tokens(problem.q, Queries)),
        dout(TmaTensor::for_tokens(gradients.dout, Queries)),
        problem(problem),
        tiles(tiles),
        scheduler({problem.keys, Keys}, Keys, problem.get_kv_head_count(),
                  count_rows_sharing_keys(problem) * tiles.dim * 8),
        group_size(static_cast<int>(problem.get_group_size())) {
    scheduler.is_last_first = false;
  }

  TREADLE_DEVICE bool describe(uint32_t item, WorkTile& work) const {
    const TileCoordinate coordinate = scheduler[item];
    if (coordinate.rows.empty()) return false;
    if (get_lane_index() == 0) {  // by way of shared memory, since this warp has few registers
      work.kv_head = static_cast<int>(coordinate.group);
      work.split = coordinate.split;
      work.keys = Span::from_interval(coordinate.rows);
      work.index = coordinate.index;
      work.heads = Span{work.kv_head * group_size, (work.kv_head + 1) * group_size}.split(
          work.split, scheduler.splits, 1);
      work.sequence.batch = coordinate.batch;
      work.sequence.queries = problem.queries[coordinate.batch];
      work.first_tile =
          static_cast<int>(problem.queries.offsets ? work.sequence.queries.start / Queries + coordinate.batch
                                                   : coordinate.batch * tiles.index.dense_tiles);
    }
    sync_warp();
    if (get_lane_index() == 0) {
      const Sequence sequence = problem.get_sequence(work.sequence.batch);
      work.sequence.keys = sequence.keys;
      work.sequence.first_position = sequence.first_position;
    }
    sync_warp();
    Span queries = find_visible_keys(work.sequence, work);
    if (problem.mask.key_range) queries = apply_key_range(queries, work);
    if (get_lane_index() != 0) return true;
    work.queries = queries;
    work.has_masked_keys = false;
    for (const uint32_t word : work.visible_keys) work.has_masked_keys |= word != ~0U;
    work.step_count = static_cast<int>(ceil_div(queries.end, Queries) - queries.begin / Queries) *
                      (work.heads.end - work.heads.begin);
    return true;
  }

  template <typename TileK, typename TileV>
  TREADLE_DEVICE void load_kv(const WorkTile& work, TileK& k_tile, TileV& v_tile, Barrier& full) const {
    const RowMask mask{get_lane_index() * kWarpLanes < Keys ? work.visible_keys[get_lane_index()] : 0};
    const TokenRun run = work.get_key_run(work.keys.begin);
    load_tokens(k, nullptr, run, mask, k_tile, full);
    load_tokens(v, nullptr, run, mask, v_tile, full);
  }

  // Rows without a gradient are not read. Unless `stats` is null, each stage also gets its QueryTileStats,
  // with an arrival of their own.
  template <typename Tiles, typename Pipeline, typename Stats>
  TREADLE_DEVICE void load_query_tiles(const TmaTensor& source, const WorkTile& work, Tiles& buffers,
                                       Pipeline& pipeline, Stats stats, uint32_t state) const {
    const auto read_live_rows = [&](Step step) {
      return get_lane_index() * kWarpLanes < Queries && step.tile >= 0
                 ? get_stats(work, step).live_rows[get_lane_index()]
                 : 0;
    };
    if (work.step_count == 0) return;
    Step step = Step::get_first(work);
    uint32_t next_rows = read_live_rows(step);
    TREADLE_NO_UNROLL
    for (int i = 0; i < work.step_count; ++i, ++state, step = step.get_next(work)) {
      const int first = step.tile * Queries;
      RowMask mask{std::exchange(next_rows, read_live_rows(step.get_next(work)))};
      if (problem.key_mask)
        mask.word &= RowMask::from_range(work.queries.begin - first, work.queries.end - first).word;
      Barrier& full = pipeline.acquire(state);
      if constexpr (!std::is_null_pointer_v<Stats>) {
        expect_bytes(full, sizeof(QueryTileStats<Queries>));
        if (get_lane_index() == 0)
          load_bulk(&(*stats)[state], &get_stats(work, step), sizeof(QueryTileStats<Queries>), full);
      }
      load_tokens(source, nullptr,
                  {work.get_batch(), step.head, static_cast<int>(work.sequence.queries.start) + first}, mask,
                  buffers[state], full);
    }
  }

 private:
  TREADLE_DEVICE const QueryTileStats<Queries>& get_stats(const WorkTile& work, Step step) const {
    return tiles.stats[tiles.get_entry(work.first_tile + step.tile, step.head)];
  }

  static TREADLE_DEVICE Span get_bounding_span(Span own) {
    const int end = warp_max(own.end);
    return {std::min(warp_min(own.end != 0 ? own.begin : std::numeric_limits<int>::max()), end), end};
  }

  // Sets work.visible_keys as if there were no key_range, and returns the queries to which they are visible.
  TREADLE_DEVICE Span find_visible_keys(const Sequence& sequence, WorkTile& work) const {
    Span queries;
    TREADLE_NO_UNROLL
    for (int word = 0; word * kWarpLanes < Keys; ++word) {
      const int key = work.keys.begin + word * kWarpLanes + get_lane_index();
      const bool is_used = key < sequence.keys.length && is_unmasked(problem, sequence, key);
      const Span own =
          is_used ? Span::from_interval(problem.mask.get_query_range(sequence, {key, key + 1})) : Span{};
      if (own.end != 0) queries = {queries.end != 0 ? queries.begin : own.begin, own.end};
      const uint32_t bits = ballot(own.end != 0);
      if (get_lane_index() == 0) work.visible_keys[word] = bits;
      sync_warp();
    }
    return get_bounding_span(queries);
  }

  // Narrows `queries` to the tiles whose key_range intersects the keys, and work.visible_keys to their
  // visible keys.
  TREADLE_DEVICE Span apply_key_range(Span queries, WorkTile& work) const {
    Span own;
    TREADLE_NO_UNROLL
    for (int tile = queries.begin / Queries + get_lane_index(); tile * Queries < queries.end;
         tile += kWarpLanes) {
      const Span range = get_stats(work, {tile, 0}).key_range;
      if (range.begin < work.keys.end && range.end > work.keys.begin)
        own = {own.end != 0 ? own.begin : tile * Queries, (tile + 1) * Queries};
    }
    queries = Span::from_interval(get_bounding_span(own).to_interval().intersect(queries.to_interval()));
    TREADLE_NO_UNROLL
    for (int word = 0; word * kWarpLanes < Keys; ++word) {
      const int first_key = work.keys.begin + word * kWarpLanes;
      uint32_t missing = shuffle(work.visible_keys[word], 0);
      TREADLE_NO_UNROLL
      for (int first = queries.begin & -kWarpLanes; first < queries.end && missing != 0;
           first += kWarpLanes) {
        const Span visible =
            get_stats(work, {first / Queries, 0}).visible[first % Queries + get_lane_index()];
        missing &= ~warp_or(make_bit_range(visible.begin - first_key, visible.end - first_key));
      }
      if (get_lane_index() == 0) work.visible_keys[word] &= ~missing;
    }
    return queries;
  }
};

// Makes the KV tiles of one sequence and head add to each part of dQ in ascending order. Each consumer warp
// publishes its progress as twice the count of steps that it has passed, plus 1 once it has finished.
struct DqOrder {
  int* progress = nullptr;  // of [KV tile][KV head][split][warp]; null if any order will do
  int tile_stride;

  // `position` counts all steps of the sequence, from 1. A finished KV tile that stopped short of it says
  // nothing of the tiles before.
  TREADLE_DEVICE void wait(const int* own, int earlier_tiles, int position) const {
    TREADLE_NO_UNROLL
    for (int left = make_uniform(earlier_tiles); left > 0; --left) {
      own -= tile_stride;
      if (wait_for_flag(own, [&](int value) { return value >= 2 * position || (value & 1) != 0; }) >=
          2 * position)
        return;
    }
  }

  static TREADLE_DEVICE void store_progress(int* own, int value) {
    wait_bulk_writes();
    sync_warp();
    if (get_lane_index() == 0) store_release(own, value);
  }
};

}  // namespace treadle::cuda::hopper
