// GatedActivation on packs, in both layouts of the gate and up values.
#pragma once

#include "core/linear_problems.h"
#include "cuda/tile/packs.h"

namespace treadle::cuda {

struct FastSigmoid {
  TREADLE_DEVICE float operator()(float x) const { return fast_reciprocal(1 + fast_exp(-x)); }
};

// The gate and up values of eight intermediate channels.
struct GateUpPacks {
  Pack gate, up;

  static TREADLE_DEVICE GateUpPacks deinterleave(const Pack& a, const Pack& b) {
    return {{a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]},
            {a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]}};
  }

  // `row` has 2 * `width` elements. Channels at or past `width` are zero.
  static TREADLE_DEVICE GateUpPacks load(Row row, int64_t first, int64_t width, bool is_interleaved) {
    const Pack a = load_pack(row, is_interleaved ? 2 * first : first, is_interleaved ? 2 * width : width);
    const Pack b = load_pack(row, is_interleaved ? 2 * first + kPackFloats : width + first, 2 * width);
    return is_interleaved ? deinterleave(a, b) : GateUpPacks{a, b};
  }

  TREADLE_DEVICE void store(Row row, int64_t first, int64_t width, bool is_interleaved) const {
    const Pack a = {gate[0], up[0], gate[1], up[1], gate[2], up[2], gate[3], up[3]};
    const Pack b = {gate[4], up[4], gate[5], up[5], gate[6], up[6], gate[7], up[7]};
    store_pack(row, is_interleaved ? 2 * first : first, is_interleaved ? 2 * width : width,
               is_interleaved ? a : gate);
    store_pack(row, is_interleaved ? 2 * first + kPackFloats : width + first, 2 * width,
               is_interleaved ? b : up);
  }

  TREADLE_DEVICE Pack apply(const GatedActivation& activation) const {
    Pack result;
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) result[i] = activation.apply(gate[i], up[i], FastSigmoid{});
    return result;
  }
};

}  // namespace treadle::cuda
