#include "ops/attention_call.h"

namespace treadle::nsa {
namespace {

AttentionOptions make_attention_options(const CompressedOptions& options) {
  return {.scale = options.scale,
          .causal = true,
          .cu_seqlens_q = options.cu_seqlens_q,
          .cu_seqlens_k = options.cu_seqlens_k,
          .block_table = options.block_table,
          .k_scales = options.k_scales,
          .v_scales = options.v_scales};
}

// Without seqlens, a sequence's length is its query count. Surplus entries then indicate a decoding call that
// omitted seqlens.
void reject_surplus_entries(const Check& check, const Config& config, int64_t query_count,
                            int64_t stored_count, int64_t page_size = 1) {
  const int64_t entry_count = config.entries(query_count);
  check.require_true(stored_count <= round_up(entry_count, page_size),
                     "k_cmp stores {} entries for a sequence, but without seqlens its {} queries are all its "
                     "tokens and give {} entries. Pass seqlens, the length of each sequence in tokens",
                     stored_count, query_count, entry_count);
}

// Packed entries have a count for each sequence. Dense and paged ones are padded to the longest.
void check_default_lengths(const Check& check, const AttentionProblem& problem, const Config& config) {
  const Sequences& queries = problem.queries;
  const Sequences& keys = problem.keys;
  if (queries.count == 0 || (!check.can_read_values() && (queries.offsets || keys.offsets))) return;
  int64_t max_length = 0;
  for (int64_t batch = 0; batch < queries.count; ++batch) {
    if (keys.offsets) reject_surplus_entries(check, config, queries[batch].length, keys[batch].capacity);
    max_length = std::max(max_length, queries[batch].length);
  }
  if (!keys.offsets)
    reject_surplus_entries(check, config, max_length, keys.tokens, std::max<int64_t>(1, keys.page_size));
}

// Adds NSA's compressed mask to `call`. Returns the maximum sequence length in tokens, or 0 on CUDA.
int64_t set_compression(const Check& check, AttentionCall& call, const Config& config,
                        const Tensor& seqlens) {
  validate(config);
  AttentionProblem& problem = call.get_problem();
  if (seqlens) check.require_integer({"seqlens", seqlens}, {problem.queries.count});
  call.add_input({"seqlens", seqlens});
  const Compression& compression = problem.compression.emplace(Compression{config, View<1>(seqlens)});
  problem.mask.key_stride = config.compress_stride;
  problem.mask.key_span = config.compress_block;
  int64_t max_length = 0;
  for (int64_t batch = 0; check.can_read_values() && batch < problem.queries.count; ++batch) {
    const int64_t query_count = problem.queries[batch].length;
    const int64_t length = seqlens ? compression.lengths.get_row().get_integer(batch) : query_count;
    check.require_true(length >= 0 && length <= std::numeric_limits<int32_t>::max(),
                       "seqlens[{}] is {}, but must be a length below 2^31", batch, length);
    check.require_true(
        config.entries(length) <= problem.keys[batch].capacity,
        "{} sets the length of sequence {} to {} tokens, which requires {} entries, but k_cmp stores {}",
        seqlens ? "seqlens" : "q", batch, length, config.entries(length), problem.keys[batch].capacity);
    max_length = std::max(max_length, length);
  }
  if (!seqlens) check_default_lengths(check, problem, config);
  return max_length;
}

}  // namespace

void compressed_attention(const Tensor& q, const Tensor& k_cmp, const Tensor& v_cmp, const Config& config,
                          const AttentionResult& result, const Selection& selection,
                          const CompressedOptions& options) {
  const Check check("compressed_attention");
  const AttentionOptions attention_options = make_attention_options(options);
  AttentionCall call(check, {"q", q}, {"k_cmp", k_cmp}, {"v_cmp", v_cmp}, attention_options);
  const int64_t max_length = set_compression(check, call, config, options.seqlens);
  const Shape selection_shape = Shape(q).replace_size(-2, k_cmp.size(-2));
  check.require_tensor({"block_indices", selection.block_indices}, DType::kInt32,
                       selection_shape.replace_size(-1, config.select_count));
  if (selection.scores) {
    check.require_tensor({"scores", selection.scores}, DType::kFloat32,
                         selection_shape.replace_size(-1, kAny));
    const int64_t block_count = ceil_div(max_length, config.select_block);
    check.require_true(
        selection.scores.size(-1) >= block_count,
        "scores, as sized by max_seqlen, has {} blocks, but a sequence of {} tokens requires {}",
        selection.scores.size(-1), max_length, block_count);
  }
  call.add_output({"block_indices", selection.block_indices});
  call.add_output({"scores", selection.scores});
  if (std::optional<Compression>& compression = call.get_problem().compression) {
    compression->block_indices = TokenView(selection.block_indices);
    compression->scores = TokenView(selection.scores);
  }
  call.run_forward(result);
}

void compressed_attention_backward(const Tensor& q, const Tensor& k_cmp, const Tensor& v_cmp,
                                   const Config& config, const AttentionResult& result,
                                   const AttentionGradients& gradients, const CompressedOptions& options) {
  const Check check("compressed_attention_backward");
  const AttentionOptions attention_options = make_attention_options(options);
  AttentionCall call(check, {"q", q}, {"k_cmp", k_cmp}, {"v_cmp", v_cmp}, attention_options);
  set_compression(check, call, config, options.seqlens);
  call.run_backward(result, gradients);
}

}  // namespace treadle::nsa
