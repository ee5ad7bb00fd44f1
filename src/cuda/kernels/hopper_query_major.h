// The scheduler and loaders of the Hopper kernels that keep a query tile and stream KV tiles past it.
#pragma once

#include "cuda/hopper/bias_tile.h"
#include "cuda/kernels/attention_output.h"
#include "cuda/kernels/hopper_plan.h"

namespace treadle::cuda::hopper {

constexpr int kSparseTileKeys = 64;

// A KV tile that some tokens of a query tile select.
struct SparseKvTile {
  int first_key;
  int key_count;        // visible to one of those tokens
  uint32_t token_mask;  // bit i: the query tile's token i selects it
};

// For each item of a TileScheduler, the union of its tokens' selections.
struct SparseKvTiles {
  SparseKvTile* tiles = nullptr;  // null for dense attention
  int* counts = nullptr;
  int64_t capacity = 0;  // tiles of an item
};

template <int Rows>
struct QueryWorkTile {
  int step_count;
  int row_count;
  Span keys;         // of this split
  Span readable;     // a KV tile may reach beyond `keys` as far as this
  Span common_keys;  // KV tiles within this need no mask
  const SparseKvTile* sparse_tiles;
  TileCoordinate coordinate;
  QueryTileHeader header;
  std::array<QueryRow, Rows> rows;

  TREADLE_DEVICE QueryTile get_query_tile() const {
    return {{get_shared_offset(&header)}, {get_shared_offset(rows.data())}, Rows};
  }
};

// What comes with a tile of K.
template <int Keys>
struct TileMetadata {
  std::array<ColumnMask<Keys>, kRowLanes> unmasked;  // by key_mask, for each lane of a row
  SparseKvTile sparse;
};

template <int Warpgroups, int Keys, bool IsSparse = false>
struct QueryMajor {
  static constexpr int kWarpgroups = Warpgroups;
  static constexpr int kRows = Warpgroups * kWarpgroupRows;
  static constexpr int kWarps = Warpgroups * kWarpgroupWarps;
  using WorkTile = QueryWorkTile<kRows>;
  using Order = PingPongBarrier<Warpgroups>;

  TmaTensor q, k;
  AttentionProblem problem;
  TileScheduler scheduler;
  SparseKvTiles sparse;
  Selections selections;  // optional: a query tile is then one token, and its keys are its selection

  // Sparse attention has at most 32 tokens in a query tile, one for each bit of a token_mask.
  explicit QueryMajor(const AttentionProblem& problem)
      : k(TmaTensor::for_tokens(problem.k, Keys, problem.keys)), problem(problem) {
    const int64_t group_size = problem.get_group_size();
    const int64_t rows = IsSparse ? std::min<int64_t>(kRows / group_size, kWarpLanes) * group_size : kRows;
    scheduler = TileScheduler(problem, kRows, rows);
    q = TmaTensor::for_query_rows(problem.q, kRows, group_size);
  }

  TREADLE_DEVICE bool describe(uint32_t item, WorkTile& work) const {
    const TileCoordinate coordinate = scheduler[item];
    if (coordinate.rows.empty()) return false;
    if (get_lane_index() == 0) {  // by way of shared memory, since this warp has few registers
      work.coordinate = coordinate;
      work.header = {problem.get_sequence(coordinate.batch), get_kv_head(problem, coordinate)};
      if (selections)
        work.header.blocks = get_selection(selections, work.header.sequence,
                                           coordinate.rows.begin / coordinate.group_size, coordinate.group) +
                             1;
    }
    sync_warp();
    const QueryTile query_tile = work.get_query_tile();
    query_tile.describe_rows(problem, work.header.sequence, work.coordinate,
                             selections ? work.header.blocks - 1 : nullptr, get_lane_index(), kWarpLanes);
    sync_warp();
    Span keys = query_tile.get_key_range();
    const Span common_keys = query_tile.template find_common_keys<kRows>(0);
    if (get_lane_index() != 0) return true;
    work.row_count = static_cast<int>(work.coordinate.rows.size());
    work.common_keys = problem.key_mask ? Span{} : common_keys;
    if constexpr (IsSparse) {
      work.sparse_tiles = sparse.tiles + item * sparse.capacity;
      work.step_count = sparse.counts[item];
      return true;
    }
    // All the visible keys of the sequence, so that a tile at an edge has no hole at its start.
    work.readable =
        problem.mask.key_range
            ? keys
            : Span::from_interval(keys.to_interval().extend_to(get_edge_keys(work.header.sequence)));
    if (problem.keys.block_table && k.box_tokens != 0) keys.begin -= keys.begin % k.box_tokens;
    if (problem.bias) keys.begin &= -kBiasKeyAlignment;
    work.keys = keys.split(work.coordinate.split, scheduler.splits, Keys);
    work.step_count = work.keys.count_tiles(Keys);
    return true;
  }

