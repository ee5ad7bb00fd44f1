// A warp's GEMMs of 16 rows with a tile of 32 keys of int8 or fp8 codes. ldmatrix loads two codes as one
// element, and they are converted in registers. The MMAs are fp16 for bf16 queries too, since the conversion
// to fp16 takes the fewest instructions.
#pragma once

#include "cuda/tile/quantized_tile.h"

namespace treadle::cuda {

constexpr int kCodeTileKeys = kWarpLanes;

// The order that takes fewer instructions.
template <typename Code>
constexpr ByteOrder kKeyByteOrder =
    std::is_same_v<Code, Int8> ? ByteOrder::kInterleaved : ByteOrder::kAdjacent;

// With the whole block: converts 16 rows of up to 256 elements of `dtype` in place, for multiply_key_codes().
// Each row is divided by a power of two, which becomes its row scale, so that its largest magnitude is from
// 2^14 to 2^15. That is exact for bf16 elements down to 2^-31 of the largest. Each run of 16 channels is
// permuted to the order in which the MMA receives the codes.
template <typename Code>
TREADLE_DEVICE void convert_queries(SharedTile<Float16> queries, DType dtype) {
  constexpr int kLanes = 16;  // to a row
  const int column = get_thread_index() % kLanes * kTileSide;
  TREADLE_NO_UNROLL
  for (int row = get_thread_index() / kLanes; row < kTileSide; row += get_thread_count() / kLanes) {
    std::array<Pack, 2> packs{};
    float max_abs = 0x1p-112F;
    TREADLE_UNROLL
    for (int half = 0; half < 2 && column < queries.width; ++half) {
      const std::byte* from = queries.at(row, column + half * kPackFloats);
      packs[half] =
          dtype == DType::kBFloat16 ? load_whole_pack<BFloat16>(from) : load_whole_pack<Float16>(from);
      TREADLE_UNROLL
      for (const float value : packs[half]) max_abs = fmaxf(max_abs, fabsf(value));
    }
    const uint32_t exponent = (std::bit_cast<uint32_t>(max_lanes<kLanes>(max_abs)) >> 23) - 14;
    if (column == 0) get_row_scale(queries, row) = std::bit_cast<float>(exponent << 23);
    TREADLE_UNROLL
    for (int half = 0; half < 2 && column < queries.width; ++half) {
      Pack permuted;
      TREADLE_UNROLL
      for (int i = 0; i < kPackFloats; ++i) {
        const int byte = kKeyByteOrder<Code> == ByteOrder::kAdjacent ? 2 * half + i % 2 : half + i % 2 * 2;
        const int channel = i / 2 * 4 + byte;
        permuted[i] = packs[channel / kPackFloats][channel % kPackFloats];
      }
      store_whole_pack<Float16>(queries.at(row, column + half * kPackFloats),
                                scale_pack(permuted, std::bit_cast<float>((254 - exponent) << 23)));
    }
  }
}

// Returns the dot products of the queries from convert_queries() with the dequantized keys.
template <int Dim, typename Code>
TREADLE_DEVICE Accumulator<kTileSide, kCodeTileKeys> multiply_key_codes(SharedTile<Float16> queries,
                                                                        SharedTile<Code> keys) {
  Accumulator<kTileSide, kCodeTileKeys> scores;
  TREADLE_UNROLL_BY(4)
  for (int first = 0; first < Dim; first += kTileSide) {
    const Fragment a = load_fragment<MmaOperand::kA, Major::kK>(queries, 0, first);
    // Word i of lane 4g + t holds channels 4t to 4t + 3 of key 8i + g.
    const Fragment codes = load_matrices<false>(keys.at(get_lane_index(), first));
    TREADLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::array<uint32_t, 2> b = convert_to_pairs<Float16, Code, kKeyByteOrder<Code>>(codes[i]);
      mma<Float16>(scores.tiles[0][i], a, b[0], b[1]);
    }
  }
  scores.for_each([&](int r, int c, float& score) {
    score *= get_row_scale(queries, get_lane_row(r)) * get_row_scale(keys, get_lane_column(c));
  });
  return scores;
}

// out += weights @ the unscaled codes of `values`. In each run of 16 columns of `out`, the first 8 are the
// even channels and the last 8 the odd ones.
template <int Dim, typename Code>
TREADLE_DEVICE void multiply_value_codes(Accumulator<kTileSide, Dim>& out,
                                         const Accumulator<kTileSide, kCodeTileKeys>& weights,
                                         SharedTile<Code> values) {
  const std::array<Fragment, 2> a = {make_fragment<Float16>(weights, 0, 0),
                                     make_fragment<Float16>(weights, 0, kTileSide)};
  TREADLE_UNROLL
  for (int j = 0; j < Dim / kTileSide; ++j) {
    // Word i of lane 4g + t holds channels 2g and 2g + 1 of key 8i + 2t, and then of the next key.
    const Fragment codes = load_matrices<true>(values.at(get_lane_index(), j * kTileSide));
    TREADLE_UNROLL
    for (int step = 0; step < 2; ++step) {
      const auto b0 = convert_to_pairs<Float16, Code, ByteOrder::kInterleaved>(codes[2 * step]);
      const auto b1 = convert_to_pairs<Float16, Code, ByteOrder::kInterleaved>(codes[2 * step + 1]);
      mma<Float16>(out.tiles[0][2 * j], a[step], b0[0], b1[0]);
      mma<Float16>(out.tiles[0][2 * j + 1], a[step], b0[1], b1[1]);
    }
  }
}

// Writes this lane's part of row r of the `out` of multiply_value_codes() as floats, in channel order.
template <int Dim>
TREADLE_DEVICE void store_interleaved_row(const Accumulator<kTileSide, Dim>& out, int r, std::byte* to) {
  TREADLE_UNROLL
  for (int c = 0; c < out.kOwnColumns; c += 4) {
    write(to + (c + get_lane_index() % kRowLanes) * kChunkBytes,
          std::bit_cast<Chunk>(std::array{out(r, c), out(r, c + 2), out(r, c + 1), out(r, c + 3)}));
  }
}

}  // namespace treadle::cuda
