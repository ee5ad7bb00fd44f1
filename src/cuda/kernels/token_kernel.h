// The schedule of elementwise kernels: a thread for each pack of each head of each token.
#pragma once

#include "core/kernels.h"
#include "cuda/ptx/launch.h"
#include "cuda/tile/indices.h"
#include "cuda/tile/packs.h"

namespace treadle::cuda {

struct PackCoordinate {
  int64_t batch;
  Extent extent;
  int64_t token;  // within the sequence
  int64_t head;
  int64_t first;  // channel

  TREADLE_DEVICE Row get_row(const TokenView& view) const {
    return view.get_row(batch, extent.start + token, head);
  }
};

template <typename Body>
struct TokenKernel {
  static constexpr int kMaxThreads = 256;

  Body body;
  VarlenTileIndex tile_index;
  uint32_t heads, packs;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile varlen_tile = tile_index[get_block_index()];
    const uint32_t count = static_cast<uint32_t>(varlen_tile.rows.size()) * heads * packs;
    for (uint32_t index = get_thread_index(); index < count; index += get_thread_count()) {
      const uint32_t row = index / packs;
      body(PackCoordinate{varlen_tile.batch, varlen_tile.extent, varlen_tile.rows.begin + row / heads,
                          row % heads, int64_t{index % packs} * kPackFloats});
    }
  }
};

// Queues body(coordinate) on every pack of `width` channels of the tokens in use.
template <typename Body>
void for_each_pack(const Sequences& sequences, int64_t heads, int64_t width, const Body& body) {
  // Enough to amortize the search for a packed sequence.
  const int64_t block_packs = TokenKernel<Body>::kMaxThreads * (sequences.offsets ? 4 : 1);
  const int64_t packs = ceil_div(width, kPackFloats);
  if (heads * packs > kMaxPosition)
    throw Unsupported("on CUDA, a token or a row must have fewer than 2^34 elements");
  const VarlenTileIndex tile_index{sequences, ceil_div(block_packs, std::max<int64_t>(1, heads * packs))};
  launch(TokenKernel<Body>{body, tile_index, static_cast<uint32_t>(heads), static_cast<uint32_t>(packs)},
         tile_index.count(), TokenKernel<Body>::kMaxThreads);
}

// The same with a whole warp for each head of each token. Lane i has the coordinate of pack i.
template <typename Body>
void for_each_row(const Sequences& sequences, int64_t heads, const Body& body) {
  for_each_pack(sequences, heads, kWarpLanes * kPackFloats, body);
}

inline Sequences make_dense_sequences(const TokenView& view) {
  return {.count = view.shape[0], .tokens = view.shape[1]};
}

}  // namespace treadle::cuda
