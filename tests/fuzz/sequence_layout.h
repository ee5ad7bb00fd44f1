// Generates dense, packed and paged sequence layouts.
#pragma once

#include <algorithm>

#include "argument_generator.h"
#include "core/integers.h"

namespace treadle::fuzz {

enum class LayoutKind : uint8_t { kDense, kPacked, kPaged };

struct SequenceLayout {
  Sizes leading;     // the sizes of the axes before the head axis
  Sizes capacities;  // of each sequence, in tokens
  Tensor offsets;    // cu_seqlens, if packed
  Tensor table;      // the block table, if paged

  // Lays out `count` sequences of about `tokens` tokens each.
  SequenceLayout(ArgumentGenerator& generator, LayoutKind layout, int64_t count, int64_t tokens)
      : leading{count, tokens}, capacities(count, tokens) {
    if (layout == LayoutKind::kPacked) {
      Sizes starts = {0};
      for (int64_t& capacity : capacities) {
        capacity -= generator.draw_integer(0, tokens);
        starts.push_back(starts.back() + capacity);
      }
      leading = {starts.back() + generator.draw_size(2)};
      offsets = generator.make_indices(starts);
    } else if (layout == LayoutKind::kPaged) {
      const int64_t page_size = generator.draw_size(20);
      const int64_t page_count = page_size == 0 ? 1 : ceil_div(tokens, page_size);
      leading = {count * page_count, page_size};
      capacities.assign(count, page_count * page_size);
      table = generator.make_indices({count, page_count}, generator.draw_permutation(count * page_count));
    }
  }

  Sizes make_shape(const Sizes& trailing) const {
    Sizes shape = leading;
    for (const int64_t size : trailing) shape.push_back(size);
    return shape;
  }
  Sizes make_lse_shape(int64_t head_count) const {
    Sizes shape = leading;
    shape.insert(shape.end() - 1, head_count);
    return shape;
  }
  // Returns a length for each sequence that leaves at least `spare` tokens of its capacity unused.
  Sizes draw_lengths(ArgumentGenerator& generator, int64_t spare = 0) const {
    Sizes lengths;
    for (const int64_t capacity : capacities) {
      const int64_t max_length = std::max<int64_t>(0, capacity - spare);
      lengths.push_back(max_length - generator.draw_integer(0, max_length));
    }
    return lengths;
  }
};

inline LayoutKind draw_dense_or(ArgumentGenerator& generator, LayoutKind other) {
  return generator.draw_one_in(2) ? other : LayoutKind::kDense;
}

}  // namespace treadle::fuzz
