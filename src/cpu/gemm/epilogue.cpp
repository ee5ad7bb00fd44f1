#include "cpu/gemm/epilogue.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The addend's element tag when beta is 0.
struct NoAddend {};

// write_rows copies this, so that its stores cannot alias it.
struct EpilogueArguments {
  const float* sums;
  int64_t stride;
  RowSet out;
  RowSet addend;
  float alpha;
  float beta;
  bool has_bf16_conversion;  // see ComputeTraits
};

template <typename Out, typename Addend>
void write_rows(const EpilogueArguments& arguments) {
  const EpilogueArguments epilogue = arguments;
  const int64_t width = epilogue.out.width;
  const bool is_contiguous =
      epilogue.out.is_contiguous() && (epilogue.beta == 0 || epilogue.addend.is_contiguous());
  const int64_t vector_width = is_contiguous ? round_down(width, kLanes) : 0;
  const float* sums = epilogue.sums;
  Row out = epilogue.out[0];
  Row addend = epilogue.addend[0];
  const auto compute_result = [&]<typename Accessed>(Accessed, int64_t i) {
    const Floats scaled = epilogue.alpha * load(sums + i);
    if constexpr (std::is_same_v<Addend, NoAddend>) {
      return scaled;
    } else {
      return scaled + epilogue.beta * load<Accessed>(addend, i, width);
    }
  };
  for (int64_t row = 0; row < epilogue.out.count; ++row) {
    int64_t i = 0;
#ifdef TREADLE_HAS_BF16_PAIRS
    if (std::is_same_v<Out, BFloat16> && epilogue.has_bf16_conversion) {
      for (; i + 2 * kLanes <= vector_width; i += 2 * kLanes)
        store_as(out.data + i * sizeof(Out), round_to_bf16(compute_result(Unchecked<Addend>{}, i),
                                                           compute_result(Unchecked<Addend>{}, i + kLanes)));
      for (; i < vector_width; i += kLanes) {
        const auto halves = bit_cast_vector<std::array<Shorts, 2>>(
            round_to_bf16(compute_result(Unchecked<Addend>{}, i), Floats{}));
        store_as(out.data + i * sizeof(Out), halves[0]);
      }
    }
#endif
    for (; i < vector_width; i += kLanes)
      store<Unchecked<Out>>(out, i, width, compute_result(Unchecked<Addend>{}, i));
    for (; i < width; i += kLanes) store<Out>(out, i, width, compute_result(Addend{}, i));
    sums += epilogue.stride;
    out.data += epilogue.out.row_stride;
    addend.data += epilogue.addend.row_stride;
  }
}

}  // namespace

void run_epilogue(const float* sums, int64_t stride, const BatchedGemm& block, Interval rows,
                  const ComputeTraits& compute) {
  const EpilogueArguments epilogue{sums,
                                   stride,
                                   RowSet::from_matrix(block.out).slice(rows),
                                   RowSet::from_matrix(block.addend).slice(rows),
                                   block.alpha,
                                   block.beta,
                                   compute.has_bf16_conversion};
  dispatch_format(block.out.dtype, [&]<typename Out>(Out) {
    if (block.beta == 0) return write_rows<Out, NoAddend>(epilogue);
    dispatch_format(block.addend.dtype, [&]<typename Addend>(Addend) { write_rows<Out, Addend>(epilogue); });
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
