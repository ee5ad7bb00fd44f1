// The epilogues that the GEMM microkernel applies to a register tile at (`row`, `column`) of C.
#pragma once

#include "cpu/gemm/operands.h"

namespace treadle::cpu::TREADLE_ISA {

template <int Rows, int Vectors>
using RegisterTile = std::array<std::array<Floats, Vectors>, Rows>;

// `c` is a copy, so that the stores cannot alias it.
template <int Rows, int Vectors>
TREADLE_INLINE void store_tile(const RegisterTile<Rows, Vectors>& sums, const Accumulator c, int64_t row,
                               int64_t column) {
  float* out = c.data + row * c.stride + column;
  if (c.accumulates) {
    TREADLE_UNROLL
    for (int i = 0; i < Rows; ++i, out += c.stride) {
      const float rescale = c.row_scales != nullptr ? c.row_scales[row + i] : 1;
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; ++j)
        store(out + j * kLanes, load(out + j * kLanes) * rescale + sums[i][j]);
    }
  } else {
    TREADLE_UNROLL
    for (int i = 0; i < Rows; ++i, out += c.stride) {
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; ++j) store(out + j * kLanes, sums[i][j] * c.scale);
    }
  }
}

// Converts int32 sums to fp32, and applies the quantization scales of both operands.
template <int Rows, int Vectors>
TREADLE_INLINE void dequantize_tile(RegisterTile<Rows, Vectors>& sums, const OperandA& a, const PackedB& b,
                                    int64_t row, int64_t column) {
  const float* row_scales = a.quantization_scales + row;
  const float* column_scales = b.column_scales;
  TREADLE_UNROLL
  for (int j = 0; j < Vectors; ++j) {
    const Floats scales = column_scales != nullptr ? load(column_scales + column + j * kLanes) : splat(1);
    TREADLE_UNROLL
    for (int i = 0; i < Rows; ++i)
      sums[i][j] =
          __builtin_convertvector(bit_cast_vector<Ints>(sums[i][j]), Floats) * row_scales[i] * scales;
  }
}

#ifdef TREADLE_HAS_BF16_PAIRS
// A FusedEpilogue for a bf16 `out` and `addend`; Vectors is even. All loads precede all stores, because a
// load stalls behind an earlier store to the same offset of another page (4K aliasing).
template <int Rows, int Vectors>
TREADLE_INLINE void store_tile_as_bf16(RegisterTile<Rows, Vectors>& sums, const FusedEpilogue epilogue,
                                       int64_t row, int64_t column) {
  const auto for_each_vector = [&](const RowSet& rows, int stride,
                                   auto visit) __attribute__((always_inline)) {
    std::byte* line = rows.base + row * rows.row_stride + column * sizeof(BFloat16);
    TREADLE_UNROLL
    for (int i = 0; i < Rows; ++i, line += rows.row_stride) {
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; j += stride) visit(&sums[i][j], line + j * sizeof(Shorts));
    }
  };
  for_each_vector(epilogue.out, 1, [&](Floats* sum, std::byte* /*address*/) { *sum *= epilogue.alpha; });
  if (epilogue.beta != 0) {
    for_each_vector(epilogue.addend, 1, [&](Floats* sum, std::byte* address) {
      *sum += epilogue.beta * StorageFormat<BFloat16>::to_floats(load_as<Shorts>(address));
    });
  }
  for_each_vector(epilogue.out, 2, [](Floats* pair, std::byte* address) {
    store_as(address, round_to_bf16(pair[0], pair[1]));
  });
}
#endif

}  // namespace treadle::cpu::TREADLE_ISA
