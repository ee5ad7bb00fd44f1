// The row pointers of a KV tile. Ranges, pages and selected blocks all become the same table.
#pragma once

#include "cuda/tile/query_tile.h"

namespace treadle::cuda {

// All null for a key that is masked for the whole query tile: it is never read, and loads as zeros.
struct KvPointers {
  const std::byte* k = nullptr;
  const std::byte* v = nullptr;
  int page = 0;
  int index = 0;

  constexpr bool is_visible() const { return k != nullptr; }
};

// Whether key_mask keeps `key`.
TREADLE_DEVICE bool is_unmasked(const AttentionProblem& problem, const Sequence& sequence, int key) {
  return !problem.key_mask || problem.key_mask.get_row(sequence.batch).is_true(sequence.keys.start + key);
}

template <int Keys>
struct KvTile {
  SharedArray<KvPointers> slots;
  int first = 0;  // key, or for sparse attention an index into the selection

  // With the whole block. The table is ready after a barrier.
  TREADLE_DEVICE void locate(const AttentionProblem& problem, const QueryTile& query_tile, int end) const {
    for (int run = get_warp_index() * kWarpLanes; run < Keys; run += get_thread_count()) {
      const uint32_t visible_bits = make_bit_range(0, end - first - run) &
                                    (problem.mask.key_range ? query_tile.get_visible_bits(first + run) : ~0U);
      const int i = run + get_lane_index();
      if (i < Keys)
        slots[i] =
            (visible_bits >> get_lane_index() & 1) != 0 ? find(problem, query_tile, first + i) : KvPointers{};
    }
  }

  // A row of a tensor with the keys' layout; null for a masked key.
  TREADLE_DEVICE Row get_tensor_row(const TokenView& view, const QueryTile& query_tile, int i) const {
    const KvPointers slot = slots[i];
    return slot.is_visible() ? view.get_row(slot.page, slot.index, query_tile.get_header().kv_head) : Row{};
  }

  template <typename Element>
  TREADLE_DEVICE void load_keys(const TensorTile<Element>& tile) const {
    tile.fill(Keys, tile.format, [&](int i) { return slots[i].k; });
  }
  template <typename Element>
  TREADLE_DEVICE void load_values(const TensorTile<Element>& tile) const {
    tile.fill(Keys, tile.format, [&](int i) { return slots[i].v; });
  }

  // `key` counts as `first` does.
  static TREADLE_DEVICE KvPointers find(const AttentionProblem& problem, const QueryTile& query_tile,
                                        int key) {
    const QueryTileHeader& head = query_tile.get_header();
    if (head.blocks != nullptr) {
      const auto size = static_cast<int>(problem.block_size);
      key = head.blocks[key / size] * size + key % size;
    }
    if (!is_unmasked(problem, head.sequence, key)) return {};
    const Slot slot =
        get_checked_slot<uint32_t>(problem.keys, head.sequence.batch, head.sequence.keys.start + key);
    return {problem.k.get_row(slot.page, slot.index, head.kv_head).data,
            problem.v.get_row(slot.page, slot.index, head.kv_head).data, static_cast<int>(slot.page),
            static_cast<int>(slot.index)};
  }
};

// The KV tiles of a key range. Consecutive tiles have separate tables, so that one can be located while the
// other is in use.
template <int Keys>
struct KvTileIterator {
  SharedArray<KvPointers> tables;
  Span keys;

  static SharedArray<KvPointers> allocate_tables(SharedLayout& layout) {
    return layout.array<KvPointers>(2 * Keys);
  }

  constexpr KvTileIterator split(int index, int splits) const {
    return {tables, keys.split(index, splits, Keys)};
  }
  constexpr int size() const { return keys.count_tiles(Keys); }
  constexpr KvTile<Keys> operator[](int index) const {
    return {tables.offset_by((index & 1) * Keys), keys.begin + index * Keys};
  }
};

}  // namespace treadle::cuda
