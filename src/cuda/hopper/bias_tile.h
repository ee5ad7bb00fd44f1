// The part of `bias` that one warp adds to its scores. The warp copies it to shared memory a step ahead.
#pragma once

#include "cuda/tile/mma.h"

namespace treadle::cuda::hopper {

constexpr int kBiasKeyAlignment = kChunkBytes;  // of a tile's first key, which aligns any dtype to a chunk

// `view` has chunked rows of bool, bf16, fp16 or fp32. `PadBytes` after each row avoid bank conflicts.
template <int Queries, int Keys, int PadBytes = kChunkBytes>
struct alignas(kChunkBytes) BiasTile {
  static constexpr int kRowBytes = Keys * sizeof(float) + PadBytes;

  std::array<std::byte, Queries * kRowBytes> bytes;

  // Starts the copy. get_row(query) is the address of a row of `view`, or null.
  template <typename GetRow>
  TREADLE_DEVICE void load(const View<4>& view, int first_key, GetRow get_row) {
    const auto size = static_cast<int>(view.strides[3]);
    const int stored_bytes = std::min(static_cast<int>(view.get_width()) - first_key, Keys) * size;
    sync_warp();
    TREADLE_NO_UNROLL
    for (int query = get_lane_index() / kLanesOfRow; query < Queries; query += kWarpLanes / kLanesOfRow) {
      const std::byte* row = get_row(query);
      const uintptr_t from = reinterpret_cast<uintptr_t>(row) + int64_t{first_key} * size;
      TREADLE_NO_UNROLL
      for (int byte = get_lane_index() % kLanesOfRow * kChunkBytes; byte < Keys * size;
           byte += kLanesOfRow * kChunkBytes) {
        copy_async(&bytes[query * kRowBytes + byte], std::bit_cast<const std::byte*>(from + byte),
                   row != nullptr ? std::clamp(stored_bytes - byte, 0, +kChunkBytes) : 0);
      }
    }
  }

  // Waits for the copy. If `IsTransposed`, the rows of `scores` are keys.
  template <bool IsTransposed, typename Scores>
  TREADLE_DEVICE void add_to(Scores& scores, DType dtype) const {
    wait_copies();
    sync_warp();
    const auto add = [&]<typename Major>(Major, auto combine) {
      const auto get_offset = [](int row, int column) {
        return IsTransposed ? column * kRowBytes + row * sizeof(Major)
                            : row * kRowBytes + column * sizeof(Major);
      };
      const std::byte* own = &bytes[get_offset(get_lane_row(0), get_lane_column(0))];
      scores.for_each([&](int r, int c, float& score) {
        score = combine(score, read<Major>(own + get_offset(8 * r, get_column_offset(c))));
      });
    };
    if (dtype == DType::kBool)
      return add(uint8_t{}, [](float score, uint8_t keep) { return keep != 0 ? score : -kInfinity; });
    if (dtype == DType::kFloat32) return add(float{}, [](float score, float bias) { return score + bias; });
    const auto add_half = [&]<typename Element>(Element) {
      add(uint16_t{}, [](float score, uint16_t bits) { return score + widen_pair<Element>(bits)[0]; });
    };
    dtype == DType::kBFloat16 ? add_half(BFloat16{}) : add_half(Float16{});
  }

 private:
  static constexpr int kLanesOfRow = 2;  // one 32-byte sector
};

}  // namespace treadle::cuda::hopper
