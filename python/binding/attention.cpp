#include "treadle/attention.h"

#include <nanobind/stl/string_view.h>

#include <format>

#include "attention_arguments.h"
#include "binding.h"

namespace treadle::binding {
namespace {

void run_forward(TensorArg out, TensorArg lse, TensorArg stats, TensorArg residual,
                 const AttentionArguments& arguments) {
  const auto& [q, k, v, selection, options] = arguments;
  const AttentionResult result{out, lse, stats, residual};
  if (selection.block_indices) return sparse_attention(q, k, v, selection, result, options);
  attention(q, k, v, result, options);
}

void run_backward(bool deterministic, TensorArg dq, TensorArg dk, TensorArg dv, TensorArg dsinks,
                  TensorArg dbias, TensorArg dout, TensorArg dlse, TensorArg out, TensorArg stats,
                  TensorArg residual, const AttentionArguments& arguments) {
  const auto& [q, k, v, selection, options] = arguments;
  const AttentionResult result{out, {}, stats, residual};
  const AttentionGradients gradients{dout, dlse, dq, dk, dv, dsinks, dbias, deterministic};
  if (selection.block_indices)
    return sparse_attention_backward(q, k, v, selection, result, gradients, options);
  attention_backward(q, k, v, result, gradients, options);
}

std::vector<std::string_view> get_argument_names() {
  std::vector<std::string_view> names;
  AttentionArguments().visit_fields(
      [&](const char* name, const auto& /*member*/) { names.emplace_back(name); });
  return names;
}

using TensorList = const std::vector<Tensor>&;

std::vector<AttentionPart> zip_parts(TensorList outs, TensorList lses) {
  if (outs.size() != lses.size()) {
    throw std::invalid_argument(
        std::format("merge_attention: lses must have one entry for each of the {} outs, but has {}",
                    outs.size(), lses.size()));
  }
  std::vector<AttentionPart> parts(outs.size());
  for (size_t i = 0; i < outs.size(); ++i) parts[i] = {outs[i], lses[i]};
  return parts;
}

}  // namespace

void bind_attention(nanobind::module_& module) {
  module.def("get_attention_argument_names", get_argument_names);
  define_kernel(module, "attention", &run_forward);
  define_kernel(module, "attention_backward", &run_backward);
  define_kernel(module, "validate_attention", [](const AttentionArguments& arguments) {
    validate_attention(arguments.q, arguments.k, arguments.v, arguments.options);
  });
  define_kernel(module, "merge_attention",
                [](TensorArg out, TensorArg lse, TensorList outs, TensorList lses) {
                  merge_attention(zip_parts(outs, lses), {out, lse});
                });
  define_kernel(module, "merge_attention_backward",
                [](TensorList douts, TensorList dlses, TensorArg dout, TensorArg dlse, TensorList outs,
                   TensorList lses) {
                  merge_attention_backward(zip_parts(outs, lses), {dout, dlse}, zip_parts(douts, dlses));
                });
  define_kernel(module, "append_kv",
                [](TensorArg k_cache, TensorArg v_cache, TensorArg k, TensorArg v, TensorArg start,
                   TensorArg block_table, TensorArg cu_seqlens, TensorArg k_scales, TensorArg v_scales) {
                  append_kv(k_cache, v_cache, k, v, {start, block_table, cu_seqlens, k_scales, v_scales});
                });
}

}  // namespace treadle::binding
