// The scores of a warp's rows against a tile of keys, with every option and mask. All attention kernels use
// this.
#pragma once

#include "cuda/tile/quantized_tile.h"

namespace treadle::cuda {

// Floats that a query tile exchanges between the layout of Accumulator and plain rows.
template <int Keys>
struct ScoreStaging {
  SharedArray<float> floats;

  static ScoreStaging allocate(SharedLayout& layout, int rows) {
    return {layout.array<float>(rows * (Keys + 1))};
  }
  TREADLE_DEVICE float& operator()(int row, int key) const { return floats[row * (Keys + 1) + key]; }
};

// Within 3e-7 of tanh(x), absolutely.
TREADLE_DEVICE float fast_tanh(float x) {
  return fmaf(-2, fast_reciprocal(fast_exp2(x * (2 * kLog2E)) + 1), 1);
}

enum class Tanh : uint8_t { kAccurate, kFast };

// Applies the scale and the softcap to dot products. With a softcap, on_tanh(r, c, tanh) is called with each
// tanh.
template <Tanh Which, int Rows, int Columns, typename OnTanh>
TREADLE_DEVICE void scale_scores(const AttentionProblem& problem, Accumulator<Rows, Columns>& scores,
                                 OnTanh on_tanh) {
  const float scale = problem.softcap != 0 ? problem.scale / problem.softcap : problem.scale;
  scores.for_each([&](int, int, float& score) { score = multiply_rounded(score, scale); });
  if (problem.softcap == 0) return;
  scores.for_each([&](int r, int c, float& score) {
    score = Which == Tanh::kFast ? fast_tanh(score) : tanhf(score);
    on_tanh(r, c, score);
    score = multiply_rounded(score, problem.softcap);
  });
}

// Subtracts `slope` times the distance between query and key from row r. `distance` is signed, is that of the
// lane's first column, and falls by 1 with each column.
template <int Rows, int Columns>
TREADLE_DEVICE void apply_alibi(Accumulator<Rows, Columns>& scores, int r, float slope, int distance) {
  TREADLE_UNROLL
  for (int c = 0; c < scores.kOwnColumns; ++c)
    scores(r, c) = fmaf(
        -slope, fabsf(static_cast<float>(distance) - static_cast<float>(get_column_offset(c))), scores(r, c));
}

// Applies the scale, the softcap and ALiBi to a warp's dot products with the keys from `first` on.
template <Tanh Which, int Rows, int Keys, typename OnTanh>
TREADLE_DEVICE void transform_scores(const AttentionProblem& problem, const WarpRows& rows, int first,
                                     Accumulator<Rows, Keys>& scores, OnTanh on_tanh) {
  scale_scores<Which>(problem, scores, on_tanh);
  if (!problem.alibi_slopes) return;
  const int lead = static_cast<int>(rows.sequence.first_position) - first - get_lane_column(0);
  TREADLE_UNROLL
  for (int r = 0; r < scores.kOwnRows; ++r)
    apply_alibi(scores, r, problem.alibi_slopes.get_row(rows.sequence.batch).get(rows[r].head),
                rows[r].query + lead);
}

// From a bit for each of 32 keys, the 8 bits of this lane's columns of an Accumulator.
TREADLE_DEVICE uint32_t get_own_column_bits(uint32_t key_bits) {
  return (key_bits >> get_lane_column(0) & 0x03030303) * 0x01041040 >>
         24;  // packs the low 2 bits of each byte
}

// A bit for each of a lane's columns.
template <int Keys>
using ColumnMask = std::array<uint32_t, ceil_div(Keys / kRowLanes, 32)>;

// Which of a lane's columns hold `keys`, in an Accumulator that starts at key `first`. They are not clamped,
// so 8 keys later they are 2 less.
TREADLE_DEVICE Span get_own_columns(Span keys, int first) {
  const auto count_columns_before = [&](int key) {
    const int distance = key - first - get_lane_column(0);
    return (distance >> 3) * 2 + std::min(distance & 7, 2);
  };
  return {count_columns_before(keys.begin), count_columns_before(keys.end)};
}

// Sets row r to -inf outside the lane's columns get_columns(r), and in those that are not in `unmasked`.
template <int Rows, int Keys, typename GetColumns>
TREADLE_DEVICE void mask_columns(Accumulator<Rows, Keys>& scores, GetColumns get_columns,
                                 const ColumnMask<Keys>* unmasked) {
  constexpr int kColumns = Keys / kRowLanes;
  TREADLE_UNROLL
  for (int r = 0; r < scores.kOwnRows; ++r) {
    const Span columns = get_columns(r);
    TREADLE_UNROLL
    for (int run = 0; run < kColumns; run += 32) {
      const uint32_t bits = (unmasked != nullptr ? (*unmasked)[run / 32] : ~0U) &
                            make_bit_range(columns.begin - run, columns.end - run);
      TREADLE_UNROLL
      for (int c = run; c < std::min(run + 32, +kColumns); ++c)
        scores(r, c) = (bits & 1U << (c - run)) != 0 ? scores(r, c) : -kInfinity;
    }
  }
}

// The same outside the keys get_visible(r), for scores that start at key `first`.
template <int Rows, int Keys, typename GetVisible>
TREADLE_DEVICE void apply_mask(int first, Accumulator<Rows, Keys>& scores, GetVisible get_visible,
                               const ColumnMask<Keys>* unmasked = nullptr) {
  mask_columns(scores, [&](int r) { return get_own_columns(get_visible(r), first); }, unmasked);
}

TREADLE_DEVICE bool is_kept(const Dropout& dropout, uint64_t stream, int key) {
  return Dropout::draw<uint32_t>(stream, stream >> 32, key) >= dropout.threshold;
}

// Which of a lane's probabilities dropout keeps.
template <int Rows, int Keys>
class DropoutKeepMask {
 public:
  TREADLE_DEVICE DropoutKeepMask(const Dropout& dropout, const WarpRows& rows, int first) {
    TREADLE_UNROLL
    for (int r = 0; r < Rows / 8; ++r)
      bits_[r] = dropout ? draw(dropout, rows.sequence.batch, rows[r], first) : ~0U;
  }

