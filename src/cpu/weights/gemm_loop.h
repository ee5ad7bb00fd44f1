// The GEMM on weights: decodes one tile of kWeightTileRows x kBlockK at a time into the L1 cache, as operand
// A, and multiplies it by each panel of tokens, as operand B.
//
// A Tile holds the decoded weights of one compute type. It defines:
//   kPackedFloats                                the size of one K block of a panel
//   pack(x, first_k, packed, variances)          packs that block, and adds to the tokens' variance factors
//   decode(weight, rows, k_range, variances)     the same for the weights
//   multiply(packed, lanes, sums, prefetch)      adds the tile times the first `lanes` tokens to `sums`
#pragma once

#include "cpu/gemm/pack.h"
#include "cpu/storage/gemm_block.h"
#include "cpu/weights/weight_kernel.h"

namespace treadle::cpu::TREADLE_ISA {

inline RowSet slice_columns(RowSet rows, Interval columns) {
  rows.base += columns.begin * rows.channel_stride;
  rows.width = columns.size();
  return rows;
}

template <typename Tile>
constexpr int64_t count_gemm_panel_floats(int64_t k) {
  return ceil_div(k, kBlockK) * Tile::kPackedFloats;
}

template <typename Tile>
void pack_gemm_panel(const RowSet& x, float* panel, float* variances) {
  fill(variances, x.count, 0);
  for (int64_t first = 0; first < x.width; first += kBlockK, panel += Tile::kPackedFloats)
    Tile::pack(slice_columns(x, Interval{first, x.width}.get_tile(0, kBlockK)), first, panel, variances);
}

// Returns the stored elements and scales of a tile, for prefetching.
inline std::array<RowSet, 2> get_tile_storage(const WeightMatrix& weight, Interval rows, Interval k_range) {
  if (rows.empty() || k_range.empty()) return {};
  const Matrix data = get_stored_block(weight, rows, k_range);
  std::array<RowSet, 2> storage{RowSet::from_matrix(is_transposed(data) ? data.transposed() : data)};
  // The scales of all K blocks share a few cache lines.
  if (weight.is_mxfp4() && k_range.begin == 0)
    storage[1] = RowSet::from_matrix(weight.scales.get_block(rows));
  return storage;
}

// The workspace holds the sums as [panel][row][token].
template <typename Tile>
void multiply_gemm(const WeightBlock& block) {
  const Interval all_k{0, block.weight.get_column_count()};
  const int64_t padded_rows = block.get_result_stride();
  const int64_t tile_count = padded_rows / kWeightTileRows;
  const int64_t panel_count = ceil_div(block.token_count, kGemmPanelTokens);
  const int64_t panel_floats = count_gemm_panel_floats<Tile>(all_k.end);
  const auto get_panel_tokens = [&](int64_t panel) {
    return Interval{0, block.token_count}.get_tile(panel, kGemmPanelTokens).size();
  };
  fill(block.workspace, panel_count * padded_rows * kGemmPanelTokens, 0);
  fill(block.row_variances, padded_rows, 0);
  Tile tile;
  for (int64_t k_block = 0; k_block < ceil_div(all_k.end, kBlockK); ++k_block) {
    for (int64_t index = 0; index < tile_count; ++index) {
      tile.decode(block.weight, block.rows.get_tile(index, kWeightTileRows), all_k.get_tile(k_block, kBlockK),
                  block.row_variances + index * kWeightTileRows);
      const bool is_last = index + 1 == tile_count;
      const auto next =
          get_tile_storage(block.weight, block.rows.get_tile(is_last ? 0 : index + 1, kWeightTileRows),
                           all_k.get_tile(k_block + (is_last ? 1 : 0), kBlockK));
      for (int64_t panel = 0; panel < panel_count; ++panel) {
        const auto get_share = [&](const RowSet& rows) {
          return rows.slice({rows.count * panel / panel_count, rows.count * (panel + 1) / panel_count});
        };
        tile.multiply(block.panels + panel * panel_floats + k_block * Tile::kPackedFloats,
                      pad_to_vectors(get_panel_tokens(panel)),
                      block.workspace + (panel * padded_rows + index * kWeightTileRows) * kGemmPanelTokens,
                      std::array{get_share(next[0]), get_share(next[1])});
      }
    }
  }
  for (int64_t panel = 0; panel < panel_count; ++panel) {
    transpose_rows(RowSet::from_floats(block.workspace + panel * padded_rows * kGemmPanelTokens, padded_rows,
                                       pad_to_vectors(get_panel_tokens(panel)), kGemmPanelTokens),
                   block.results + panel * kGemmPanelTokens * padded_rows, padded_rows);
  }
}

template <typename Tile, bool IsInt16 = false>
constexpr WeightKernel kGemmKernel = {.panel_tokens = kGemmPanelTokens,
                                      .count_panel_floats = count_gemm_panel_floats<Tile>,
                                      .pack = pack_gemm_panel<Tile>,
                                      .multiply = multiply_gemm<Tile>,
                                      .rounded = IsInt16 ? RoundedOperands::kBoth : RoundedOperands::kNone};

}  // namespace treadle::cpu::TREADLE_ISA
