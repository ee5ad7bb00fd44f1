// Rotary position embedding.

#include "cpu/copies.h"
#include "cpu/kernels/kernels.h"
#include "cpu/parallel_ranges.h"
#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Calls write(i, compute(i)) for vectors that cover `width`. Unchecked rows need a width of only one vector
// or more: the last vector overlaps the previous one, and is computed first in case the rotation is in place.
// A partial vector costs as much as a full one.
template <typename Element, typename Compute, typename Write>
TREADLE_INLINE void map_vectors(int64_t width, Compute compute, Write write) {
  if (width == 0) return;
  const int64_t last = Access<Element>::kIsUnchecked ? width - kLanes : round_down(width - 1, kLanes);
  const auto last_result = compute(last);
  for (int64_t i = 0; i < last; i += kLanes) write(i, compute(i));
  write(last, last_result);
}

// One token's cosines and sines in fp32, shared by its heads. With interleaved pairs there is one entry per
// channel, and the sine carries the sign of the other channel's coefficient.
class Angles {
 public:
  Angles(const RotaryProblem& problem, Scratch& scratch)
      : problem_(problem),
        pairs_(problem.cos.get_width()),
        cos_(scratch.allocate(2 * pad_to_vectors(pairs_))),
        sin_(scratch.allocate(2 * pad_to_vectors(pairs_))) {}

  void load_position(int64_t position) {
    load_table(problem_.cos.get_row(position), 1, 1, cos_);
    load_table(problem_.sin.get_row(position), problem_.inverse ? -1 : 1, -1, sin_);
  }

  template <typename Element>
  TREADLE_INLINE void rotate(Row from, Row to) const {
    if (problem_.interleaved) return rotate_interleaved<Element>(from, to, 2 * pairs_, cos_, sin_);
    rotate_halves<Element>(from, to, pairs_, cos_, sin_);
  }

 private:
  static constexpr int64_t kTablePrefetchBytes = 1 << 10;  // positions are usually consecutive

  TREADLE_INLINE void load_table(Row row, float sign, float sign_of_first, float* to) const {
    const Floats signs = (get_lane_indices() & 1) == 0 ? splat(sign_of_first) : splat(1);
    dispatch_format(row.dtype, [&]<typename Element>(Element) {
      for (int64_t i = 0; i < pairs_; i += kLanes) {
        __builtin_prefetch(row.offset_by(i).data + kTablePrefetchBytes);
        const Floats values = sign * load<Element>(row, i, pairs_);
        if (problem_.interleaved) {
          store(to + 2 * i, signs * shuffle<[](int lane) { return lane / 2; }>(values, values));
          store(to + 2 * i + kLanes,
                signs * shuffle<[](int lane) { return (kLanes + lane) / 2; }>(values, values));
        } else {
          store(to + i, values);
        }
      }
    });
  }

  template <typename Element>
  static TREADLE_INLINE void rotate_halves(Row from, Row to, int64_t pairs, const float* cos,
                                           const float* sin) {
    const auto rotate_vector = [&](int64_t i) {
      const Floats a = load<Element>(from, i, pairs);
      const Floats b = load<Element>(from.offset_by(pairs), i, pairs);
      return std::pair(a * load(cos + i) - b * load(sin + i), b * load(cos + i) + a * load(sin + i));
    };
    map_vectors<Element>(pairs, rotate_vector, [&](int64_t i, const auto& halves) {
      store<Element>(to, i, pairs, halves.first);
      store<Element>(to.offset_by(pairs), i, pairs, halves.second);
    });
  }

  template <typename Element>
  static TREADLE_INLINE void rotate_interleaved(Row from, Row to, int64_t width, const float* cos,
                                                const float* sin) {
    const auto rotate_vector = [&](int64_t i) {
      const Floats values = load<Element>(from, i, width);
      return values * load(cos + i) +
             shuffle<[](int lane) { return lane ^ 1; }>(values, values) * load(sin + i);
    };
    map_vectors<Element>(width, rotate_vector,
                         [&](int64_t i, Floats value) { store<Element>(to, i, width, value); });
  }

  const RotaryProblem& problem_;
  int64_t pairs_;
  float* cos_;
  float* sin_;
};

template <typename Element>
void rotate_tokens(const RotaryProblem& problem, int64_t batch, Interval tokens) {
  Scratch scratch;
  Angles angles(problem, scratch);
  const Extent extent = problem.sequences[batch];
  const TokenView x = problem.x;
  const TokenView out = problem.out;
  const int64_t row_bytes = x.get_width() * size_of(x.dtype);
  const int64_t prefetch_tokens = ceil_div(kPrefetchBytes / 2, std::max<int64_t>(1, x.shape[2]) * row_bytes);
  const int64_t copied = problem.count_copied_channels();
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    angles.load_position(problem.get_position(batch, extent, token));
    for (int64_t head = 0; head < x.shape[2]; ++head) {
      const Row from = x.get_row(batch, extent.start + token, head);
      const Row to = out.get_row(batch, extent.start + token, head);
      for (int64_t line = 0; line < row_bytes; line += kCacheLine) {
        __builtin_prefetch(from.data + line + prefetch_tokens * x.strides[1]);
        __builtin_prefetch(to.data + line + prefetch_tokens * out.strides[1], 1);
      }
      angles.rotate<Element>(from, to);
      map_vectors<Element>(
          copied, [&](int64_t i) { return load<Element>(from.offset_by(x.get_width() - copied), i, copied); },
          [&](int64_t i, Floats value) {
            store<Element>(to.offset_by(x.get_width() - copied), i, copied, value);
          });
    }
  }
}

}  // namespace

void rotary(const RotaryProblem& problem) {
  const TokenView& x = problem.x;
  const int64_t copied = problem.count_copied_channels();
  const bool is_unchecked = x.get_row(0, 0, 0).is_contiguous() &&
                            problem.out.get_row(0, 0, 0).is_contiguous() &&
                            problem.cos.get_width() >= kLanes && (copied == 0 || copied >= kLanes);
  const auto tokens = [&](int64_t batch) { return Interval{0, problem.sequences[batch].length}; };
  parallel_for_ranges(problem.sequences.count, 2 * x.shape[2] * x.get_width() * size_of(x.dtype), tokens,
                      [&](int64_t batch, Interval run) {
                        dispatch_format(x.dtype, is_unchecked, [&]<typename Element>(Element) {
                          rotate_tokens<Element>(problem, batch, run);
                        });
                      });
  fill_padding(problem.out, problem.sequences, 0);
}

}  // namespace treadle::cpu::TREADLE_ISA
