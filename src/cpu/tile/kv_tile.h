// The addresses of one tile's keys and values. A range of a dense tensor, pages and selected blocks all
// become the same table of row offsets, so the mainloops do not distinguish them.
#pragma once

#include <numeric>

#include "core/attention_problem.h"
#include "cpu/gemm/compute_traits.h"

namespace treadle::cpu::TREADLE_ISA {

class KvTile {
 public:
  // A key that is masked for every query must not be read. Its row points at a visible key instead, and it is
  // listed in get_masked_keys().
  void locate(const AttentionProblem& problem, const Sequence& sequence, const VisibleKeys& visible,
              Interval keys) {
    keys_ = keys;
    locate_range(problem, sequence, keys, 0);
    masked_count_ = 0;
    if (!visible.has_holes()) return;
    const Slot substitute =
        problem.keys.get_slot(sequence.batch, sequence.keys.start + visible.get_key_range().begin);
    for (int64_t i = 0; i < keys.size(); ++i) {
      if (visible.contains(keys.begin + i)) continue;
      masked_keys_[masked_count_++] = keys.begin + i;
      locate_slots(problem, substitute, 1, i);
    }
  }

  // For sparse attention. `positions` index the concatenated selected keys, and become get_keys().
  void locate(const AttentionProblem& problem, const Sequence& sequence, const SelectedKeys& selected,
              Interval positions) {
    keys_ = positions;
    masked_count_ = 0;
    const int64_t size = problem.block_size;
    for (int64_t index = positions.begin / size; index * size < positions.end; ++index) {
      const Interval run = positions.intersect({index * size, (index + 1) * size});
      const int64_t shift = (selected.blocks[index] - index) * size;
      locate_range(problem, sequence, {run.begin + shift, run.end + shift}, run.begin - positions.begin);
    }
  }

  Interval get_keys() const { return keys_; }
  int64_t get_key(int64_t row) const {
    return key_indices_[row];
  }  // the index in the sequence, never a position
  std::span<const int64_t> get_masked_keys() const { return {masked_keys_.data(), masked_count_}; }
  RowSet get_k_rows(const AttentionProblem& problem, int64_t kv_head) const {
    return RowSet::from_view(problem.k, kv_head, k_offsets_.data(), keys_.size());
  }
  RowSet get_v_rows(const AttentionProblem& problem, int64_t kv_head) const {
    return RowSet::from_view(problem.v, kv_head, v_offsets_.data(), keys_.size());
  }
  // Only for a quantized cache.
  RowSet get_k_scales(const AttentionProblem& problem, int64_t kv_head) const {
    return RowSet::from_view(problem.k_scales, kv_head, k_scale_offsets_.data(), keys_.size());
  }
  RowSet get_v_scales(const AttentionProblem& problem, int64_t kv_head) const {
    return RowSet::from_view(problem.v_scales, kv_head, v_scale_offsets_.data(), keys_.size());
  }

  // Returns the rows of this tile that hold `key_range`, extended down to a multiple of kKeyAlignment.
  Interval get_rows_of_keys(Interval key_range) const {
    key_range = key_range.intersect(keys_);
    if (key_range.empty()) return {};
    return {round_down(key_range.begin - keys_.begin, kKeyAlignment), key_range.end - keys_.begin};
  }
  Interval get_keys_of_rows(Interval rows) const {
    return {keys_.begin + rows.begin, keys_.begin + rows.end};
  }

 private:
  void locate_range(const AttentionProblem& problem, const Sequence& sequence, Interval keys, int64_t row) {
    for (int64_t key = keys.begin; key < keys.end;) {
      const Slot slot = problem.keys.get_slot(sequence.batch, sequence.keys.start + key);
      const int64_t count = std::min(slot.run, keys.end - key);
      locate_slots(problem, slot, count, row);
      std::iota(&key_indices_[row], &key_indices_[row] + count, key);
      key += count;
      row += count;
    }
  }

  void locate_slots(const AttentionProblem& problem, Slot slot, int64_t count, int64_t row) {
    set_offsets(problem.k, slot, count, &k_offsets_[row]);
    set_offsets(problem.v, slot, count, &v_offsets_[row]);
    if (!problem.k_scales) return;
    set_offsets(problem.k_scales, slot, count, &k_scale_offsets_[row]);
    set_offsets(problem.v_scales, slot, count, &v_scale_offsets_[row]);
  }

  // Unsigned arithmetic, because the page index of a masked key may be garbage.
  static void set_offsets(const TokenView& view, Slot slot, int64_t count, int64_t* offsets) {
    const uint64_t stride = view.strides[1];
    uint64_t offset = static_cast<uint64_t>(slot.page) * view.strides[0] + slot.index * stride;
    for (int64_t i = 0; i < count; ++i, offset += stride) offsets[i] = static_cast<int64_t>(offset);
  }

  Interval keys_;
  size_t masked_count_ = 0;
  std::array<int64_t, kMaxGemvTileRows> key_indices_;
  std::array<int64_t, kMaxGemvTileRows> k_offsets_;
  std::array<int64_t, kMaxGemvTileRows> v_offsets_;
  std::array<int64_t, kMaxGemvTileRows> masked_keys_;
  std::array<int64_t, kMaxGemvTileRows> k_scale_offsets_;
  std::array<int64_t, kMaxGemvTileRows> v_scale_offsets_;
};

}  // namespace treadle::cpu::TREADLE_ISA