  TREADLE_DEVICE bool has(int r, int c) const { return (bits_[r] & 1U << c) != 0; }

 private:
  static TREADLE_DEVICE uint32_t draw(const Dropout& dropout, int64_t batch, const QueryRow& row, int first) {
    const uint64_t stream = dropout.get_stream(batch, row.head, row.query);
    uint32_t bits = 0;
    TREADLE_UNROLL_BY(4)
    for (int c = 0; c < Keys / 4; ++c) {
      if (is_kept(dropout, stream, first + get_lane_column(c))) bits |= 1U << c;
    }
    return bits;
  }

  std::array<uint32_t, Rows / 8> bits_;
};

template <int Rows, int Keys>
TREADLE_DEVICE void apply_dropout(const Dropout& dropout, const WarpRows& rows, int first,
                                  Accumulator<Rows, Keys>& probabilities) {
  if (!dropout) return;
  const DropoutKeepMask<Rows, Keys> keep_mask(dropout, rows, first);
  probabilities.for_each([&](int r, int c, float& value) { value = keep_mask.has(r, c) ? value : 0; });
}

// Makes scores from tiles that the whole block loads. `Rows` is those of one warp.
template <typename Element, int Rows, int Keys, bool IsQuantized = false>
struct Scorer {
  using Scores = Accumulator<Rows, Keys>;

  QueryTile query_tile;
  TensorTile<Element> queries, keys;
  ScoreStaging<Keys> bias;
  SharedArray<KvPointers> tables;

  // Tiles are padded to `width` channels.
  static Scorer allocate(SharedLayout& layout, const AttentionProblem& problem, int warps, int64_t width) {
    const int rows = warps * Rows;
    return {QueryTile::allocate(layout, rows), layout.tile<Element>(rows, width, problem.q),
            layout.tile<Element>(Keys, width, problem.k),
            ScoreStaging<Keys>::allocate(layout, problem.bias ? rows : 0),
            KvTileIterator<Keys>::allocate_tables(layout)};
  }

  static TREADLE_DEVICE int get_row_index(int r) { return QueryTile::get_row_index<Rows>(r); }
  TREADLE_DEVICE const QueryRow& get_row(int r) const { return query_tile.get_own_row<Rows>(r); }
  TREADLE_DEVICE KvTileIterator<Keys> make_kv_iterator() const {
    return {tables, query_tile.get_key_range()};
  }

