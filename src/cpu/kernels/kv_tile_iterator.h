// The order in which a work item of the forward pass visits its KV tiles.
#pragma once

#include <iterator>

#include "cpu/forward_schedule.h"
#include "cpu/gemm/gemv.h"
#include "cpu/tile/kv_tile.h"

namespace treadle::cpu::TREADLE_ISA {

// One KV tile, for some of the item's groups.
struct KvTileWork {
  KvTile kv_tile;
  Interval groups;
  int64_t kv_head = 0;  // of the first group; several groups are consecutive KV heads
  int64_t split = 0;
  KvTileWork* next = nullptr;  // for prefetching; null at the last tile

  int64_t get_kv_head(int64_t group) const { return kv_head + group - groups.begin; }

  // The operands B of the GEMVs over all of `groups`.
  StreamedRows get_key_stream(const AttentionProblem& problem) const {
    return {kv_tile.get_k_rows(problem, kv_head), groups.size(), problem.k.strides[2]};
  }
  StreamedRows get_value_stream(const AttentionProblem& problem) const {
    return {kv_tile.get_v_rows(problem, kv_head), groups.size(), problem.v.strides[2]};
  }
  StreamedRows get_next_key_stream(const AttentionProblem& problem) const {
    return next != nullptr ? next->get_key_stream(problem) : StreamedRows{};
  }
};

// Follows the storage order: if heads are adjacent in memory, each tile covers all groups; otherwise it
// visits all tiles of one group before the next group. It skips tiles without a visible key.
class KvTileIterator {
 public:
  // `keys` bounds the visible keys of the item's rows.
  KvTileIterator(const AttentionProblem& problem, const ForwardItem& item, const SelectedKeys& selected,
                 Interval keys)
      : problem_(problem),
        item_(item),
        selected_(selected),
        keys_(keys.intersect(item.keys)),
        groups_per_tile_(has_adjacent_heads(problem) ? item.groups.size() : 1) {
    start_groups(item.groups.begin);
  }

  struct Cursor {
    KvTileIterator* iterator;
    KvTileWork* kv_work;

    const KvTileWork& operator*() const { return *kv_work; }
    void operator++() { kv_work = iterator->link_next(kv_work->next); }
    bool operator==(std::default_sentinel_t /*end*/) const { return kv_work == nullptr; }
  };

  // A single-pass range.
  Cursor begin() { return {this, locate_next(buffers_[0]) ? link_next(buffers_.data()) : nullptr}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  // Locates the tile after `kv_work`, which may be null, in the other buffer. Returns `kv_work`.
  KvTileWork* link_next(KvTileWork* kv_work) {
    if (kv_work == nullptr) return nullptr;
    KvTileWork& other = buffers_[kv_work == buffers_.data() ? 1 : 0];
    kv_work->next = locate_next(other) ? &other : nullptr;
    return kv_work;
  }

  // Returns false after the last tile.
  bool locate_next(KvTileWork& kv_work) {
    while (groups_.begin < item_.groups.end) {
      const Interval keys = advance_keys();
      if (keys.empty()) {
        start_groups(groups_.end);
      } else if (locate(keys, kv_work.kv_tile)) {
        kv_work.groups = groups_;
        kv_work.kv_head = groups_.begin / groups_per_kv_;
        kv_work.split = split_;
        return true;
      }
    }
    return false;
  }

  void start_groups(int64_t group) {
    groups_ = {group, group + groups_per_tile_};
    split_ = item_.splits.begin;
    next_key_ = keys_.begin - (keys_.begin - item_.keys.begin) % kKeyAlignment;
  }

  // Tiles end at multiples of tile_keys from the split's first key, wherever the visible keys begin.
  Interval advance_keys() {
    if (next_key_ >= keys_.end) return {};
    const SequencePlan& plan = *item_.plan;
    const auto get_split_keys = [&](int64_t split) { return plan.keys.get_tile(split, plan.split_keys); };
    while (next_key_ >= get_split_keys(split_).end && split_ + 1 < item_.splits.end) ++split_;
    const Interval split{get_split_keys(split_).begin,
                         split_ + 1 < item_.splits.end ? get_split_keys(split_).end : keys_.end};
    const Interval kv_tile = split.get_tile((next_key_ - split.begin) / plan.tile_keys, plan.tile_keys);
    return {std::exchange(next_key_, kv_tile.end), std::min(kv_tile.end, keys_.end)};
  }

  // Returns false if all of `keys` are masked for every row.
  bool locate(Interval keys, KvTile& kv_tile) const {
    const SequencePlan& plan = *item_.plan;
    if (problem_.block_indices) {
      kv_tile.locate(problem_, plan.sequence, selected_, keys);
      return true;
    }
    if (!plan.visible.contains_any(keys)) return false;
    kv_tile.locate(problem_, plan.sequence, plan.visible, keys);
    return true;
  }

  const AttentionProblem& problem_;
  const ForwardItem& item_;
  const SelectedKeys& selected_;
  Interval keys_;
  int64_t groups_per_tile_;
  int64_t groups_per_kv_ = problem_.get_heads_per_kv() / problem_.get_group_size();
  Interval groups_;
  int64_t split_ = 0;
  int64_t next_key_ = 0;
  std::array<KvTileWork, 2> buffers_;
};

}  // namespace treadle::cpu::TREADLE_ISA
