// The GEMV on weights: dot products of a few tokens with rows that are decoded in registers.
//
// A Decoder handles one storage format in one compute type, one step of columns at a time. It defines:
//   kStep, kStepBytes          the columns of a step, and their size in a weight row
//   kPackedVectors             the size of one token's step. A panel is laid out as [step][token][vector].
//   pack_token(x, width, packed, step_stride)
//                              packs the steps of a token, and returns its variance factor
//   Scales                     follows one read stream: after seek(weight, row, buffer), read(group) returns
//                              the scale of each lane in the step that begins at `group`
//   decode(address)            returns a step of a weight row, in any form
//   accumulate(sum, decoded, scales, packed)
#pragma once

#include "cpu/storage/mxfp4.h"
#include "cpu/weights/weight_kernel.h"

namespace treadle::cpu::TREADLE_ISA {

// The defaults of a Decoder, which derives from this.
struct GemvDecoder {
  static constexpr int kMaxStreams = 4;
  static constexpr float kResultFactor = 1;  // the value of a decoded 1
  // If positive, the activations are rounded to int16, and this is the largest element without its scale.
  static constexpr float kMaxMagnitude = 0;
  // Whether a partial last step ends at the row's end, with zero activations for the columns that it repeats.
  // Otherwise it is copied and padded with zeros.
  static constexpr bool kOverlapsTail = false;
};

// The base of the Scales of MXFP4.
struct Mxfp4ScaleRow {
  static constexpr int64_t kPrefetchRows = 8;

  const std::byte* bytes = nullptr;
  int64_t count = 0;

  TREADLE_INLINE void seek(const WeightMatrix& weight, int64_t row, float* /*buffer*/) {
    bytes = weight.scales.get_row(row).data;
    count = weight.scales.columns;
    const std::byte* next = bytes + kPrefetchRows * weight.scales.row_stride;
    for (int64_t offset = 0; offset < count; offset += kCacheLine) __builtin_prefetch(next + offset);
  }
};

// Multiplies one row of each of `Streams` read streams by `Tokens` tokens.
template <typename Decoder, int Streams, int Tokens>
struct GemvTile {
  static constexpr int64_t kPrefetchDistanceBytes = 2 << 10;
  static constexpr int64_t kTokenFloats = Decoder::kPackedVectors * kLanes;
  static constexpr int64_t kGroupBytes = Decoder::kStepBytes * kGroupColumns / Decoder::kStep;
  using StreamScales = std::array<typename Decoder::Scales, Streams>;

  std::array<Floats, std::bit_ceil(size_t{Streams * Tokens})> sums{};  // [token][stream]
  std::array<Floats, Streams> max_scales{};

  TREADLE_INLINE void add_step(int stream, const std::byte* address, Floats scales, const float* packed) {
    if constexpr (Decoder::kMaxMagnitude > 0) max_scales[stream] = max(max_scales[stream], scales);
    const auto decoded = Decoder::decode(address);
    // Reloads the tokens for each stream, unless they fit in a few registers.
    if constexpr (Tokens * Decoder::kPackedVectors > kRegisters / 4) asm("" : "+r"(packed) : "r"(address));
    TREADLE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
      Floats& sum = sums[token * Streams + stream];
      sum = Decoder::accumulate(sum, decoded, scales, packed + token * kTokenFloats);
    }
  }

  TREADLE_INLINE void add_rows(const std::array<const std::byte*, Streams>& rows, uint64_t row_bytes,
                               const StreamScales& scales, const float* packed) {
    const uint64_t tail_bytes = row_bytes % Decoder::kStepBytes;
    const uint64_t end = Decoder::kOverlapsTail ? row_bytes : row_bytes - tail_bytes;
    for (uint64_t first = 0; first < end; first += Decoder::kStepBytes, packed += Tokens * kTokenFloats) {
      const uint64_t offset = Decoder::kOverlapsTail ? std::min(first, end - Decoder::kStepBytes) : first;
      TREADLE_UNROLL
      for (int stream = 0; stream < Streams; ++stream) {
        TREADLE_UNROLL
        for (int64_t line = 0; line < Decoder::kStepBytes; line += kCacheLine)
          __builtin_prefetch(rows[stream] + offset + kPrefetchDistanceBytes + line);
        add_step(stream, rows[stream] + offset, scales[stream].read(offset / kGroupBytes), packed);
      }
    }
    if (end == row_bytes) return;
    std::array<std::array<std::byte, Decoder::kStepBytes>, Streams> tails;
    for (int stream = 0; stream < Streams; ++stream) copy_tail(rows[stream] + end, tail_bytes, tails[stream]);
    TREADLE_UNROLL
    for (int stream = 0; stream < Streams; ++stream)
      add_step(stream, tails[stream].data(), scales[stream].read(end / kGroupBytes), packed);
  }