  template <typename Buffers>
  TREADLE_DEVICE void load_queries(const WorkTile& work, Buffers& buffers, uint32_t state) const {
    load_query_tile(q, work.get_query_tile(), work.row_count, buffers.q[state],
                    buffers.q_pipeline.acquire(state));
  }

  // `metadata` is null for V.
  template <typename Tiles, typename Pipeline, typename Metadata>
  TREADLE_DEVICE void load_kv_tiles(const TmaTensor& source, const WorkTile& work, Tiles& tiles,
                                    Pipeline& pipeline, Metadata metadata, uint32_t state) const {
    const Sequence& sequence = work.header.sequence;
    TREADLE_NO_UNROLL
    for (int step = 0; step < work.step_count; ++step, ++state) {
      const SparseKvTile selected = IsSparse ? work.sparse_tiles[step] : SparseKvTile{};
      const int first = IsSparse ? selected.first_key : work.keys.begin + step * Keys;
      const RowMask mask =
          IsSparse ? RowMask::from_range(0, selected.key_count) : find_visible_keys(work, first);
      Barrier& full = pipeline.acquire(state);
      if constexpr (!std::is_null_pointer_v<Metadata>) {
        TileMetadata<Keys>& own = (*metadata)[state];
        if (IsSparse && get_lane_index() == 0) own.sparse = selected;
        if (!IsSparse) write_column_masks(mask, own);
      }
      load_tokens(source, &problem.keys,
                  {static_cast<int>(sequence.batch), static_cast<int>(work.header.kv_head),
                   static_cast<int>(sequence.keys.start) + first},
                  mask, tiles[state], full);
    }
  }

 private:
  TREADLE_DEVICE void write_column_masks(RowMask mask, TileMetadata<Keys>& metadata) const {
    ColumnMask<Keys> own;
    own.fill(problem.key_mask ? 0 : ~0U);
    TREADLE_UNROLL
    for (int word = 0; word * kWarpLanes < Keys && problem.key_mask; ++word)
      own[word / 4] |= get_own_column_bits(shuffle(mask.word, word)) << word % 4 * 8;
    if (get_lane_index() < kRowLanes) metadata.unmasked[get_lane_index()] = own;
  }

  TREADLE_DEVICE Interval get_edge_keys(const Sequence& sequence) const {
    return problem.mask.get_key_range(sequence, 0)
        .extend_to(problem.mask.get_key_range(sequence, sequence.queries.length - 1));
  }

  TREADLE_DEVICE RowMask find_visible_keys(const WorkTile& work, int first) const {
    RowMask mask =
        RowMask::from_range(work.readable.begin - first, std::min(work.readable.end - first, Keys));
    const bool may_have_holes = problem.mask.key_range && !work.common_keys.covers(first, Keys);
    if (!may_have_holes && !problem.key_mask) return mask;
    TREADLE_NO_UNROLL
    for (int word = 0; word * kWarpLanes < Keys; ++word, first += kWarpLanes) {
      uint32_t bits = shuffle(mask.word, word);
      if (may_have_holes) bits &= work.get_query_tile().get_visible_bits(first);
      bits = ballot((bits >> get_lane_index() & 1) != 0 &&
                    is_unmasked(problem, work.header.sequence, first + get_lane_index()));
      if (get_lane_index() == word) mask.word = bits;
    }
    return mask;
  }
};

// Launches a forward operator. With few query tiles, its keys are split into runs of at least
// `min_split_keys`.
template <typename Operator>
void launch_with_splits(Operator op, int64_t min_split_keys) {
  const AttentionProblem& problem = op.problem;
  const int64_t splits_to_fill =
      get_device_limits().multiprocessors / std::max<int64_t>(1, op.scheduler.count_items());
  op.scheduler.splits =
      std::max<int64_t>(1, std::min(splits_to_fill, get_max_visible_keys(problem) / min_split_keys));
  const SplitMerger merger(problem, op.scheduler.splits);
  op.states = merger.get_states();
  launch_persistent(op, op.scheduler.count_items(), choose_assignment(problem, op.scheduler.count_items()));
  merger.merge(problem);
}

}  // namespace treadle::cuda::hopper
