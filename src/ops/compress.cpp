#include "ops/quantized_cache.h"

namespace treadle::nsa {
namespace {

CompressProblem make_base_problem(const Check& check, NamedTensor x, const Tensor& weight,
                                  const Config& config, const Sequences& tokens) {
  validate(config);
  check.require_head_dim(x);
  if (weight) check.require_float({"weight", weight}, {config.compress_block, x.tensor.size(-2)});
  return {.config = config, .x = TokenView(x.tensor), .tokens = tokens, .weight = View<2>(weight)};
}

// Returns the problem over all entries of all sequences. `y` is the output, or its gradient.
CompressProblem make_full_sequence_problem(const Check& check, const Tensor& x, const Tensor& weight,
                                           const Config& config, NamedTensor y, const Tensor& cu_seqlens) {
  check.require_float({"x", x});
  CompressProblem problem = make_base_problem(check, {"x", x}, weight, config,
                                              check.validate_sequences({"x", x}, {"cu_seqlens", cu_seqlens}));
  const Sequences& tokens = problem.tokens;
  check.require_tensor(y, x.dtype,
                       Shape(x).replace_size(-3, cu_seqlens ? tokens.tokens / config.compress_stride
                                                            : config.entries(tokens.tokens)));
  problem.y = TokenView(y.tensor);
  problem.entries = {.count = tokens.count, .tokens = problem.y.shape[1]};
  return problem;
}

void check_appended_tokens(const Check& check, const CompressProblem& problem, int64_t batch) {
  const nsa::Config& config = problem.config;
  const Interval appended{problem.start.get_row().get_integer(batch),
                          problem.lengths.get_row().get_integer(batch)};
  check.require_true(appended.begin <= appended.end,
                     "start[{}] is {}, but must not exceed seqlens[{}], which is {}", batch, appended.begin,
                     batch, appended.end);
  const Interval entries = problem.get_entry_range(batch);
  if (entries.empty()) return;
  check.require_true(entries.end <= problem.entries.tokens,
                     "seqlens[{}] is {}, which requires {} entries, but cache_cmp has a capacity of {}",
                     batch, appended.end, entries.end, problem.entries.tokens);
  const Interval tokens{entries.begin * config.compress_stride,
                        (entries.end - 1) * config.compress_stride + config.compress_block};
  check.require_pages_in_pool("block_table", problem.tokens, batch, tokens);
  check.require_pages_in_pool("block_table_cmp", problem.entries, batch, entries);
}

}  // namespace

void compress(const Tensor& x, const Tensor& weight, const Config& config, const Tensor& y,
              const Tensor& cu_seqlens, const Tensor& cu_seqlens_y) {
  const Check check("compress");
  CompressProblem problem = make_full_sequence_problem(check, x, weight, config, {"y", y}, cu_seqlens);
  if (cu_seqlens) check.require_like({"cu_seqlens_y", cu_seqlens_y}, cu_seqlens);
  check.require_true(cu_seqlens || !cu_seqlens_y, "cu_seqlens_y requires cu_seqlens");
  check.require_no_overlap({{"y", y}, {"cu_seqlens_y", cu_seqlens_y}},
                           {{"x", x}, {"weight", weight}, {"cu_seqlens", cu_seqlens}});
  problem.entry_offsets = View<1>(cu_seqlens_y);
  check.run_kernel(&Kernels::compress, problem);
}

void compress_backward(const Tensor& x, const Tensor& weight, const Config& config, const Tensor& dy,
                       const Tensor& dx, const Tensor& dweight, const Tensor& cu_seqlens) {
  const Check check("compress_backward");
  CompressProblem problem = make_full_sequence_problem(check, x, weight, config, {"dy", dy}, cu_seqlens);
  check.require_like({"dx", dx}, x);
  check.require_true(weight || !dweight, "dweight requires weight");
  if (dweight) check.require_like({"dweight", dweight}, weight);
  check.require_no_overlap({{"dx", dx}, {"dweight", dweight}},
                           {{"x", x}, {"weight", weight}, {"dy", dy}, {"cu_seqlens", cu_seqlens}});
  problem.dx = TokenView(dx);
  problem.dweight = View<2>(dweight);
  check.run_kernel(&Kernels::compress_backward, problem);
}

void append_compressed(const Tensor& cache_cmp, const Tensor& cache, const Tensor& weight,
                       const Config& config, const AppendOptions& options) {
  const Check check("append_compressed");
  const auto validate_cache = [&](NamedTensor elements, NamedTensor scales) {
    if (scales.tensor) return validate_cache_scales(check, elements, scales);
    check.require_float(elements);
    return TokenView();
  };
  const TokenView x_scales = validate_cache({"cache", cache}, {"cache_scales", options.cache_scales});
  const TokenView y_scales =
      validate_cache({"cache_cmp", cache_cmp}, {"cache_cmp_scales", options.cache_cmp_scales});
  if (!x_scales && !y_scales) check.require_dtype({"cache_cmp", cache_cmp}, {cache.dtype});
  check.require_integer({"seqlens", options.seqlens}, {kAny});
  const int64_t count = options.seqlens.size(0);
  CompressProblem problem = make_base_problem(
      check, {"cache", cache}, weight, config,
      check.validate_cache_sequences({"cache", cache}, {"block_table", options.block_table}, count));
  problem.entries = check.validate_cache_sequences({"cache_cmp", cache_cmp},
                                                   {"block_table_cmp", options.block_table_cmp}, count);
  check.require_shape({"cache_cmp", cache_cmp}, {kAny, kAny, cache.size(2), cache.size(3)});
  problem.y = TokenView(cache_cmp);
  problem.x_scales = x_scales;
  problem.y_scales = y_scales;
  problem.start = check.validate_lengths({"start", options.start}, problem.tokens);
  problem.lengths = check.validate_lengths({"seqlens", options.seqlens}, problem.tokens);
  for (int64_t batch = 0; check.can_read_values() && batch < count; ++batch)
    check_appended_tokens(check, problem, batch);
  check.require_no_overlap({{"cache_cmp", cache_cmp}, {"cache_cmp_scales", options.cache_cmp_scales}},
                           {{"cache", cache},
                            {"cache_scales", options.cache_scales},
                            {"weight", weight},
                            {"start", options.start},
                            {"seqlens", options.seqlens},
                            {"block_table", options.block_table},
                            {"block_table_cmp", options.block_table_cmp}});
  check.require_distinct_slots("block_table_cmp", problem.entries,
                               [&](int64_t batch) { return problem.get_entry_range(batch); });
  check.run_kernel(&Kernels::compress, problem);
}

}  // namespace treadle::nsa
