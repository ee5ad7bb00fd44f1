// A query tile is the query rows of one block. As on the CPU, rows count token by token within a group of
// heads, so that keys and values are read once for the whole group.
#pragma once

#include "cuda/tile/indices.h"
#include "cuda/tile/mma.h"

namespace treadle::cuda {

// Positions fit 32 bits, which saves registers.
struct Span {
  int begin = 0;
  int end = 0;

  static constexpr Span from_interval(Interval keys) {
    return keys.empty() ? Span{} : Span{static_cast<int>(keys.begin), static_cast<int>(keys.end)};
  }
  constexpr Interval to_interval() const { return {begin, end}; }
  constexpr bool contains(int index) const { return begin <= index && index < end; }
  constexpr bool covers(int first, int count) const { return begin <= first && first + count <= end; }

  constexpr int count_tiles(int keys) const { return (end - begin + keys - 1) / keys; }
  // One of `splits` equal runs of tiles.
  constexpr Span split(int index, int splits, int keys) const {
    return from_interval(
        to_interval().get_tile(index, int64_t{(count_tiles(keys) + splits - 1) / splits} * keys));
  }
};

struct alignas(16) QueryRow {
  int query = -1;  // within the sequence; negative for a padding row
  int head = 0;
  Span visible;  // keys, or for sparse attention indices into the selection

  constexpr bool exists() const { return query >= 0; }
};

// For sparse attention: each query's blocks in ascending order, each once, after the count of their keys.
using Selections = View<4>;

TREADLE_DEVICE const int32_t* get_selection(const Selections& selections, const Sequence& sequence,
                                            int64_t query, int64_t group) {
  return reinterpret_cast<const int32_t*>(
      selections.get_row(sequence.batch, sequence.queries.start + query, group).data);
}

// The rows of one warp, indexed as a lane indexes an Accumulator.
struct WarpRows {
  const Sequence& sequence;
  const QueryRow* rows;

  TREADLE_DEVICE const QueryRow& operator[](int r) const { return rows[get_lane_row(r)]; }
};

// What all rows of a query tile share. It lives in shared memory, to leave registers to the sums.
struct QueryTileHeader {
  Sequence sequence;
  int64_t kv_head;
  const int32_t* blocks = nullptr;  // sparse attention
};

struct TileCoordinate {
  int64_t batch;
  int64_t group;
  uint32_t group_size;
  Interval rows;   // may be empty
  uint32_t index;  // in the VarlenTileIndex
  int split;
};

TREADLE_DEVICE int64_t get_kv_head(const AttentionProblem& problem, const TileCoordinate& coordinate) {
  const auto group = static_cast<uint32_t>(coordinate.group);
  return problem.block_indices
             ? group * coordinate.group_size / static_cast<uint32_t>(problem.get_heads_per_kv())
             : group;
}

struct QueryTile {
  SharedArray<QueryTileHeader> heads;
  SharedArray<QueryRow> rows;
  int row_count = 0;

  static QueryTile allocate(SharedLayout& layout, int rows) {
    return {layout.array<QueryTileHeader>(1), layout.array<QueryRow>(rows), rows};
  }

  TREADLE_DEVICE const QueryTileHeader& get_header() const { return heads[0]; }

  // With the whole block, ending in a barrier: describes these rows of a group.
  TREADLE_DEVICE void describe(const AttentionProblem& problem, const Selections& selections,
                               const Sequence& sequence, const TileCoordinate& coordinate) const {
    const int32_t* list = selections
                              ? get_selection(selections, sequence,
                                              coordinate.rows.begin / coordinate.group_size, coordinate.group)
                              : nullptr;
    if (get_thread_index() == 0)
      heads[0] = {sequence, get_kv_head(problem, coordinate), list == nullptr ? nullptr : list + 1};
    describe_rows(problem, sequence, coordinate, list, get_thread_index(), get_thread_count());
    sync_block();
  }

