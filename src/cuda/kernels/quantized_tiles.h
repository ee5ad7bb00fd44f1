// The tile scheduler and the epilogue that the quantized GEMV and GEMM share, and their entry points.
#pragma once

#include "cuda/kernels/weight_gemm.h"
#include "cuda/tile/gated_activation.h"
#include "cuda/tile/indices.h"
#include "cuda/tile/mma.h"
#include "cuda/tile/quantized_weight.h"

namespace treadle::cuda {

struct TileShape {
  int rows;
  int columns;
};

constexpr TileShape kSmallGemvTile{8, 32};
constexpr TileShape kLargeGemvTile{32, 64};
constexpr TileShape kGemmTile{128, 128};       // of 16-bit operands
constexpr TileShape kLargeGemmTile{256, 128};  // on Hopper

// For the forward pass. gemm.x is 16-bit with aligned rows, and each activation row is the sum of
// `term_count` consecutive rows of it. Scales are applied in fp32, so no operand is rounded.
void run_quantized_gemv(const WeightGemm& gemm, BlockShifts shifts, int term_count, bool uses_large_tile);

// gemm.x has aligned rows, and the weight is rounded to its dtype. Without `shifts`, that must be fp32.
void run_quantized_gemm(const WeightGemm& gemm, std::optional<BlockShifts> shifts);

namespace hopper {
// The same for a 16-bit gemm.x.
void run_quantized_gemm(const WeightGemm& gemm, BlockShifts shifts, bool uses_large_tile);
}  // namespace hopper

struct OutputTile {
  int64_t group;
  int64_t first_row;
  int row_count;  // may be 0
  int first_column;
};

// The columns of a tile are those of the result before the activation. A gated GEMM permutes them so that
// each gate is followed by its up value.
struct QuantizedTiles {
  WeightGemm gemm;
  BlockShifts shifts;
  VarlenTileIndex tile_index;
  // With few rows most groups are empty, so each row gets a block, which exits unless a tile begins there.
  bool is_indexed_by_row;
  int tile_columns;
  int column_count;
  int64_t row_tile_count;
  int64_t column_tile_count;

  QuantizedTiles(const WeightGemm& gemm, BlockShifts shifts, TileShape shape)
      : gemm(gemm),
        shifts(shifts),
        tile_index(gemm.groups, shape.rows),
        is_indexed_by_row(gemm.row_groups != nullptr && gemm.out.rows <= tile_index.count()),
        tile_columns(shape.columns),
        column_count(static_cast<int>(gemm.count_result_columns())),
        row_tile_count(is_indexed_by_row ? gemm.out.rows : tile_index.count()),
        column_tile_count(ceil_div(column_count, shape.columns)) {}

  int64_t count_blocks() const { return row_tile_count * column_tile_count; }

  TREADLE_DEVICE int get_k() const { return static_cast<int>(gemm.x.columns); }

  TREADLE_DEVICE OutputTile get_tile(uint32_t row_tile, uint32_t column_tile) const {
    const int first_column = static_cast<int>(column_tile) * tile_columns;
    if (!is_indexed_by_row) {
      const VarlenTile tile = tile_index[row_tile];
      return {tile.batch, tile.extent.start + tile.rows.begin, static_cast<int>(tile.rows.size()),
              first_column};
    }
    const int64_t group = gemm.row_groups[row_tile];
    if (group == gemm.groups.count) return {};
    const Extent extent = gemm.groups[group];
    const auto tile_rows = static_cast<int>(tile_index.rows);
    const auto row = static_cast<int>(row_tile - extent.start);
    const int row_count = std::min(tile_rows, static_cast<int>(extent.length) - row);
    return {group, row_tile, row % tile_rows == 0 ? row_count : 0, first_column};
  }

  TREADLE_DEVICE int64_t get_x_row(int64_t row) const {
    return gemm.x_rows != nullptr ? gemm.x_rows[row] : row;
  }

  // In the forward pass: the row of the weight, and the element of the bias, for a column of the result.
  TREADLE_DEVICE int get_weight_row(int column) const {
    if (!gemm.is_gated || gemm.activation.is_interleaved) return column;
    return (column >> 1) + (column & 1) * (column_count >> 1);
  }

  // `column` counts from the tile's first.
  TREADLE_DEVICE float load_bias(const OutputTile& tile, int column) const {
    if (!gemm.bias || tile.first_column + column >= column_count) return 0;
    return gemm.bias.get_row(tile.group).get(get_weight_row(tile.first_column + column));
  }

  // With the whole block: applies the activation to `results`, which include the bias, and writes the tile.
  template <int Columns>
  TREADLE_DEVICE void store_tile(const OutputTile& tile, SharedTile<float> results) const {
    const int gate_shift = gemm.is_gated ? 1 : 0;
    const int pack_shift = std::countr_zero(unsigned{Columns / kPackFloats}) - gate_shift;
    TREADLE_NO_UNROLL
    for (int index = get_thread_index(); index < tile.row_count << pack_shift; index += get_thread_count()) {
      const int row = index >> pack_shift;
      const int first = (index - (row << pack_shift)) * kPackFloats;
      const std::byte* from = results.at(row, first << gate_shift);
      Pack pack = load_whole_pack<float>(from);
      if (gemm.is_gated)
        pack = GateUpPacks::deinterleave(pack, load_whole_pack<float>(from + sizeof(Pack)))
                   .apply(gemm.activation);
      store_pack(gemm.out.get_row(tile.first_row + row), (tile.first_column >> gate_shift) + first,
                 gemm.out.columns, pack);
    }
  }
};

}  // namespace treadle::cuda
