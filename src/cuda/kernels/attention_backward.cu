// The backward pass of dense, sparse and compressed attention: the selection of kernels.

#include <string>

#include "cuda/kernels/general_backward.h"
#include "cuda/kernels/hopper.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

// The general kernels keep rows of all channels in shared memory.
void check_shared_memory(const AttentionProblem& problem, const GradientViews& gradients) {
  constexpr int kOtherBytes = 9 << 10;  // the key-major kernel's lists
  if (std::max(problem.q.get_width(), problem.v.get_width()) <= kMaxSliceChannels) return;
  SharedLayout layout;
  dispatch_dtype(problem.q.dtype, [&]<typename Element>(Element) {
    ScoreGradients<Element>::allocate(layout, {problem, gradients}, 1,
                                      std::max(kMaxHeadDim, problem.q.get_width()));
  });
  if (layout.bytes() + kOtherBytes <= get_device_limits().shared_bytes) return;
  throw Unsupported("on CUDA, gradients at this head dimension and dtype need " +
                    std::to_string(layout.bytes() + kOtherBytes) +
                    " bytes of shared memory, but the device has " +
                    std::to_string(get_device_limits().shared_bytes));
}

void run_general(const BackwardArguments& arguments) {
  // A query selects so little of a KV tile of smaller blocks that atomics cost less than the key-major
  // kernel.
  constexpr int64_t kMinKeyMajorBlock = 8;
  const AttentionProblem& problem = arguments.problem;
  const bool uses_atomics = problem.block_indices && problem.block_size < kMinKeyMajorBlock &&
                            !arguments.gradients.is_deterministic;
  compute_query_gradients(arguments, uses_atomics);
  if (!uses_atomics) compute_key_gradients(arguments);
}

void isolate_documents(BackwardArguments arguments) {
  const NonFiniteFlag flag;
  flag.scan(arguments.problem.queries, arguments.gradients.dq);
  flag.scan(arguments.problem.keys, arguments.gradients.dk);
  flag.scan(arguments.problem.keys, arguments.gradients.dv);
  arguments.gradients.dbias = arguments.sink_shares = {};  // these are no results of a GEMM
  arguments.only_if = flag.get();
  run_general(arguments);
}

// Sums over the axes along which dbias broadcasts and `sums` does not.
struct ReduceBias {
  View<4> sums, dbias;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    Pack total{};
    for (int64_t batch = coordinate.batch; batch < sums.shape[0]; batch += dbias.shape[0]) {
      for (int64_t head = coordinate.token; head < sums.shape[1]; head += dbias.shape[1]) {
        for (int64_t query = coordinate.head; query < sums.shape[2]; query += dbias.shape[2])
          add_pack(total,
                   load_pack<float>(sums.get_row(batch, head, query), coordinate.first, dbias.get_width()));
      }
    }
    store_pack(coordinate.get_row(dbias), coordinate.first, dbias.get_width(), total);
  }
};

// Rows that share a bias add to it with atomics, so for a fixed order each gets sums of its own.
ScratchTensor allocate_bias_sums(const AttentionProblem& problem, const GradientViews& gradients) {
  if (!gradients.dbias) return {};
  const std::array row_shape = {problem.queries.count, problem.get_head_count(), problem.queries.tokens,
                                gradients.dbias.get_width()};
  return {DType::kFloat32, gradients.is_deterministic ? row_shape : gradients.dbias.shape,
          ScratchTensor::kZeros};
}

void compute_gradients(const AttentionProblem& problem, const GradientViews& gradients) {
  const ScratchTensor dbias_sums = allocate_bias_sums(problem, gradients);
  const SoftmaxBackwardStats stats(problem, gradients, dbias_sums.view);
  const ScratchTensor selections = sort_selections(problem);
  BackwardArguments arguments{problem, gradients, stats.get_deltas(), stats.get_sink_shares(),
                              selections.view};
  arguments.gradients.dbias = dbias_sums.view;
  if (hopper::supports_backward(problem, gradients)) {
    hopper::run_backward(problem, arguments.gradients, stats);
  } else {
    run_general(arguments);
    stats.write_dsinks(gradients.dsinks);
  }
  if (problem.mask.key_range) isolate_documents(arguments);
  const View<4>& dbias = gradients.dbias;
  for_each_pack(make_dense_sequences(dbias), dbias.shape[2], dbias.get_width(),
                ReduceBias{dbias_sums.view, dbias});
}

}  // namespace

void attention_backward(const AttentionProblem& original, const GradientViews& gradients) {
  check_attention(original);
  check_shared_memory(original, gradients);
  AttentionProblem problem = original;
  ScratchTensor residual;
  if (original.lacks_residual()) {
    residual = ScratchTensor(original.out.dtype, original.out.shape);
    problem.residual = residual.view;
    attention(original.make_residual_problem(residual.view));
  }
  compute_gradients(problem, gradients);
  fill_padding(problem.queries, {{{gradients.dq, 0}}});
  fill_padding(problem.keys, {{{gradients.dk, 0}, {gradients.dv, 0}}});
}

}  // namespace treadle::cuda