  // The share of one of some threads in describing the rows. `list` is a sparse query's selection, or null.
  TREADLE_DEVICE void describe_rows(const AttentionProblem& problem, const Sequence& sequence,
                                    const TileCoordinate& coordinate, const int32_t* list, int thread,
                                    int threads) const {
    const uint32_t size = coordinate.group_size;
    const auto first_query = static_cast<int>(coordinate.rows.begin / size);
    const auto first_head = static_cast<uint32_t>(coordinate.rows.begin) - first_query * size;
    const auto count = static_cast<int>(coordinate.rows.size());
    TREADLE_NO_UNROLL
    for (int index = thread; index < row_count; index += threads) {
      const uint32_t ordinal = first_head + index;
      QueryRow row;
      if (index < count) {
        row = describe_row(problem, sequence, first_query + ordinal / size,
                           static_cast<uint32_t>(coordinate.group) * size + ordinal % size);
        if (list != nullptr) row.visible = {0, list[0]};
      }
      rows[index] = row;
    }
  }

  // With one warp: returns the bounding interval of the rows' visible keys.
  TREADLE_DEVICE Span get_key_range() const {
    Span keys{std::numeric_limits<int>::max(), 0};
    for (int index = get_lane_index(); index < row_count; index += kWarpLanes) {
      const Span own = rows[index].visible;
      if (own.begin < own.end) keys = {std::min(keys.begin, own.begin), std::max(keys.end, own.end)};
    }
    const int end = warp_max(keys.end);
    return {std::min(warp_min(keys.begin), end), end};
  }

  // With one warp: a bit for each of 32 keys that is visible to some row.
  TREADLE_DEVICE uint32_t get_visible_bits(int first) const {
    uint32_t bits = 0;
    TREADLE_NO_UNROLL
    for (int index = get_lane_index(); index < row_count; index += kWarpLanes)
      bits |= make_bit_range(rows[index].visible.begin - first, rows[index].visible.end - first);
    return warp_or(bits);
  }

  // The index in the query tile of a lane's row r, where each warp has `Rows`.
  template <int Rows>
  static TREADLE_DEVICE int get_row_index(int r) {
    return get_warp_index() * Rows + get_lane_row(r);
  }
  template <int Rows>
  TREADLE_DEVICE const QueryRow& get_own_row(int r) const {
    return rows[get_row_index<Rows>(r)];
  }

  template <int Rows>
  TREADLE_DEVICE WarpRows get_warp_rows() const {
    return {get_header().sequence, &rows[get_warp_index() * Rows]};
  }

  // With one warp: the keys that are visible to all of `Count` rows, by default the warp's own.
  template <int Count>
  TREADLE_DEVICE Span find_common_keys(int first = get_warp_index() * Count) const {
    Span keys{0, std::numeric_limits<int>::max()};
    TREADLE_UNROLL
    for (int run = 0; run < Count; run += kWarpLanes) {
      const QueryRow& row = rows[first + (run + get_lane_index()) % Count];
      if (row.exists()) keys = {std::max(keys.begin, row.visible.begin), std::min(keys.end, row.visible.end)};
    }
    return {warp_max(keys.begin), warp_min(keys.end)};
  }

  // A row of a tensor with the queries' layout; null for a padding row.
  TREADLE_DEVICE Row get_tensor_row(const TokenView& view, int index) const {
    const QueryRow& row = rows[index];
    const Sequence& sequence = get_header().sequence;
    return row.exists() ? view.get_row(sequence.batch, sequence.queries.start + row.query, row.head) : Row{};
  }

  template <typename Element>
  TREADLE_DEVICE void load(const TokenView& view, const TensorTile<Element>& tile) const {
    tile.fill(row_count, tile.format, [&](int index) { return get_tensor_row(view, index).data; });
  }

  // Writes a warp's rows of a tensor.
  template <typename Element, int Rows, int Columns>
  TREADLE_DEVICE void store(const Accumulator<Rows, Columns>& sums, const TokenView& view) const {
    TREADLE_UNROLL
    for (int r = 0; r < sums.kOwnRows; ++r) {
      if (get_own_row<Rows>(r).exists())
        sums.template store_row<Element>(r, get_tensor_row(view, get_row_index<Rows>(r)),
                                         static_cast<int>(view.get_width()));
    }
  }

  static TREADLE_DEVICE QueryRow describe_row(const AttentionProblem& problem, const Sequence& sequence,
                                              int64_t query, int64_t head) {
    return {static_cast<int>(query), static_cast<int>(head),
            Span::from_interval(problem.mask.get_key_range(sequence, query))};
  }
};

}  // namespace treadle::cuda
