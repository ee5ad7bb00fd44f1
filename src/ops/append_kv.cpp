#include "ops/quantized_cache.h"
#include "treadle/attention.h"

namespace treadle {

void append_kv(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
               const AppendOptions& options) {
  const Check check("append_kv");
  TokenView k_scales;
  TokenView v_scales;
  if (validate_quantized_pair(check, {"k_cache", k_cache}, options.k_scales, {"v_cache", v_cache},
                              options.v_scales)) {
    k_scales = validate_cache_scales(check, {"k_cache", k_cache}, {"k_scales", options.k_scales});
    v_scales = validate_cache_scales(check, {"v_cache", v_cache}, {"v_scales", options.v_scales});
    check.require_float({"k", k});
  } else {
    check.require_float({"k_cache", k_cache});
    check.require_dtype({"k", k}, {k_cache.dtype});
  }
  const Sequences appended = check.validate_sequences({"k", k}, {"cu_seqlens", options.cu_seqlens});
  const Sequences cached = check.validate_cache_sequences(
      {"k_cache", k_cache}, {"block_table", options.block_table}, appended.count);
  check.require_tensor({"v_cache", v_cache}, k_cache.dtype, Shape(k_cache).replace_size(-1, kAny));
  check.require_shape({"k", k}, Shape(k).replace_size(-2, k_cache.size(2)).replace_size(-1, k_cache.size(3)));
  check.require_tensor({"v", v}, k.dtype, Shape(k).replace_size(-1, v_cache.size(3)));
  const View<1> start = check.validate_lengths({"start", options.start}, cached);
  const auto get_written_range = [&](int64_t batch) {
    return Interval{start.get_row().get_integer(batch),
                    start.get_row().get_integer(batch) + appended[batch].length};
  };
  for (int64_t batch = 0; check.can_read_values() && batch < appended.count; ++batch) {
    const Interval tokens = get_written_range(batch);
    check.require_true(tokens.end <= cached.tokens,
                       "start[{}] is {}, so {} new tokens would exceed the cache capacity of {} tokens",
                       batch, tokens.begin, tokens.size(), cached.tokens);
    check.require_pages_in_pool("block_table", cached, batch, tokens);
  }
  check.require_distinct_slots("block_table", cached, get_written_range);
  check.require_no_overlap({{"k_cache", k_cache},
                            {"v_cache", v_cache},
                            {"k_scales", options.k_scales},
                            {"v_scales", options.v_scales}},
                           {{"k", k},
                            {"v", v},
                            {"start", options.start},
                            {"block_table", options.block_table},
                            {"cu_seqlens", options.cu_seqlens}});
  check.run_kernel(&Kernels::append_kv,
                   AppendProblem{TokenView(k_cache), TokenView(v_cache), TokenView(k), TokenView(v), cached,
                                 appended, start, k_scales, v_scales});
}

}  // namespace treadle
