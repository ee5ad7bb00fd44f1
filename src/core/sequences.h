// Where each sequence's tokens are stored. Dense, packed and paged inputs differ only here.
#pragma once

#include "core/integers.h"
#include "core/views.h"

namespace treadle {

struct Extent {
  int64_t start = 0;     // on the token axis
  int64_t length = 0;    // tokens in use
  int64_t capacity = 0;  // tokens stored
};

// The index of one token on the first two axes of its TokenView.
struct Slot {
  int64_t page = 0;  // or batch entry
  int64_t index = 0;
  int64_t run = 0;  // how many tokens follow at the token stride, this one included
};

struct Sequences {
  int64_t count = 0;
  int64_t tokens = 0;   // size of the token axis; when paged, what one row of the table covers
  View<1> offsets;      // packed
  View<1> used;         // optional
  View<2> block_table;  // paged
  int64_t page_size = 0;
  int64_t pool_pages = 0;

  TREADLE_HOST_DEVICE Extent operator[](int64_t batch) const {
    const int64_t start = offsets ? offsets.get_row().get_integer(batch) : 0;
    const int64_t capacity = offsets ? offsets.get_row().get_integer(batch + 1) - start : tokens;
    return {start, used ? used.get_row().get_integer(batch) : capacity, capacity};
  }

  // `token` counts from the start of the token axis: it includes Extent::start.
  // A GPU divides much faster in a narrower `Index`.
  template <typename Index = int64_t>
  TREADLE_HOST_DEVICE Slot get_slot(int64_t batch, int64_t token) const {
    if (!block_table) return {batch, token, tokens - token};
    const Index page = static_cast<Index>(token) / static_cast<Index>(page_size);
    const Index index = static_cast<Index>(token) % static_cast<Index>(page_size);
    return {block_table.get_row(batch).get_integer(page), index, page_size - index};
  }

  // The packed tokens after the last sequence.
  TREADLE_HOST_DEVICE Interval get_tail() const {
    return offsets ? Interval{offsets.get_row().get_integer(count), tokens} : Interval{};
  }
};

}  // namespace treadle
