// The part of a quantized GEMM that fills its weight tiles. The codes of the next step are loaded into
// registers during the MMAs, then decoded, scaled and rounded to Element on their way to shared memory.
#pragma once

#include "cuda/kernels/quantized_tiles.h"

namespace treadle::cuda {

// The weight is K-major in the forward pass, and N-major in the backward pass. A thread loads each row's
// metadata.
template <typename Element, Major How, TileShape Shape>
struct WeightTileLoader : QuantizedTiles {
  static constexpr int kMaxThreads = Shape.rows;
  static constexpr int kRows = Shape.rows;
  static constexpr int kColumns = Shape.columns;
  static constexpr int kStepK = 128 / sizeof(Element);
  static constexpr bool kIsForward = How == Major::kK;
  // A scaled weight may lie outside the range of fp16, so each column of the result is normalized.
  static constexpr bool kIsNormalized = std::is_same_v<Element, Float16>;

  // A weight tile has the axes of the weight.
  static constexpr int kWeightRows = kIsForward ? kColumns : kStepK;
  static constexpr int kWeightColumns = kIsForward ? kStepK : kColumns;
  static constexpr int kRowSegments = kWeightColumns / WeightSegment::kColumns;
  static constexpr int kSegments = kWeightRows * kRowSegments / kMaxThreads;  // of each thread

  using Segments = std::array<WeightSegment, kSegments>;

  // At the start of shared memory.
  struct TileMetadata {
    std::array<const std::byte*, kRows> x_rows;  // null past the tile's rows
    std::array<float, kColumns> bias;
    std::array<float, kColumns> normalizers;  // powers of two
  };

  static TREADLE_DEVICE TileMetadata& get_metadata() { return SharedArray<TileMetadata>{}[0]; }

  TREADLE_DEVICE OutputTile get_own_tile() const {
    const auto block = static_cast<uint32_t>(get_block_index());
    const auto column_tiles = static_cast<uint32_t>(column_tile_count);
    return get_tile(block / column_tiles, block % column_tiles);
  }

  // With the whole block.
  TREADLE_DEVICE void write_metadata(const OutputTile& tile, const ChunkedWeight& weight) const {
    const int index = get_thread_index();
    TileMetadata& metadata = get_metadata();
    metadata.x_rows[index] =
        index < tile.row_count ? gemm.x.get_row(get_x_row(tile.first_row + index)).data : nullptr;
    if (index < kColumns) metadata.bias[index] = load_bias(tile, index);
    if (kIsNormalized && index < kColumns) {
      // The largest scale becomes less than 128, and 128 * Float8::kMax is finite in fp16.
      const uint32_t exponent = std::bit_cast<uint32_t>(find_max_scale(tile, weight)) >> 23;
      metadata.normalizers[index] = std::bit_cast<float>((260 - std::max(exponent, 7U)) << 23);
    }
    sync_block();
  }

  // Returns the result in a column of the tile, from its accumulator.
  static TREADLE_DEVICE float finish_sum(float sum, int column) {
    const TileMetadata& metadata = get_metadata();
    if constexpr (kIsNormalized)  // times the reciprocal of a power of two
      sum *= std::bit_cast<float>((254U << 23) - std::bit_cast<uint32_t>(metadata.normalizers[column]));
    return sum + metadata.bias[column];
  }

  // Returns read_weight(row, column) for an element of the weight tile of `step`, or zeros outside the
  // weight.
  template <typename Read>
  TREADLE_DEVICE auto read_tile_element(const OutputTile& tile, int step, int tile_row, int tile_column,
                                        Read read_weight) const {
    const int k = step * kStepK + (kIsForward ? tile_column : tile_row);
    const int column = tile.first_column + (kIsForward ? tile_row : tile_column);
    if (k >= get_k() || column >= column_count) return decltype(read_weight(0, 0)){};
    return read_weight(kIsForward ? get_weight_row(column) : k, kIsForward ? k : column);
  }

  TREADLE_DEVICE Segments load_segments(const OutputTile& tile, const ChunkedWeight& weight, int step) const {
    Segments segments;
    TREADLE_UNROLL
    for (int i = 0; i < kSegments; ++i)
      segments[i] = read_tile_element(tile, step, get_segment_row(i), get_segment_column(),
                                      [&](int row, int column) { return weight.load_segment(row, column); });
    return segments;
  }

  // get_address(row, column) returns the address of a pack of the weight tile.
  template <typename GetAddress>
  TREADLE_DEVICE void store_segments(const ChunkedWeight& weight, const Segments& segments,
                                     GetAddress get_address) const {
    TREADLE_UNROLL
    for (int i = 0; i < kSegments; ++i) {
      const int row = get_segment_row(i);
      const int column = get_segment_column();
      float scale = weight.convert_scale(segments[i].scale_bits);
      if (kIsNormalized) scale *= get_metadata().normalizers[kIsForward ? row : column];
      const std::array<Pack, 2> packs = segments[i].decode(gemm.weight.data.dtype, scale);
      store_whole_pack<Element>(get_address(row, column), packs[0]);
      store_whole_pack<Element>(get_address(row, column + kPackFloats), packs[1]);
    }
  }

 private:
  static TREADLE_DEVICE int get_segment_row(int i) {
    return get_thread_index() / kRowSegments + i * (kMaxThreads / kRowSegments);
  }
  static TREADLE_DEVICE int get_segment_column() {
    return get_thread_index() % kRowSegments * WeightSegment::kColumns;
  }

  // Returns the largest finite magnitude among the scales of this thread's column of the result.
  TREADLE_DEVICE float find_max_scale(const OutputTile& tile, const ChunkedWeight& weight) const {
    const int column = std::min(tile.first_column + get_thread_index(), column_count - 1);
    // In the backward pass the columns of a warp have the same scales, so its lanes divide them.
    const int shift = kIsForward ? shifts.columns : shifts.rows;
    float max_scale = 0;
    TREADLE_UNROLL_BY(4)
    for (int i = kIsForward ? 0 : get_lane_index(); i <= (get_k() - 1) >> shift;
         i += kIsForward ? 1 : kWarpLanes) {
      const uint32_t bits =
          kIsForward ? weight.load_scale_bits(weight.get_scales(get_weight_row(column)), i << shift)
                     : weight.load_scale_bits(weight.get_scales(i << shift), column);
      const float scale = std::fabs(weight.convert_scale(bits));
      max_scale = scale < kInfinity ? fmaxf(max_scale, scale) : max_scale;
    }
    return kIsForward ? max_scale : max_lanes<kWarpLanes>(max_scale);
  }
};

}  // namespace treadle::cuda