  // With the whole block: starts to load the queries and the first KV tile, which must exist.
  TREADLE_DEVICE void start(const AttentionProblem& problem, const KvTileIterator<Keys>& kv_tiles) const {
    query_tile.load(problem.q, queries);
    kv_tiles[0].locate(problem, query_tile, kv_tiles.keys.end);
    sync_block();
    load_keys(problem, kv_tiles[0]);
    commit_copies();
  }

  // With the whole block: starts to load a tile's keys. They are ready after their copies have completed,
  // convert_keys() and a barrier.
  TREADLE_DEVICE void load_keys(const AttentionProblem& problem, const KvTile<Keys>& tile) const {
    if constexpr (IsQuantized) {
      load_codes(keys, tile, &KvPointers::k, problem.k_scales, query_tile);
    } else {
      tile.load_keys(keys);
    }
  }
  TREADLE_DEVICE void convert_keys(const AttentionProblem& problem) const {
    if constexpr (IsQuantized) convert_codes(keys, Keys, problem.k.dtype);
  }

  // Masked scores are -inf. `on_tanh` is for transform_scores().
  template <typename OnTanh>
  TREADLE_DEVICE Scores compute(const AttentionProblem& problem, const KvTile<Keys>& tile, Span common_keys,
                                OnTanh on_tanh) const {
    Scores scores;
    multiply<Major::kK, Major::kK>(scores, queries.offset_rows(get_warp_index() * Rows), keys,
                                   static_cast<int>(problem.q.get_width()));
    if constexpr (IsQuantized) apply_row_scales(scores, keys);
    const WarpRows rows = query_tile.get_warp_rows<Rows>();
    transform_scores<Tanh::kAccurate>(problem, rows, tile.first, scores, on_tanh);
    if (problem.bias) add_bias(problem.bias, scores, tile);
    if (!common_keys.covers(tile.first, Keys))
      apply_mask(tile.first, scores, [&](int r) { return rows[r].visible; });
    if (problem.key_mask) {
      scores.for_each([&](int, int c, float& score) {
        if (!tile.slots[get_lane_column(c)].is_visible()) score = -kInfinity;
      });
    }
    return scores;
  }

  TREADLE_DEVICE Scores compute(const AttentionProblem& problem, const KvTile<Keys>& tile,
                                Span common_keys) const {
    return compute(problem, tile, common_keys, [](int, int, float) {});
  }

 private:
  // Lanes read along the keys, in a loop that stays rolled whatever the bias's dtype and strides.
  TREADLE_DEVICE void add_bias(const View<4>& view, Scores& scores, const KvTile<Keys>& tile) const {
    TREADLE_NO_UNROLL
    for (int element = get_lane_index(); element < Rows * Keys; element += kWarpLanes) {
      const int index = get_warp_index() * Rows + element / Keys;
      const int key = tile.first + element % Keys;
      const QueryRow& own = query_tile.rows[index];
      bias(index, element % Keys) =
          own.visible.contains(key)
              ? view.get_row(query_tile.get_header().sequence.batch, own.head, own.query).get(key)
              : 0;
    }
    sync_warp();
    scores.for_each([&](int r, int c, float& score) { score += bias(get_row_index(r), get_lane_column(c)); });
  }
};

// Row maximum and log-sum saved by the forward pass: p = exp(score - max - log_sum).
struct SoftmaxStats {
  float shift = 0;
  float inverse_sum = 0;

  static TREADLE_DEVICE SoftmaxStats load(Row stats) {
    if (stats.data == nullptr) return {};
    const auto max = read<float>(stats.data);
    const auto log_sum = read<float>(stats.offset_by(1).data);
    return max == -kInfinity ? SoftmaxStats{} : SoftmaxStats{max, expf(-log_sum)};
  }
  // The excess is above 0 only in a padding row, or if the forward pass summed in another order.
  TREADLE_DEVICE float compute_probability(float score) const {
    const float excess = score - shift;
    return fast_exp(excess > 0 ? 0 : excess) * inverse_sum;
  }
};

}  // namespace treadle::cuda
