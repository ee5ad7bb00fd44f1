// Matrices in shared memory, and the asynchronous copies that fill them.
#pragma once

#include "cuda/tile/packs.h"

namespace treadle::cuda {

// What the rows of a tile's source have in common.
struct RowFormat {
  int columns = 0;
  int64_t stride = 0;       // in bytes
  bool is_chunked = false;  // as has_chunked_rows says

  template <int Rank>
  static RowFormat from_view(const View<Rank>& view) {
    return {static_cast<int>(view.get_width()), view.strides[Rank - 1], has_chunked_rows(view)};
  }
};

// A matrix in shared memory, at an offset that the host computes.
template <typename Element>
struct SharedTile {
  static constexpr int kSize = sizeof(Element);

  int offset = 0;
  int width = 0;  // elements; a multiple of 16

  // An odd number of chunks, so that the eight rows of an ldmatrix fall in different banks.
  constexpr int get_stride() const { return width * kSize + kChunkBytes; }
  TREADLE_DEVICE std::byte* at(int row, int column) const {
    return get_shared_memory() + (offset + row * get_stride() + column * kSize);
  }
  constexpr SharedTile offset_rows(int row) const { return {offset + row * get_stride(), width}; }
  constexpr SharedTile offset_columns(int column) const { return {offset + column * kSize, width}; }

  // With the whole block: starts to fill `rows` rows from address(row), which may be null. The rest becomes
  // zero. The tile is ready after wait_copies() and a barrier.
  template <typename Address>
  TREADLE_DEVICE void fill(int rows, const RowFormat& format, Address address) const {
    if (!format.is_chunked) return gather(rows, format, address);
    const int lane_bits = width * kSize % (16 * kChunkBytes) == 0 ? 4 : 3;  // of those that share a row
    const int first_row = get_thread_index() >> lane_bits;
    const int row_stride = get_thread_count() >> lane_bits;
    TREADLE_NO_UNROLL
    for (int byte = (get_thread_index() - (first_row << lane_bits)) * kChunkBytes; byte < width * kSize;
         byte += kChunkBytes << lane_bits) {
      const int stored = std::clamp(format.columns * kSize - byte, 0, +kChunkBytes);
      TREADLE_UNROLL_BY(kSize == 2 ? 4 : 1)
      for (int row = first_row; row < rows; row += row_stride) {
        const auto from = reinterpret_cast<uintptr_t>(address(row));
        copy_async(at(row, 0) + byte, std::bit_cast<const std::byte*>(from + byte), from != 0 ? stored : 0);
      }
    }
  }

 private:
  template <typename Address>
  TREADLE_DEVICE void gather(int rows, const RowFormat& format, Address address) const {
    using Bits = std::conditional_t<kSize == 2, uint16_t, uint32_t>;
    TREADLE_NO_UNROLL
    for (int row = get_warp_index(); row < rows; row += get_warp_count()) {
      const std::byte* from = address(row);
      TREADLE_NO_UNROLL
      for (int column = get_lane_index(); column < width; column += kWarpLanes)
        write(at(row, column), from != nullptr && column < format.columns
                                   ? read<Bits>(from + column * format.stride)
                                   : Bits{});
    }
  }
};

// A tile with the format of the tensor that it is filled from.
template <typename Element>
struct TensorTile : SharedTile<Element> {
  RowFormat format;
};

template <typename T>
struct SharedArray {
  int offset = 0;

  TREADLE_DEVICE T& operator[](int index) const {
    return reinterpret_cast<T*>(get_shared_memory() + offset)[index];
  }
  constexpr SharedArray offset_by(int index) const { return {offset + index * static_cast<int>(sizeof(T))}; }
};

// A bump allocator for a block's shared memory.
class SharedLayout {
 public:
  template <typename Element>
  SharedTile<Element> tile(int rows, int64_t width) {
    const SharedTile<Element> result{bytes_, static_cast<int>(round_up(width, 16))};
    bytes_ += rows * result.get_stride();
    return result;
  }

  template <typename Element>
  TensorTile<Element> tile(int rows, int64_t width, const TokenView& source) {
    return {tile<Element>(rows, width), RowFormat::from_view(source)};
  }

  template <typename T>
  SharedArray<T> array(int count) {
    const SharedArray<T> result{bytes_};
    bytes_ += static_cast<int>(round_up(count * sizeof(T), kChunkBytes));
    return result;
  }

  int bytes() const { return bytes_; }

 private:
  int bytes_ = 0;
};

}  // namespace treadle::cuda
