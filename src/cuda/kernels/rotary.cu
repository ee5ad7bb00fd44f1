// Rotary position embedding.

#include "cuda/kernels/copies.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

// A thread rotates eight pairs, or past the pairs copies eight channels.
template <typename Element, typename Table>
struct Rotary {
  RotaryProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t position = problem.get_position(coordinate.batch, coordinate.extent, coordinate.token);
    require(position >= 0 && position < problem.cos.shape[0],
            "offset or positions must stay in the tables cos and sin");
    const int64_t pairs = problem.cos.get_width();
    const Row from = coordinate.get_row(problem.x);
    const Row to = coordinate.get_row(problem.out);
    if (coordinate.first >= pairs) {
      const int64_t first = coordinate.first - round_up(pairs, kPackFloats) + 2 * pairs;
      return store_pack<Element>(to, first, problem.x.get_width(),
                                 load_pack<Element>(from, first, problem.x.get_width()));
    }
    const bool is_interleaved = problem.interleaved;
    const int64_t low = is_interleaved ? 2 * coordinate.first : coordinate.first;
    const int64_t high = low + (is_interleaved ? kPackFloats : pairs);
    const int64_t low_end = is_interleaved ? 2 * pairs : pairs;
    std::array<Pack, 2> packs = {load_pack<Element>(from, low, low_end),
                                 load_pack<Element>(from, high, 2 * pairs)};
    const Pack cos = load_pack<Table>(problem.cos.get_row(position), coordinate.first, pairs);
    const Pack sin = scale_pack(load_pack<Table>(problem.sin.get_row(position), coordinate.first, pairs),
                                problem.inverse ? -1 : 1);
    is_interleaved ? rotate_pairs<true>(packs, cos, sin) : rotate_pairs<false>(packs, cos, sin);
    store_pack<Element>(to, low, low_end, packs[0]);
    store_pack<Element>(to, high, 2 * pairs, packs[1]);
  }

  template <bool Interleaved>
  static TREADLE_DEVICE void rotate_pairs(std::array<Pack, 2>& packs, const Pack& cos, const Pack& sin) {
    TREADLE_UNROLL
    for (int i = 0; i < kPackFloats; ++i) {
      float& a = Interleaved ? packs[i / 4][i % 4 * 2] : packs[0][i];
      float& b = Interleaved ? packs[i / 4][i % 4 * 2 + 1] : packs[1][i];
      b = b * cos[i] + std::exchange(a, a * cos[i] - b * sin[i]) * sin[i];
    }
  }
};

}  // namespace

void rotary(const RotaryProblem& problem) {
  const int64_t pairs = problem.cos.get_width();
  const int64_t plain = problem.count_copied_channels();
  const bool is_whole =
      has_whole_packs(problem.x) && has_whole_packs(problem.out) && pairs % kPackFloats == 0;
  const auto run = [&](const auto& body) {
    for_each_pack(problem.sequences, problem.x.shape[2], round_up(pairs, kPackFloats) + plain, body);
  };
  const bool has_whole_tables =
      problem.cos.dtype == DType::kFloat32 && has_whole_packs(problem.cos) && has_whole_packs(problem.sin);
  dispatch_dtype(problem.x.dtype, is_whole, [&]<typename Element>(Element) {
    has_whole_tables ? run(Rotary<Element, float>{problem}) : run(Rotary<Element, AnyElement>{problem});
  });
  fill_padding(problem.sequences, {{{problem.out, 0}}});
}

}  // namespace treadle::cuda
