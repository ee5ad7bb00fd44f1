// KV tiles of a quantized cache in shared memory. MMAs take the unscaled codes, which are exact in every
// Element: the K scales multiply the scores, and the V scales the probabilities.
#pragma once

#include "cuda/tile/kv_tile.h"
#include "cuda/tile/quantized_rows.h"

namespace treadle::cuda {

// A row's fp32 scale is stored in the padding that follows the row.
template <typename Element>
TREADLE_DEVICE float& get_row_scale(SharedTile<Element> tile, int row) {
  return *reinterpret_cast<float*>(tile.at(row, tile.width));
}

// Starts to copy the scale of `slot` to `row` of `tile`. That of a masked key is not read, and becomes zero.
template <typename Element>
TREADLE_DEVICE void load_row_scale(SharedTile<Element> tile, int row, const TokenView& scales,
                                   const KvPointers& slot, int64_t kv_head) {
  copy_word_async(tile.at(row, tile.width), scales.get_row(slot.page, slot.index, kv_head).data,
                  slot.is_visible() ? sizeof(float) : 0);
}

// Calls visit(row, column) for this thread's chunks of 16 codes in the first `rows` rows of `tile`.
template <typename Element, typename Visit>
TREADLE_DEVICE void for_each_code_chunk(SharedTile<Element> tile, int rows, Visit visit) {
  constexpr int kLanes = 4;  // to a row
  TREADLE_NO_UNROLL
  for (int row = get_thread_index() / kLanes; row < rows; row += get_thread_count() / kLanes) {
    TREADLE_NO_UNROLL
    for (int column = get_thread_index() % kLanes * kChunkBytes; column < tile.width;
         column += kLanes * kChunkBytes)
      visit(row, column);
  }
}

// With the whole block: starts to load the scales and the codes of the keys or values, as `pointer` selects.
// Each chunk of codes goes to the start of the memory that convert_codes() expands it to.
template <typename Element, int Keys>
TREADLE_DEVICE void load_codes(const TensorTile<Element>& tile, const KvTile<Keys>& kv_tile,
                               const std::byte* KvPointers::* pointer, const TokenView& scales,
                               const QueryTile& query_tile) {
  static_assert(Keys <= kWarpLanes);
  if (const int row = get_thread_index(); row < Keys)
    load_row_scale(tile, row, scales, kv_tile.slots[row], query_tile.get_header().kv_head);
  for_each_code_chunk(tile, Keys, [&](int row, int column) {
    const auto from = reinterpret_cast<uintptr_t>(kv_tile.slots[row].*pointer);
    const int count = from == 0 ? 0 : std::clamp(tile.format.columns - column, 0, +kChunkBytes);
    if (tile.format.is_chunked)
      return copy_async(tile.at(row, column), std::bit_cast<const std::byte*>(from + column), count);
    TREADLE_NO_UNROLL
    for (int i = 0; i < kChunkBytes; ++i) {
      tile.at(row, column)[i] =
          i < count ? *std::bit_cast<const std::byte*>(from + (column + i) * tile.format.stride)
                    : std::byte{0};
    }
  });
}

// Writes a chunk of codes to `to` as 16 of Element.
template <typename Element, typename Code>
TREADLE_DEVICE void expand_code_chunk(std::byte* to, const Chunk& codes) {
  TREADLE_UNROLL
  for (int part = 0; part < static_cast<int>(sizeof(Element)); ++part) {
    if constexpr (sizeof(Element) == 2) {
      const std::array<uint32_t, 2> low = convert_to_pairs<Element, Code>(codes.words[2 * part]);
      const std::array<uint32_t, 2> high = convert_to_pairs<Element, Code>(codes.words[2 * part + 1]);
      write(to + part * kChunkBytes, Chunk{{low[0], low[1], high[0], high[1]}});
    } else {
      write(to + part * kChunkBytes, std::bit_cast<Chunk>(convert_to_floats<Code>(codes.words[part])));
    }
  }
}

// With the whole block: converts in place the codes of `dtype` from load_codes(). A thread converts only its
// own copies, so they must have completed, but no barrier is required before this.
template <typename Element>
TREADLE_DEVICE void convert_codes(SharedTile<Element> tile, int rows, DType dtype) {
  for_each_code_chunk(tile, rows, [&](int row, int column) {
    const auto codes = read<Chunk>(tile.at(row, column));
    dtype == DType::kInt8 ? expand_code_chunk<Element, Int8>(tile.at(row, column), codes)
                          : expand_code_chunk<Element, Float8>(tile.at(row, column), codes);
  });
}

// Multiplies column c of `scores` by the scale of row c of `tile`.
template <int Rows, int Keys, typename Element>
TREADLE_DEVICE void apply_row_scales(Accumulator<Rows, Keys>& scores, SharedTile<Element> tile) {
  scores.for_each([&](int /*r*/, int c, float& score) { score *= get_row_scale(tile, get_lane_column(c)); });
}

// Folds the V scales into the probabilities. The products may have any fp32 magnitude, so each row divides
// them by their running maximum, which keeps them in fp16's range. The output accumulates in that unit.
template <int Rows>
class ValueScaler {
 public:
  using PerRow = std::array<float, Rows / 8>;

  // Replaces `probabilities` by the A operand for the codes of `values`. `factors` are those of
  // SoftmaxState::exponentiate(), and the result takes their place in SoftmaxState::rescale().
  template <int Keys, typename Element>
  TREADLE_DEVICE PerRow fold_scales(Accumulator<Rows, Keys>& probabilities, SharedTile<Element> values,
                                    PerRow factors) {
    apply_row_scales(probabilities, values);
    TREADLE_UNROLL
    for (int r = 0; r < probabilities.kOwnRows; ++r) {
      float max_abs = kMinUnit;
      TREADLE_UNROLL
      for (int c = 0; c < probabilities.kOwnColumns; ++c)
        max_abs = fmaxf(max_abs, fabsf(probabilities(r, c)));
      const float previous = multiply_rounded(units_[r], factors[r]);
      units_[r] = fmaxf(previous, fminf(max_lanes<kRowLanes>(max_abs), kMaxUnit));
      const float inverse = fast_reciprocal(units_[r]);
      factors[r] = units_[r] == previous ? 1 : previous * inverse;
      TREADLE_UNROLL
      for (int c = 0; c < probabilities.kOwnColumns; ++c) probabilities(r, c) *= inverse * kHeadroom;
    }
    return factors;
  }

  // After the last tile: converts `out` to what the probabilities and the dequantized values would give.
  template <int Dim>
  TREADLE_DEVICE void restore_unit(Accumulator<Rows, Dim>& out) const {
    out.for_each([&](int r, int /*c*/, float& value) { value *= units_[r] / kHeadroom; });
  }

 private:
  // Within these limits, kHeadroom / unit is a normal float, and no finite product exceeds 2^15.
  static constexpr float kHeadroom = 0x1p13F;
  static constexpr float kMinUnit = 0x1p-112F;
  static constexpr float kMaxUnit = 0x1p126F;

  PerRow units_{};
};

}  // namespace treadle::cuda
