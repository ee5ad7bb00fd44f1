// A warpgroup's GEMM, on tiles as TMA lays them out.
#pragma once

#include "cuda/ptx/hopper.h"
#include "cuda/tile/mma.h"

namespace treadle::cuda::hopper {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpLanes;
constexpr int kWarpgroupRows = kWarpgroupWarps * kTileSide;
constexpr int kSlabColumns = 64;
constexpr int kSlabChunks = kSlabColumns / kPackFloats;  // of one row
constexpr int kSlabRowBytes = kSlabChunks * kChunkBytes;

// The address of a 16-byte chunk in a slab, under the 128-byte swizzle.
TREADLE_DEVICE std::byte* get_chunk(std::byte* slab, int row, int index) {
  return slab + row * kSlabRowBytes + (index ^ (row & 7)) * kChunkBytes;
}

// An operand in shared memory. Its rows hold consecutive K, or if `IsMnMajor` consecutive M or N.
template <int SlabBytes, bool IsMnMajor>
struct SmemOperand {
  static constexpr bool kIsTransposed = IsMnMajor;

  SmemDescriptor descriptor;

  TREADLE_DEVICE SmemDescriptor get_step(int k) const {
    return descriptor + (IsMnMajor ? k * kSlabRowBytes : k / kSlabColumns * SlabBytes + k % kSlabColumns * 2);
  }
};

// A matrix of 16-bit elements in shared memory, partitioned into slabs of 64 columns.
template <int Rows, int Columns>
struct alignas(8 * kSlabRowBytes) Tile {
  static constexpr int kRows = Rows;
  static constexpr int kSlabs = Columns / kSlabColumns;
  static constexpr int kSlabBytes = Rows * kSlabRowBytes;

  std::array<std::byte, kSlabs * kSlabBytes> bytes;

  TREADLE_DEVICE std::byte* get_row(int slab, int row) {
    return &bytes[slab * kSlabBytes + row * kSlabRowBytes];
  }

  // With K along the columns, from a row on.
  TREADLE_DEVICE SmemOperand<kSlabBytes, false> as_k_major(int first_row = 0) const {
    return {SmemDescriptor{bytes.data(), kSlabBytes} + first_row * kSlabRowBytes};
  }
  // With K along the rows, from a column on.
  TREADLE_DEVICE SmemOperand<kSlabBytes, true> as_mn_major(int first_column = 0) const {
    return {SmemDescriptor{bytes.data(), kSlabBytes} + get_column_offset(first_column)};
  }

 private:
  static constexpr int get_column_offset(unsigned column) {
    return column / kSlabColumns * kSlabBytes + column % kSlabColumns * 2;
  }
};

// Each warp of the warpgroup holds its 16 rows.
template <int Columns>
using WarpgroupAccumulator = Accumulator<kTileSide, Columns>;

template <int Columns>
TREADLE_DEVICE void fence_operand(WarpgroupAccumulator<Columns>& accumulator) {
  accumulator.for_each([](int, int, float& value) { cuda::fence_operand(value); });
}

// A warp's 16 rows of 16-bit elements, as operand A.
template <int K>
struct RegisterOperand {
  static constexpr bool kIsTransposed = false;

  std::array<Fragment, K / kTileSide> steps;

  template <typename Element>
  TREADLE_DEVICE void convert_step(const WarpgroupAccumulator<K>& accumulator, int k) {
    steps[k / kTileSide] = make_fragment<Element>(accumulator, 0, k);
    TREADLE_UNROLL
    for (uint32_t& word : steps[k / kTileSide]) cuda::fence_operand(word);
  }
  template <typename Element>
  TREADLE_DEVICE void convert(const WarpgroupAccumulator<K>& accumulator) {
    TREADLE_UNROLL
    for (int k = 0; k < K; k += kTileSide) convert_step<Element>(accumulator, k);
  }

  TREADLE_DEVICE const Fragment& get_step(int k) const { return steps[k / kTileSide]; }

  // Writes the warp's rows of a tile, from a column on that is a multiple of K.
  template <typename Tile>
  TREADLE_DEVICE void store(Tile& tile, int first_row, int first_column) const {
    TREADLE_UNROLL
    for (int k = 0; k < K; k += kTileSide) {
      const int chunk = (first_column + k % kSlabColumns) / kPackFloats + get_lane_index() / kTileSide;
      store_matrices(
          get_chunk(tile.get_row(k / kSlabColumns, first_row), get_lane_index() % kTileSide, chunk),
          get_step(k));
    }
  }
};

enum class Update : uint8_t { kAssign, kAdd };

// Starts c = a @ b or c += a @ b, as one commit.
template <typename Element, int K, Update How, int N, typename OperandA, typename OperandB>
TREADLE_DEVICE void issue_gemm(WarpgroupAccumulator<N>& c, const OperandA& a, const OperandB& b) {
  constexpr bool kTransposesA = OperandA::kIsTransposed;
  constexpr bool kTransposesB = OperandB::kIsTransposed;
  fence_wgmma();
  issue_wgmma<Element, N, kTransposesA, kTransposesB, How == Update::kAdd>(c.tiles[0].data(), a.get_step(0),
                                                                           b.get_step(0));
  TREADLE_UNROLL
  for (int k = kTileSide; k < K; k += kTileSide)
    issue_wgmma<Element, N, kTransposesA, kTransposesB, true>(c.tiles[0].data(), a.get_step(k),
                                                              b.get_step(k));
  commit_wgmma();
}

// Until only the last `Pending` commits are left, which must not write these accumulators.
template <int Pending, typename... Accumulators>
TREADLE_DEVICE void wait_gemms(Accumulators&... accumulators) {
  wait_wgmma<Pending>();
  (fence_operand(accumulators), ...);
}

}  // namespace treadle::cuda::hopper
