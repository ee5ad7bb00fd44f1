// The backward pass for every GPU, dtype and option: one query-major kernel for dQ and dbias, and one
// key-major kernel for dK and dV. Both compute the scores, so no result is summed in an order that varies.
#pragma once

#include "cuda/kernels/attention_plan.h"
#include "cuda/kernels/backward_stats.h"

namespace treadle::cuda {

struct BackwardArguments {
  AttentionProblem problem;
  GradientViews gradients;  // dbias is fp32 sums, or absent
  TokenView deltas;
  TokenView sink_shares;  // optional
  Selections selections;
  const int* only_if = nullptr;  // optional: a NonFiniteFlag, with which a tile is a single token
};

// With `adds_to_keys` it also computes dK and dV, with atomics for each query tile.
void compute_query_gradients(const BackwardArguments& arguments, bool adds_to_keys);
void compute_key_gradients(const BackwardArguments& arguments);

// What both kernels do for one pair of a query tile and a KV tile. A warp has 16 query rows.
template <typename Element>
struct ScoreGradients {
  static constexpr int kKeys = sizeof(Element) == 4 ? 16 : 32;
  static constexpr int kPanelColumns = 32;  // of dK or dV, for one warp at a time
  using Scores = Accumulator<kTileSide, kKeys>;
  using ColumnPanel = Accumulator<kKeys, kPanelColumns>;

  struct RowStats {
    SoftmaxStats softmax;
    float delta = 0;
  };
  using WarpStats = std::array<RowStats, Scores::kOwnRows>;

  Scorer<Element, kTileSide, kKeys> scorer;
  TensorTile<Element> dout, values;
  SharedTile<Element> probabilities, dscores;

  // Q and K are padded to `width` channels.
  static ScoreGradients allocate(SharedLayout& layout, const BackwardArguments& arguments, int warps,
                                 int64_t width) {
    const AttentionProblem& problem = arguments.problem;
    const int rows = warps * kTileSide;
    const int64_t value_width = round_up(problem.v.get_width(), kPanelColumns);
    return {decltype(scorer)::allocate(layout, problem, warps, round_up(width, kPanelColumns)),
            layout.tile<Element>(rows, value_width, arguments.gradients.dout),
            layout.tile<Element>(kKeys, value_width, problem.v), layout.tile<Element>(rows, kKeys),
            layout.tile<Element>(rows, kKeys)};
  }

  // Starts to load Q and dO.
  TREADLE_DEVICE WarpStats load_rows(const BackwardArguments& arguments) const {
    const QueryTile& query_tile = scorer.query_tile;
    query_tile.load(arguments.problem.q, scorer.queries);
    query_tile.load(arguments.gradients.dout, dout);
    const auto read_stats = [&](int index) {
      if (!query_tile.rows[index].exists()) return RowStats{};
      return RowStats{SoftmaxStats::load(query_tile.get_tensor_row(arguments.problem.stats, index)),
                      read<float>(query_tile.get_tensor_row(arguments.deltas, index).data)};
    };
    return {read_stats(scorer.get_row_index(0)), read_stats(scorer.get_row_index(1))};
  }

  TREADLE_DEVICE void load_keys(const KvTile<kKeys>& tile) const {
    tile.load_keys(scorer.keys);
    tile.load_values(values);
  }

