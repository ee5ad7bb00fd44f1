#include "cpu/copies.h"

#include "cpu/parallel_ranges.h"

namespace treadle::cpu {
namespace {

int64_t count_token_bytes(const TokenView& view) {
  return view.shape[2] * view.get_width() * size_of(view.dtype);
}

}  // namespace

void fill(Row row, int64_t count, float value) {
  if (value == 0 && count > 0 && row.is_contiguous()) {
    std::memset(row.data, 0, count * row.stride);
    return;
  }
  for (int64_t i = 0; i < count; ++i) row.set(i, value);
}

void fill(const TokenView& view, int64_t batch, Interval tokens, float value) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t head = 0; head < view.shape[2]; ++head)
      fill(view.get_row(batch, token, head), view.get_width(), value);
  }
}

void fill_padding(const TokenView& view, const Sequences& sequences, float value) {
  if (!view || !(sequences.used || sequences.offsets)) return;
  const auto get_padding = [&](int64_t batch) {
    if (batch == sequences.count) return sequences.get_tail();
    const Extent extent = sequences[batch];
    return Interval{extent.start + extent.length, extent.start + extent.capacity};
  };
  parallel_for_ranges(sequences.count + 1, count_token_bytes(view), get_padding,
                      [&](int64_t batch, Interval tokens) { fill(view, batch, tokens, value); });
}

}  // namespace treadle::cpu