 private:
  // Without a call, which would make the compiler keep the sums in memory.
  static TREADLE_INLINE void copy_tail(const std::byte* from, uint64_t size,
                                       std::array<std::byte, Decoder::kStepBytes>& to) {
    to = {};
    uint64_t offset = 0;
    TREADLE_UNROLL
    for (uint64_t part = Decoder::kStepBytes / 2; part > 0; part /= 2) {
      if ((size & part) == 0) continue;
      __builtin_memcpy(&to[offset], from + offset, part);
      offset += part;
    }
  }
};

// Each stream is a contiguous part of the rows. A stream that ends early repeats the last row.
template <typename Decoder, int Tokens = kGemvPanelTokens>
__attribute__((noinline)) void multiply_gemv_panel(const WeightBlock& block, int64_t token_count,
                                                   const float* panel, float* results) {
  if constexpr (Tokens > 1) {
    if (token_count < Tokens)
      return multiply_gemv_panel<Decoder, Tokens - 1>(block, token_count, panel, results);
  }
  constexpr int kStreams = Tokens * 4 <= kRegisters / 4 ? Decoder::kMaxStreams : 2;
  using Tile = GemvTile<Decoder, kStreams, Tokens>;
  const WeightMatrix weight = block.weight;
  const int64_t row_count = block.rows.size();
  const int64_t stream_rows = ceil_div(row_count, kStreams);
  const int64_t stride = block.get_result_stride();
  const int64_t buffer_floats = ceil_div(weight.data.columns, kGroupColumns) + kLanes;
  typename Tile::StreamScales scales;
  for (int64_t iteration = 0; iteration < stream_rows; ++iteration) {
    const auto get_index = [&](int stream) {
      return std::min(stream * stream_rows + iteration, row_count - 1);
    };
    std::array<const std::byte*, kStreams> rows;
    TREADLE_UNROLL
    for (int stream = 0; stream < kStreams; ++stream) {
      rows[stream] = weight.data.get_row(block.rows.begin + get_index(stream)).data;
      scales[stream].seek(weight, block.rows.begin + get_index(stream),
                          block.workspace + stream * buffer_floats);
    }
    Tile tile;
    tile.add_rows(rows, weight.data.columns * size_of(weight.data.dtype), scales, panel);
    constexpr int kSumsPerVector = std::min<int>(tile.sums.size(), kLanes);
    TREADLE_UNROLL
    for (int first = 0; first < kStreams * Tokens; first += kSumsPerVector) {
      const Floats totals = Decoder::kResultFactor *
                            reduce_vectors<kSumsPerVector>([&](int i) { return tile.sums[first + i]; });
      TREADLE_UNROLL
      for (int i = first; i < std::min(first + kSumsPerVector, kStreams * Tokens); ++i)
        results[i / kStreams * stride + get_index(i % kStreams)] = totals[i - first];
    }
    if constexpr (Decoder::kMaxMagnitude > 0) {
      constexpr float kMinBound = 0x1p-60F;  // whose square is still a normal number
      TREADLE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const float bound = Decoder::kMaxMagnitude * reduce_max(tile.max_scales[stream])[0] + kMinBound;
        block.row_variances[get_index(stream)] = bound * bound;
      }
    }
  }
}

template <typename Decoder>
constexpr int64_t count_gemv_panel_floats(int64_t k) {
  return ceil_div(k, Decoder::kStep) * Decoder::kPackedVectors * kLanes * kGemvPanelTokens;
}

template <typename Decoder>
void pack_gemv_panel(const RowSet& x, float* panel, float* variances) {
  constexpr int64_t kTokenFloats = Decoder::kPackedVectors * kLanes;
  for (int64_t token = 0; token < x.count; ++token)
    variances[token] =
        Decoder::pack_token(x[token], x.width, panel + token * kTokenFloats, x.count * kTokenFloats);
}

template <typename Decoder>
void multiply_gemv(const WeightBlock& block) {
  const int64_t panel_floats = count_gemv_panel_floats<Decoder>(block.weight.get_column_count());
  for (int64_t first = 0; first < block.token_count; first += kGemvPanelTokens) {
    multiply_gemv_panel<Decoder>(block, block.token_count - first,
                                 block.panels + first / kGemvPanelTokens * panel_floats,
                                 block.results + first * block.get_result_stride());
  }
}

template <typename Decoder>
constexpr WeightKernel kGemvKernel = {
    .panel_tokens = kGemvPanelTokens,
    .count_panel_floats = count_gemv_panel_floats<Decoder>,
    .pack = pack_gemv_panel<Decoder>,
    .multiply = multiply_gemv<Decoder>,
    .rounded = Decoder::kMaxMagnitude > 0 ? RoundedOperands::kActivations : RoundedOperands::kNone};

}  // namespace treadle::cpu::TREADLE_ISA
