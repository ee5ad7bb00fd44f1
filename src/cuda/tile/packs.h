// Rows of any dtype and stride, read and written as packs of eight floats.
#pragma once

#include "core/views.h"
#include "cuda/tile/warp.h"

namespace treadle::cuda {

constexpr int kPackFloats = 8;
constexpr int kChunkBytes = 16;
using Pack = std::array<float, kPackFloats>;

struct alignas(kChunkBytes) Chunk {
  std::array<uint32_t, 4> words;
};

// In place of an element type: any dtype, stride and width. A real type promises aligned, whole packs.
struct AnyElement {};

// Calls `function` with a value of the element type of a 16-bit dtype.
template <typename Function>
void dispatch_half(DType dtype, Function function) {
  dtype == DType::kBFloat16 ? function(BFloat16{}) : function(Float16{});
}

// The same for any float dtype.
template <typename Function>
void dispatch_dtype(DType dtype, Function function) {
  dtype == DType::kFloat32 ? function(float{}) : dispatch_half(dtype, function);
}

template <typename Function>
void dispatch_dtype(DType dtype, bool is_whole, Function function) {
  is_whole ? dispatch_dtype(dtype, function) : function(AnyElement{});
}

// Whether every row is contiguous and begins on a chunk.
template <int Rank>
TREADLE_HOST_DEVICE bool has_chunked_rows(const View<Rank>& view) {
  auto bits = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(view.data));
  for (int axis = 0; axis < Rank - 1; ++axis) bits |= static_cast<uint32_t>(view.strides[axis]);
  return bits % kChunkBytes == 0 && view.strides[Rank - 1] == size_of(view.dtype);
}

template <int Rank>
bool has_whole_packs(const View<Rank>& view) {
  return has_chunked_rows(view) && view.get_width() % kPackFloats == 0;
}

// Of those that are present.
inline bool have_whole_packs(std::initializer_list<TokenView> views) {
  return std::ranges::all_of(views, [](const TokenView& view) { return !view || has_whole_packs(view); });
}

TREADLE_DEVICE bool is_chunked(Row row) {
  return row.is_contiguous() && reinterpret_cast<uintptr_t>(row.data) % kChunkBytes == 0;
}

template <typename Element>
TREADLE_DEVICE Pack load_whole_pack(const std::byte* from) {
  constexpr int kPerChunk = kChunkBytes / sizeof(Element);
  Pack pack;
  TREADLE_UNROLL
  for (int part = 0; part < kPackFloats; part += kPerChunk) {
    const auto chunk = read<Chunk>(from + part * sizeof(Element));
    TREADLE_UNROLL
    for (int i = 0; i < kPerChunk; ++i) {
      if constexpr (sizeof(Element) == 2) {
        pack[i] = widen_pair<Element>(chunk.words[i / 2])[i % 2];
      } else {
        pack[part + i] = std::bit_cast<float>(chunk.words[i]);
      }
    }
  }
  return pack;
}

template <typename Element>
TREADLE_DEVICE void store_whole_pack(std::byte* to, const Pack& pack) {
  TREADLE_UNROLL
  for (int part = 0; part < kPackFloats; part += kChunkBytes / sizeof(Element)) {
    Chunk chunk;
    TREADLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(Element) == 2) {
        chunk.words[i] = round_pair<Element>(pack[2 * i], pack[2 * i + 1]);
      } else {
        chunk.words[i] = std::bit_cast<uint32_t>(pack[part + i]);
      }
    }
    write(to + part * sizeof(Element), chunk);
  }
}

// Elements at or past `width` are zero.
template <typename Element = AnyElement>
TREADLE_DEVICE Pack load_pack(Row row, int64_t first, int64_t width) {
  if constexpr (std::is_same_v<Element, AnyElement>) {
    const Row part = row.offset_by(first);
    const bool is_whole = first + kPackFloats <= width && is_chunked(part);
    if (is_whole && row.dtype == DType::kBFloat16) return load_whole_pack<BFloat16>(part.data);
    if (is_whole && row.dtype == DType::kFloat16) return load_whole_pack<Float16>(part.data);
    if (is_whole && row.dtype == DType::kFloat32) return load_whole_pack<float>(part.data);
    // Shifted through, so that the loop stays rolled and the pack in registers.
    Pack pack{};
    TREADLE_NO_UNROLL
    for (int64_t i = first; i < first + kPackFloats; ++i)
      pack = {pack[1], pack[2], pack[3], pack[4], pack[5], pack[6], pack[7], i < width ? row.get(i) : 0};
    return pack;
  } else {
    return load_whole_pack<Element>(row.data + first * sizeof(Element));
  }
}

// Elements at or past `width` are not written.
template <typename Element = AnyElement>
TREADLE_DEVICE void store_pack(Row row, int64_t first, int64_t width, Pack pack) {
  if constexpr (std::is_same_v<Element, AnyElement>) {
    const Row part = row.offset_by(first);
    const bool is_whole = first + kPackFloats <= width && is_chunked(part);
    if (is_whole && row.dtype == DType::kBFloat16) return store_whole_pack<BFloat16>(part.data, pack);
    if (is_whole && row.dtype == DType::kFloat16) return store_whole_pack<Float16>(part.data, pack);
    if (is_whole && row.dtype == DType::kFloat32) return store_whole_pack<float>(part.data, pack);
    TREADLE_NO_UNROLL
    for (int64_t i = first; i < std::min(first + kPackFloats, width); ++i) {
      row.set(i, pack[0]);
      pack = {pack[1], pack[2], pack[3], pack[4], pack[5], pack[6], pack[7], 0};
    }
  } else {
    store_whole_pack<Element>(row.data + first * sizeof(Element), pack);
  }
}

// sum += weight * pack
TREADLE_DEVICE void add_pack(Pack& sum, const Pack& pack, float weight = 1) {
  TREADLE_UNROLL
  for (int i = 0; i < kPackFloats; ++i) sum[i] += weight * pack[i];
}

TREADLE_DEVICE Pack scale_pack(Pack pack, float scale) {
  TREADLE_UNROLL
  for (float& value : pack) value *= scale;
  return pack;
}

// This lane's partial sum of a dot product, which each aligned run of `Lanes` lanes computes together.
template <int Lanes>
TREADLE_DEVICE float compute_partial_dot(Row a, Row b, int64_t width) {
  float sum = 0;
  for (int64_t first = get_lane_index() % Lanes * kPackFloats; first < width; first += Lanes * kPackFloats) {
    const Pack of_a = load_pack(a, first, width);
    const Pack of_b = load_pack(b, first, width);
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) sum += of_a[i] * of_b[i];
  }
  return sum;
}

}  // namespace treadle::cuda
