#include "ops/attention_call.h"

#include "ops/quantized_cache.h"

namespace treadle {
namespace {

int64_t validate_window_side(const Check& check, std::optional<int64_t> side, std::string_view name) {
  check.require_true(side.value_or(0) >= 0,
                     "the {} side of window must be unbounded (None) or at least 0, but is {}", name,
                     side.value_or(0));
  return std::min(side.value_or(AttentionMask::kUnbounded), AttentionMask::kUnbounded);
}

}  // namespace

AttentionCall::AttentionCall(const Check& check, NamedTensor q, NamedTensor k, NamedTensor v,
                             const AttentionOptions& options)
    : check_(check),
      q_(q),
      k_(k),
      v_(v),
      options_(options),
      inputs_{q,
              k,
              v,
              {"sinks", options.sinks},
              {"alibi_slopes", options.alibi_slopes},
              {"bias", options.bias},
              {"key_mask", options.key_mask},
              {"key_range", options.key_range},
              {"cu_seqlens_q", options.cu_seqlens_q},
              {"cu_seqlens_k", options.cu_seqlens_k},
              {"seqused_q", options.seqused_q},
              {"seqused_k", options.seqused_k},
              {"block_table", options.block_table},
              {"k_scales", options.k_scales},
              {"v_scales", options.v_scales},
              {"seed", options.dropout_seed_offset}} {
  check.require_float(q);
  if (validate_quantized_pair(check, k, options.k_scales, v, options.v_scales)) {
    problem_.k_scales = validate_cache_scales(check, k, {"k_scales", options.k_scales});
    problem_.v_scales = validate_cache_scales(check, v, {"v_scales", options.v_scales});
  } else {
    check.require_dtype(k, {q.tensor.dtype});
  }
  set_sequences();
  check.require_shape(k, Shape(k.tensor).replace_size(-1, q.tensor.size(-1)));
  check.require_tensor(v, k.tensor.dtype, Shape(k.tensor).replace_size(-1, kAny));
  check.require_head_dim(q);
  check.require_head_dim(v);
  problem_.q = TokenView(q.tensor);
  problem_.k = TokenView(k.tensor);
  problem_.v = TokenView(v.tensor);
  const int64_t head_count = problem_.get_head_count();
  const int64_t kv_head_count = problem_.get_kv_head_count();
  check.require_true(kv_head_count == 0 ? head_count == 0 : head_count % kv_head_count == 0 && head_count > 0,
                     "{} has {} heads, which must be a positive multiple of the {} heads of {}", q.name,
                     head_count, kv_head_count, k.name);
  set_score_options();
  set_masks();
}

void AttentionCall::set_sequences() {
  Sequences& queries = problem_.queries;
  Sequences& keys = problem_.keys;
  queries = check_.validate_sequences(q_, {"cu_seqlens_q", options_.cu_seqlens_q});
  if (options_.block_table) {
    check_.require_true(!options_.cu_seqlens_k,
                        "cu_seqlens_k cannot be combined with block_table, which already locates the keys");
    keys = check_.validate_cache_sequences(k_, {"block_table", options_.block_table}, queries.count);
  } else {
    keys = check_.validate_sequences(k_, {"cu_seqlens_k", options_.cu_seqlens_k});
    check_.require_true(keys.count == queries.count, "{} has a batch of {} sequences, but {} has {}",
                        keys.offsets ? "cu_seqlens_k" : k_.name, keys.count,
                        queries.offsets ? "cu_seqlens_q" : q_.name, queries.count);
  }
  if (options_.seqused_q) queries.used = check_.validate_lengths({"seqused_q", options_.seqused_q}, queries);
  if (options_.seqused_k) keys.used = check_.validate_lengths({"seqused_k", options_.seqused_k}, keys);
}

void AttentionCall::set_score_options() {
  const int64_t head_count = problem_.get_head_count();
  problem_.scale =
      static_cast<float>(options_.scale.value_or(1 / std::sqrt(static_cast<double>(problem_.q.get_width()))));
  check_.require_true(std::isfinite(problem_.scale), "scale must be finite, but is {}", problem_.scale);
  problem_.softcap = static_cast<float>(options_.softcap.value_or(0));
  check_.require_true(problem_.softcap >= 0 && std::isfinite(problem_.softcap),
                      "softcap must be finite and non-negative, but is {}", problem_.softcap);
  check_.require_true(options_.dropout_p >= 0 && options_.dropout_p <= 1,
                      "dropout_p must be from 0 to 1, but is {}", options_.dropout_p);
  problem_.dropout = {options_.dropout_p, options_.dropout_seed};
  if (options_.dropout_seed_offset) {
    check_.require_tensor({"seed", options_.dropout_seed_offset}, DType::kInt64, {});
    check_.require_alignment({"seed", options_.dropout_seed_offset});
    problem_.dropout.seed_offset = static_cast<const uint64_t*>(options_.dropout_seed_offset.data);
  }
  if (const NamedTensor sinks{"sinks", options_.sinks}; sinks.tensor) {
    check_.require_float_or_float64(sinks);
    check_.require_shape(sinks, {head_count});
    problem_.sinks = View<1>(sinks.tensor);
  }
  if (const NamedTensor slopes{"alibi_slopes", options_.alibi_slopes}; slopes.tensor) {
    check_.require_float_or_float64(slopes);
    check_.require_shape(slopes, {head_count}, {problem_.queries.count, head_count});
    problem_.alibi_slopes = View<2>(slopes.tensor);
  }
  if (const NamedTensor bias{"bias", options_.bias}; bias.tensor) {
    check_.require_dtype(bias,
                         {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat64, DType::kBool});
    check_.require_true(!options_.cu_seqlens_q && !options_.cu_seqlens_k && !options_.block_table,
                        "bias requires dense q, k and v, but they are packed or paged");
    check_.require_broadcastable(
        bias, {problem_.queries.count, head_count, problem_.queries.tokens, problem_.keys.tokens});
    problem_.bias = View<4>(bias.tensor);
  }
}

void AttentionCall::set_masks() {
  AttentionMask& mask = problem_.mask;
  mask.left = validate_window_side(check_, options_.window_left, "left");
  mask.right = validate_window_side(check_, options_.window_right, "right");
  if (options_.causal) mask.right = 0;
  problem_.query_offset = options_.query_offset;
  check_.require_true(-kMaxPosition <= options_.query_offset && options_.query_offset <= kMaxPosition,
                      "query_offset must fit in 32 bits, but is {}", options_.query_offset);
  const Sequences& queries = problem_.queries;
  const Sequences& keys = problem_.keys;
  if (options_.key_mask) {
    check_.require_tensor({"key_mask", options_.key_mask}, DType::kBool,
                          keys.offsets ? Shape{keys.tokens} : Shape{keys.count, keys.tokens});
    problem_.key_mask = View<2>(options_.key_mask);
  }
  if (options_.key_range) {
    check_.require_integer({"key_range", options_.key_range}, queries.offsets
                                                                  ? Shape{queries.tokens, 2}
                                                                  : Shape{queries.count, queries.tokens, 2});
    mask.key_range = View<3>(options_.key_range);
  }
}

void AttentionCall::check_lengths() const {
  check_.require_true(!options_.block_table || options_.seqused_k || problem_.compression,
                      "block_table requires seqused_k, the number of keys in use");
  for (int64_t batch = 0; check_.can_read_values() && batch < problem_.queries.count; ++batch) {
    const Sequence sequence = problem_.get_sequence(batch);
    const int64_t max_length =
        std::max(sequence.queries.length, sequence.keys.length) + std::abs(problem_.query_offset);
    check_.require_true(max_length <= kMaxPosition, "sequence {} spans {} positions, but the limit is {}",
                        batch, max_length, kMaxPosition);
    if (options_.block_table) check_pages(sequence);
  }
}

// Validates only the pages that contain a visible key. No kernel reads the other block table entries.
void AttentionCall::check_pages(const Sequence& sequence) const {
  const auto check_keys = [&](Interval keys) {
    check_.require_pages_in_pool("block_table", problem_.keys, sequence.batch, keys);
  };
  if (problem_.block_indices) {
    std::vector<int64_t> storage(problem_.block_indices.get_width());
    for (int64_t query = 0; query < sequence.queries.length; ++query) {
      const Interval visible = problem_.mask.get_key_range(sequence, query);
      for (int64_t list = 0; list < problem_.block_indices.shape[2]; ++list) {
        for (const int64_t block :
             SelectedKeys::from_indices(problem_, sequence, query, list, storage.data()).blocks) {
          check_keys(visible.get_tile(block, problem_.block_size));
        }
      }
    }
    return;
  }
  const VisibleKeys visible_keys(problem_, sequence);
  if (!visible_keys.has_holes()) return check_keys(visible_keys.get_key_range());
  for (int64_t page = 0; page < problem_.keys.block_table.get_width(); ++page) {
    const Interval keys = Interval{0, sequence.keys.length}.get_tile(page, problem_.keys.page_size);
    if (visible_keys.contains_any(keys)) check_keys(keys);
  }
}

void AttentionCall::set_result(const AttentionResult& result) {
  check_.require_tensor({"out", result.out}, q_.tensor.dtype,
                        Shape(q_.tensor).replace_size(-1, problem_.v.get_width()));
  Shape stats_shape = get_lse_shape(q_.tensor);
  if (result.lse) check_.require_tensor({"lse", result.lse}, DType::kFloat32, stats_shape);
  stats_shape.sizes[stats_shape.rank++] = 2;
  if (result.stats) check_.require_tensor({"stats", result.stats}, DType::kFloat32, stats_shape);
  if (result.residual) check_.require_like({"residual", result.residual}, result.out);
  problem_.out = TokenView(result.out);
  problem_.residual = TokenView(result.residual);
  problem_.lse = make_lse_view(result.lse);
  problem_.stats = make_stats_view(result.stats);
}

void AttentionCall::run_forward(const AttentionResult& result) {
  check_lengths();
  set_result(result);
  outputs_.reserve(outputs_.size() + 4);
  for (const NamedTensor output :
       {NamedTensor{"out", result.out}, NamedTensor{"lse", result.lse}, NamedTensor{"stats", result.stats},
        NamedTensor{"residual", result.residual}}) {
    add_output(output);
  }
  check_.require_no_overlap(outputs_, inputs_);
  check_.run_kernel(&Kernels::attention, problem_);
}

void AttentionCall::run_backward(const AttentionResult& result, const AttentionGradients& gradients) {
  check_.require_true(!options_.block_table, "a paged call (one with block_table) has no gradient");
  check_.require_true(!problem_.k_scales, "a call with quantized {} and {} has no gradient", k_.name,
                      v_.name);
  check_lengths();
  check_.require_true(static_cast<bool>(result.stats), "stats from the forward pass is required");
  set_result(result);
  const auto add_gradient = [&](NamedTensor gradient, NamedTensor input) {
    check_.require_true(input.tensor && input.tensor.dtype != DType::kBool, "{} requires a float {}",
                        gradient.name, input.name);
    check_.require_like(gradient, input.tensor);
    add_output(gradient);
  };
  check_.require_like({"dout", gradients.dout}, result.out);
  if (gradients.dlse)
    check_.require_tensor({"dlse", gradients.dlse}, DType::kFloat32, get_lse_shape(q_.tensor));
  add_gradient({"dq", gradients.dq}, q_);
  add_gradient({"dk", gradients.dk}, k_);
  add_gradient({"dv", gradients.dv}, v_);
  if (gradients.dsinks) add_gradient({"dsinks", gradients.dsinks}, {"sinks", options_.sinks});
  if (gradients.dbias) add_gradient({"dbias", gradients.dbias}, {"bias", options_.bias});
  for (const NamedTensor input : {NamedTensor{"out", result.out}, NamedTensor{"stats", result.stats},
                                  NamedTensor{"residual", result.residual},
                                  NamedTensor{"dout", gradients.dout}, NamedTensor{"dlse", gradients.dlse}}) {
    add_input(input);
  }
  check_.require_no_overlap(outputs_, inputs_);
  const GradientViews views{TokenView(gradients.dout), make_lse_view(gradients.dlse),
                            TokenView(gradients.dq),   TokenView(gradients.dk),
                            TokenView(gradients.dv),   View<1>(gradients.dsinks),
                            View<4>(gradients.dbias),  gradients.deterministic};
  check_.run_kernel(&Kernels::attention_backward, problem_, views);
}

}  // namespace treadle
