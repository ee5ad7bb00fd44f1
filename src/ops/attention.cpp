#include "ops/attention_call.h"

namespace treadle {
namespace {

void check_block_indices(const Check& check, const AttentionProblem& problem) {
  const TokenView& indices = problem.block_indices;
  for (int64_t batch = 0; batch < problem.queries.count; ++batch) {
    const Extent queries = problem.queries[batch];
    for (int64_t token = queries.start; token < queries.start + queries.length; ++token) {
      for (int64_t head = 0; head < indices.shape[2]; ++head) {
        const Row list = indices.get_row(batch, token, head);
        for (int64_t i = 0; i < indices.get_width(); ++i) {
          const int64_t block = list.get_integer(i);
          if (block >= -1) continue;
          if (problem.queries.offsets)
            check.throw_error("block_indices[{}, {}, {}] is {}, but must be a block index or -1", token, head,
                              i, block);
          check.throw_error("block_indices[{}, {}, {}, {}] is {}, but must be a block index or -1", batch,
                            token, head, i, block);
        }
      }
    }
  }
}

AttentionCall make_sparse_call(const Check& check, const Tensor& q, const Tensor& k, const Tensor& v,
                               const BlockSelection& selection, const AttentionOptions& options) {
  check.require_true(
      !options.window_left && !options.window_right && !options.softcap && options.dropout_p == 0 &&
          !options.alibi_slopes && !options.bias && !options.key_mask && !options.key_range,
      "window, softcap, dropout_p, alibi_slopes, bias, key_mask and key_range are not supported");
  AttentionCall call(check, {"q", q}, {"k", k}, {"v", v}, options);
  AttentionProblem& problem = call.get_problem();
  const NamedTensor indices{"block_indices", selection.block_indices};
  check.require_integer(indices, Shape(q).replace_size(-2, kAny).replace_size(-1, kAny));
  const int64_t list_count = indices.tensor.size(-2);
  check.require_true(
      list_count == 1 || list_count == problem.get_kv_head_count() || list_count == problem.get_head_count(),
      "block_indices must have 1, {} or {} heads, but has {}", problem.get_kv_head_count(),
      problem.get_head_count(), list_count);
  check.require_true(selection.block_size >= 1, "block_size must be at least 1, but is {}",
                     selection.block_size);
  problem.block_indices = TokenView(indices.tensor);
  // Clamping to the key capacity selects the same keys, and keeps key offsets from overflowing.
  problem.block_size =
      std::clamp<int64_t>(problem.keys.tokens, 1, std::min(selection.block_size, kMaxPosition));
  if (check.can_read_values()) check_block_indices(check, problem);
  call.add_input(indices);
  return call;
}

}  // namespace

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionResult& result,
               const AttentionOptions& options) {
  const Check check("attention");
  AttentionCall(check, {"q", q}, {"k", k}, {"v", v}, options).run_forward(result);
}

void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionResult& result,
                        const AttentionGradients& gradients, const AttentionOptions& options) {
  const Check check("attention_backward");
  AttentionCall(check, {"q", q}, {"k", k}, {"v", v}, options).run_backward(result, gradients);
}

void validate_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const Check check("attention");
  AttentionCall call(check, {"q", q}, {"k", k}, {"v", v}, options);
  call.check_lengths();
  check.run_kernel(&Kernels::check_attention, call.get_problem());
}

void sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const BlockSelection& selection,
                      const AttentionResult& result, const AttentionOptions& options) {
  const Check check("sparse_attention");
  make_sparse_call(check, q, k, v, selection, options).run_forward(result);
}

void sparse_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                               const BlockSelection& selection, const AttentionResult& result,
                               const AttentionGradients& gradients, const AttentionOptions& options) {
  const Check check("sparse_attention_backward");
  make_sparse_call(check, q, k, v, selection, options).run_backward(result, gradients);
}

}  // namespace treadle
