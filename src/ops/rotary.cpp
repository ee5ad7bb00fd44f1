#include "treadle/rotary.h"

#include "ops/check.h"
#include "ops/overlap.h"

namespace treadle {
namespace {

void check_positions(const Check& check, const RotaryProblem& problem) {
  const int64_t table_length = problem.cos.shape[0];
  for (int64_t batch = 0; batch < problem.sequences.count; ++batch) {
    const Extent extent = problem.sequences[batch];
    // Positions derived from an offset increase, so only the first and the last token need a check.
    const int64_t stride = problem.positions ? 1 : std::max<int64_t>(1, extent.length - 1);
    for (int64_t token = 0; token < extent.length; token += stride) {
      const int64_t position = problem.get_position(batch, extent, token);
      check.require_true(position >= 0 && position < table_length,
                         "{} maps token {} of sequence {} to position {}, but cos and sin have {} positions",
                         problem.positions ? "positions" : "offset", token, batch, position, table_length);
    }
  }
}

}  // namespace

void rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out,
            const RotaryOptions& options) {
  const Check check("rotary");
  check.require_float({"x", x});
  const Sequences sequences = x.rank == 3 && !options.cu_seqlens
                                  ? Sequences{.count = 1, .tokens = x.size(0)}
                                  : check.validate_sequences({"x", x}, {"cu_seqlens", options.cu_seqlens});
  check.require_head_dim({"x", x});
  check.require_float({"cos", cos}, {kAny, kAny});
  check.require_like({"sin", sin}, cos);
  check.require_true(2 * cos.size(1) <= x.size(-1), "cos rotates {} channels, but x has {}", 2 * cos.size(1),
                     x.size(-1));
  check.require_like({"out", out}, x);
  check.require_true(!options.offsets || options.offset == 0, "offset and offsets cannot both be given");
  if (options.offsets)
    check.require_integer({"offset", options.offsets},
                          options.offsets.rank == 0 ? Shape{} : Shape{sequences.count});
  if (const NamedTensor positions{"positions", options.positions}; positions.tensor) {
    check.require_true(!options.offsets && options.offset == 0,
                       "positions replaces offset, so they cannot both be given");
    check.require_integer(positions, positions.tensor.rank == 2 && x.rank == 4 ? Shape{kAny, sequences.tokens}
                                                                               : Shape{sequences.tokens});
    check.require_broadcastable(positions, {sequences.count, sequences.tokens});
  }
  const Tensor absent;
  check.require_no_overlap({{is_same_view(x, out) ? "x" : "out", out}},
                           {{"x", is_same_view(x, out) ? absent : x},
                            {"cos", cos},
                            {"sin", sin},
                            {"offset", options.offsets},
                            {"positions", options.positions},
                            {"cu_seqlens", options.cu_seqlens}});
  const RotaryProblem problem{TokenView(x),
                              TokenView(out),
                              View<2>(cos),
                              View<2>(sin),
                              sequences,
                              options.offset,
                              View<1>(options.offsets),
                              View<2>(options.positions),
                              options.interleaved,
                              options.inverse};
  if (check.can_read_values()) check_positions(check, problem);
  check.run_kernel(&Kernels::rotary, problem);
}

}  // namespace treadle