  // Returns dS. A masked score contributes exactly nothing, whatever its row and key hold. Scores are also
  // masked where is_selected(r, c) is false. on_dscores(dS) is called before the softcap's derivative is
  // applied.
  template <typename IsSelected, typename OnDscores>
  TREADLE_DEVICE Scores compute(const AttentionProblem& problem, const KvTile<kKeys>& tile, Span common_keys,
                                const WarpStats& stats, bool shares, IsSelected is_selected,
                                OnDscores on_dscores) const {
    Scores cap_slopes;
    Scores scores = scorer.compute(problem, tile, common_keys,
                                   [&](int r, int c, float tanh) { cap_slopes(r, c) = 1 - tanh * tanh; });
    Scores result;
    multiply<Major::kK, Major::kK>(result, dout.offset_rows(get_warp_index() * kTileSide), values,
                                   static_cast<int>(problem.v.get_width()));
    const DropoutKeepMask<kTileSide, kKeys> keep_mask(
        problem.dropout, scorer.query_tile.template get_warp_rows<kTileSide>(), tile.first);
    scores.for_each([&](int r, int c, float& score) {
      const bool is_masked = score == -kInfinity || !is_selected(r, c);
      const float probability = is_masked ? 0 : stats[r].softmax.compute_probability(score);
      const float kept = keep_mask.has(r, c) ? problem.dropout.kept_scale : 0;
      score = probability * kept;
      result(r, c) = is_masked ? 0 : probability * (result(r, c) * kept - stats[r].delta);
    });
    on_dscores(result);
    if (problem.softcap != 0)
      result.for_each([&](int r, int c, float& value) { value = value == 0 ? 0 : value * cap_slopes(r, c); });
    if (shares) {
      share(scores, probabilities);
      share(result, dscores);
    }
    return result;
  }

  // The column panels of dK come first, then those of dV.
  constexpr int count_dk_panels() const {
    return static_cast<int>(ceil_div(scorer.keys.format.columns, kPanelColumns));
  }
  constexpr int count_panels() const { return count_dk_panels() + dout.width / kPanelColumns; }
  constexpr int get_panel_column(int index) const {
    return (index < count_dk_panels() ? index : index - count_dk_panels()) * kPanelColumns;
  }

  // dK += transpose(dS) @ Q or dV += transpose(P) @ dO, over the rows that all warps have shared.
  TREADLE_DEVICE void add_to_panel(ColumnPanel& panel, int index) const {
    const bool is_dk = index < count_dk_panels();
    multiply<Major::kMn, Major::kMn>(panel, is_dk ? dscores : probabilities,
                                     (is_dk ? scorer.queries : dout).offset_columns(get_panel_column(index)),
                                     scorer.query_tile.row_count);
  }

  // get_row(key) is a row of fp32 sums with `width` columns, or has null data.
  template <typename GetRow>
  TREADLE_DEVICE void reduce_panel(const ColumnPanel& panel, int index, int64_t width, GetRow get_row) const {
    TREADLE_UNROLL
    for (int r = 0; r < panel.kOwnRows; ++r) {
      auto* row = reinterpret_cast<float*>(get_row(get_lane_row(r)).data);
      TREADLE_UNROLL
      for (int c = 0; c < panel.kOwnColumns; c += 2) {
        const int column = get_panel_column(index) + get_lane_column(c);
        if (row != nullptr && column < width) atomic_add_pair(row + column, panel(r, c), panel(r, c + 1));
      }
    }
  }

 private:
  TREADLE_DEVICE void share(Scores& from, SharedTile<Element> to) const {
    from.for_each([&](int r, int c, float value) {
      if (c % 2 == 0)
        store_pair<Element>(to.at(scorer.get_row_index(r), get_lane_column(c)), value, from(r, c + 1));
    });
  }
};

// fp32 sums of dK and dV, for kernels that add to them from several blocks.
struct KeyGradientSums {
  ScratchTensor dk, dv;

  KeyGradientSums() = default;
  explicit KeyGradientSums(const GradientViews& gradients)
      : dk(DType::kFloat32, gradients.dk.shape, ScratchTensor::kZeros),
        dv(DType::kFloat32, gradients.dv.shape, ScratchTensor::kZeros) {}

  void write(const GradientViews& gradients, float scale) const {
    if (!dk.view) return;
    convert(dk.view, scale, gradients.dk);
    convert(dv.view, 1, gradients.dv);
  }
};

}  // namespace treadle::cuda
