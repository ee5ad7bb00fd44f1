// A query tile is up to kQueryTileRows rows, each one head of one token, and each in its own vector lane.
// With rows in the lanes, keys need no transposition, and softmax no horizontal reduction.
#pragma once

#include "core/attention_problem.h"
#include "cpu/gemm/gemv.h"
#include "cpu/gemm/pack.h"

namespace treadle::cpu::TREADLE_ISA {

template <typename T>
struct alignas(kCacheLine) PerLane : std::array<T, kQueryTileRows> {};

// Its scores are laid out as [key][lane], and processed in lines of full vectors. A line holds one key, or,
// if `lanes` < kLanes, several keys in one vector. The per-lane arrays then repeat for each of those keys.
struct QueryTile {
  int64_t rows = 0;
  int64_t lanes = 0;
  Interval key_range;  // bounds the keys visible to any row
  // Visible to every row.
  Interval unmasked_keys;
  PerLane<int32_t> query;  // within the sequence
  PerLane<int32_t> head;
  PerLane<int32_t> first_key;
  PerLane<int32_t> end_key;

  int64_t get_keys_per_line() const { return lanes < kLanes ? kLanes / lanes : 1; }
  int64_t get_line_width() const { return std::max<int64_t>(lanes, kLanes); }
  int64_t count_lines(int64_t keys) const { return lanes < kLanes ? ceil_div(keys * lanes, kLanes) : keys; }
  // Returns, for each lane of a line, the index of its key within the line.
  Ints get_key_offsets() const {
    return lanes < kLanes ? get_lane_indices() >> std::countr_zero<uint64_t>(lanes) : Ints{};
  }

  // Appends one row for each of `heads`, with the visible `keys`.
  void add_query(int64_t query_index, Interval heads, Interval keys) {
    key_range = rows == 0 ? keys : key_range.extend_to(keys);
    unmasked_keys = rows == 0 ? keys : unmasked_keys.intersect(keys);
    for (int64_t h = heads.begin; h < heads.end; ++h, ++rows) {
      query[rows] = static_cast<int32_t>(query_index);
      head[rows] = static_cast<int32_t>(h);
      first_key[rows] = static_cast<int32_t>(keys.begin);
      end_key[rows] = static_cast<int32_t>(keys.end);
    }
  }

  // Appends `row_range` of the heads in `group`, numbered token-major. get_key_range(query) gives the visible
  // keys.
  template <typename GetKeyRange>
  void add_rows(Interval row_range, Interval group, GetKeyRange get_key_range) {
    const int64_t size = group.size();
    for (int64_t index = row_range.begin / size; index * size < row_range.end; ++index) {
      const Interval heads{group.begin + row_range.begin - index * size,
                           group.begin + row_range.end - index * size};
      add_query(index, heads.intersect(group), get_key_range(index));
    }
  }

  // Sets `lanes`, and fills the padding lanes with copies of rows, so that they compute ordinary values.
  void pad_lanes(int64_t lane_count) {
    lanes = lane_count;
    for (int64_t lane = rows; lane < get_line_width(); ++lane) {
      const int64_t source = lane < lanes ? rows - 1 : lane - lanes;
      query[lane] = query[source];
      head[lane] = head[source];
      first_key[lane] = first_key[source];
      end_key[lane] = end_key[source];
    }
  }

  void shift_heads(int64_t offset) {
    for (int32_t& head_index : std::span(head.data(), get_line_width()))
      head_index += static_cast<int32_t>(offset);
  }

  // Returns this tile's rows of `view`, which has the layout of q. The result refers to `offsets`.
  RowSet get_rows(const TokenView& view, const Sequence& sequence, PerLane<int64_t>& offsets) const {
    const int64_t start = sequence.batch * view.strides[0] + sequence.queries.start * view.strides[1];
    for (int64_t row = 0; row < rows; ++row)
      offsets[row] = start + query[row] * view.strides[1] + head[row] * view.strides[2];
    return RowSet::from_view(view, 0, offsets.data(), rows);
  }
};

}  // namespace treadle::cpu::TREADLE_ISA
