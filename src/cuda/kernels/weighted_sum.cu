// Weighted sums of attention outputs: merged by their lse, or gated.

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

using Part = WeightedSumProblem::Part;
constexpr int kInlineParts = 8;

// The first parts are kernel arguments, and any more are in device memory.
struct Parts {
  std::array<Part, kInlineParts> first;
  const Part* rest = nullptr;
  int count = 0;

  TREADLE_DEVICE const Part& operator[](int index) const {
    return index < kInlineParts ? first[index] : rest[index - kInlineParts];
  }
};

// A copy from the host would leave a captured graph pointing at memory that is gone.
struct UploadParts {
  static constexpr int kMaxThreads = kWarpLanes;

  Parts parts;
  Part* to;

  TREADLE_DEVICE void operator()() const {
    if (get_thread_index() < parts.count) to[get_thread_index()] = parts.first[get_thread_index()];
  }
};

Parts make_inline_parts(std::span<const Part> original) {
  Parts parts;
  parts.count = static_cast<int>(std::min<size_t>(original.size(), kInlineParts));
  std::copy_n(original.begin(), parts.count, parts.first.begin());
  return parts;
}

struct UploadedParts {
  Buffer<Part> memory;
  Parts parts;

  explicit UploadedParts(std::span<const Part> original)
      : memory(allocate<Part>(std::max<int64_t>(0, std::ssize(original) - kInlineParts))),
        parts(make_inline_parts(original)) {
    for (size_t first = kInlineParts; first < original.size(); first += kInlineParts)
      launch(UploadParts{make_inline_parts(original.subspan(first)), memory.get() + (first - kInlineParts)},
             1, kWarpLanes);
    parts.rest = memory.get();
    parts.count = static_cast<int>(original.size());
  }
};

// The weights of one row.
class Weights {
 public:
  TREADLE_DEVICE Weights(const Parts& parts, bool is_softmax, const PackCoordinate& coordinate)
      : parts_(parts), coordinate_(coordinate), is_softmax_(is_softmax) {
    if (!is_softmax) return;
    float max = -kInfinity;
    for (int part = 0; part < parts.count; ++part) max = fmaxf(max, get_argument(part));
    shift_ = get_softmax_shift(max);
    for (int part = 0; part < parts.count; ++part) sum_ += expf(get_argument(part) - shift_);
  }

  TREADLE_DEVICE float operator[](int part) const {
    if (!is_softmax_) return get_argument(part);
    return sum_ == 0 ? 0 : expf(get_argument(part) - shift_) / sum_;
  }
  // A part with no visible keys is never read.
  TREADLE_DEVICE bool counts(float weight) const { return !is_softmax_ || weight != 0; }
  TREADLE_DEVICE float get_lse() const { return shift_ + logf(sum_); }

 private:
  TREADLE_DEVICE float get_argument(int part) const {
    const float weight = coordinate_.get_row(parts_[part].weight).get(0);
    return is_softmax_ && weight == kInfinity ? -kInfinity
                                              : weight;  // FlashAttention's lse of a row with no keys
  }

  const Parts& parts_;
  const PackCoordinate& coordinate_;
  bool is_softmax_;
  float shift_ = 0;
  float sum_ = 0;
};

struct WeightedSum {
  Parts parts;
  Part result;
  bool is_softmax;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const Weights weights(parts, is_softmax, coordinate);
    const int64_t width = result.rows.get_width();
    Pack sum{};
    for (int part = 0; part < parts.count; ++part) {
      const float weight = weights[part];
      if (weights.counts(weight))
        add_pack(sum, load_pack(coordinate.get_row(parts[part].rows), coordinate.first, width), weight);
    }
    store_pack(coordinate.get_row(result.rows), coordinate.first, width, sum);
    if (is_softmax && coordinate.first == 0) coordinate.get_row(result.weight).set(0, weights.get_lse());
  }
};

// A warp for each row.
struct WeightedSumBackward {
  static constexpr int kMaxThreads = 128;

  Parts parts, gradients;
  Part dresult;
  bool is_softmax;

  TREADLE_DEVICE void operator()() const {
    const auto [batches, tokens, heads, width] = dresult.rows.shape;
    const int64_t row = int64_t{get_block_index()} * get_warp_count() + get_warp_index();
    if (row >= batches * tokens * heads) return;
    const PackCoordinate coordinate{row / heads / tokens, {}, row / heads % tokens, row % heads, 0};
    const Weights weights(parts, is_softmax, coordinate);
    const Row dout = coordinate.get_row(dresult.rows);
    float mean_dot = 0;
    for (int part = 0; part < parts.count; ++part) {
      const float weight = weights[part];
      for (int64_t first = get_lane_index() * kPackFloats; first < width; first += kWarpLanes * kPackFloats)
        store_pack(coordinate.get_row(gradients[part].rows), first, width,
                   scale_pack(load_pack(dout, first, width), weight));
      const float dot = sum_lanes<kWarpLanes>(
          weights.counts(weight)
              ? compute_partial_dot<kWarpLanes>(dout, coordinate.get_row(parts[part].rows), width)
              : 0);
      mean_dot += weight * dot;
      if (get_lane_index() == 0) coordinate.get_row(gradients[part].weight).set(0, dot);
    }
    if (!is_softmax || get_lane_index() != 0) return;
    const float dlse = dresult.weight ? coordinate.get_row(dresult.weight).get(0) : 0;
    for (int part = 0; part < parts.count; ++part) {
      const Row dweight =
          coordinate.get_row(gradients[part].weight);  // fp32, so it holds the unrounded dot product
      dweight.set(0, weights[part] * (dweight.get(0) - mean_dot + dlse));
    }
  }
};

}  // namespace

void compute_weighted_sum(const WeightedSumProblem& problem) {
  const UploadedParts uploaded(problem.parts);
  const TokenView& out = problem.result.rows;
  // Rows without channels still have an lse.
  for_each_pack(
      make_dense_sequences(out), out.shape[2], std::max<int64_t>(1, out.get_width()),
      WeightedSum{uploaded.parts, problem.result, problem.weights == WeightedSumProblem::Weights::kSoftmax});
}

void compute_weighted_sum_backward(const WeightedSumProblem& problem) {
  const UploadedParts parts(problem.parts);
  const UploadedParts gradients(problem.gradients);
  const auto [batches, tokens, heads, width] = problem.result.rows.shape;
  launch(WeightedSumBackward{parts.parts, gradients.parts, problem.result,
                             problem.weights == WeightedSumProblem::Weights::kSoftmax},
         ceil_div(batches * tokens * heads, WeightedSumBackward::kMaxThreads / kWarpLanes),
         WeightedSumBackward::kMaxThreads);
}

}  // namespace treadle::cuda
