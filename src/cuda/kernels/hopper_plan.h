// Which attention calls the Hopper kernels support, and how they are prepared on the host.
#pragma once

#include "cuda/hopper/pipeline.h"
#include "cuda/kernels/attention_plan.h"
#include "cuda/ptx/tuning.h"

namespace treadle::cuda::hopper {

// Whether hopper/transfers.h can move the rows of `tensors`, and a KV head has enough query rows.
inline bool fits_pipeline(const AttentionProblem& problem, std::initializer_list<TokenView> tensors) {
  constexpr float kMaxSoftcap = 1024;  // it multiplies the absolute error of fast_tanh()
  const bool has_masked_pages = problem.keys.block_table && (problem.key_mask || problem.mask.key_range);
  return get_device_limits().is_hopper && size_of(problem.q.dtype) == 2 && !has_masked_pages &&
         problem.softcap <= kMaxSoftcap &&
         (!problem.bias || problem.bias.get_width() == problem.keys.tokens) &&
         problem.get_group_size() * get_mean_length(problem.queries) > kMaxDecodeRows &&
         problem.keys.tokens > 0 && std::max(problem.q.get_width(), problem.v.get_width()) <= 256 &&
         have_whole_packs(tensors);
}

// Whether scores need more than a scale that can be folded into the exponential.
inline bool has_score_options(const AttentionProblem& problem) {
  constexpr float kMaxFoldedScale = 1e38F;
  return problem.scale <= 0 || problem.scale > kMaxFoldedScale || problem.softcap != 0 ||
         problem.alibi_slopes || problem.dropout || problem.bias;
}

// A problem whose bias a BiasTile can load. If the caller's cannot be, it is converted.
struct AlignedBiasProblem {
  ScratchTensor copy;
  AttentionProblem problem;

  explicit AlignedBiasProblem(const AttentionProblem& original) : problem(original) {
    const View<4>& bias = original.bias;
    if (!bias || (has_chunked_rows(bias) && bias.dtype != DType::kFloat64)) return;
    std::array<int64_t, 4> shape = bias.shape;
    for (int axis = 0; axis < 3; ++axis) shape[axis] = bias.strides[axis] == 0 ? 1 : shape[axis];
    copy = ScratchTensor(size_of(bias.dtype) >= 4     ? DType::kFloat32
                         : bias.dtype == DType::kBool ? DType::kBFloat16
                                                      : bias.dtype,
                         shape);
    convert(bias, 1, copy.view);
    problem.bias = copy.view;
    problem.bias.strides[3] = size_of(copy.view.dtype);
  }
};

// Lengths that only the device knows make the work tiles' costs unpredictable.
inline Assignment choose_assignment(const AttentionProblem& problem, int64_t item_count) {
  const bool is_ragged = problem.queries.offsets || problem.keys.offsets || problem.queries.used ||
                         problem.keys.used || problem.mask.key_range || problem.block_indices;
  const bool is_dynamic = item_count > 2 * int64_t{get_device_limits().multiprocessors} && is_ragged;
  return get_tuning("TREADLE_DYNAMIC", is_dynamic ? 1 : 0) != 0 ? Assignment::kDynamic : Assignment::kStatic;
}

}  // namespace treadle::cuda::hopper
