#include "treadle/nsa.h"

#include "binding.h"

namespace treadle::binding {
namespace {

// The fields of nsa::Config in declaration order, as returned by Python's `pack_config`.
using PackedConfig = const std::array<int64_t, 8>&;

nsa::Config unpack_config(PackedConfig fields) {
  return {fields[0], fields[1], fields[2], fields[3],
          fields[4], fields[5], fields[6], fields[7] == 0 ? nsa::Alignment::kOverlap : nsa::Alignment::kCann};
}

}  // namespace

void bind_nsa(nanobind::module_& module) {
  define_kernel(module, "validate_config", [](PackedConfig config) { nsa::validate(unpack_config(config)); });
  define_kernel(module, "compress",
                [](TensorArg y, TensorArg cu_seqlens_y, TensorArg x, TensorArg weight, TensorArg cu_seqlens,
                   PackedConfig config) {
                  nsa::compress(x, weight, unpack_config(config), y, cu_seqlens, cu_seqlens_y);
                });
  define_kernel(module, "compress_backward",
                [](TensorArg dx, TensorArg dweight, TensorArg dy, TensorArg x, TensorArg weight,
                   TensorArg cu_seqlens, PackedConfig config) {
                  nsa::compress_backward(x, weight, unpack_config(config), dy, dx, dweight, cu_seqlens);
                });
  define_kernel(module, "append_compressed",
                [](TensorArg cache_cmp, TensorArg cache, TensorArg weight, TensorArg start, TensorArg seqlens,
                   TensorArg block_table, TensorArg block_table_cmp, TensorArg cache_scales,
                   TensorArg cache_cmp_scales, PackedConfig config) {
                  nsa::append_compressed(
                      cache_cmp, cache, weight, unpack_config(config),
                      {start, seqlens, block_table, block_table_cmp, cache_scales, cache_cmp_scales});
                });
  define_kernel(module, "compressed_attention",
                [](TensorArg out, TensorArg block_indices, TensorArg scores, TensorArg stats,
                   TensorArg residual, TensorArg q, TensorArg k, TensorArg v, TensorArg seqlens,
                   TensorArg cu_seqlens_q, TensorArg cu_seqlens_k, TensorArg block_table, TensorArg k_scales,
                   TensorArg v_scales, PackedConfig config, std::optional<double> scale) {
                  nsa::compressed_attention(
                      q, k, v, unpack_config(config), {out, {}, stats, residual}, {block_indices, scores},
                      {scale, seqlens, cu_seqlens_q, cu_seqlens_k, block_table, k_scales, v_scales});
                });
  define_kernel(module, "compressed_attention_backward",
                [](bool deterministic, TensorArg dq, TensorArg dk, TensorArg dv, TensorArg dout,
                   TensorArg out, TensorArg stats, TensorArg residual, TensorArg q, TensorArg k, TensorArg v,
                   TensorArg seqlens, TensorArg cu_seqlens_q, TensorArg cu_seqlens_k, TensorArg block_table,
                   TensorArg k_scales, TensorArg v_scales, PackedConfig config, std::optional<double> scale) {
                  nsa::compressed_attention_backward(
                      q, k, v, unpack_config(config), {out, {}, stats, residual},
                      {dout, {}, dq, dk, dv, {}, {}, deterministic},
                      {scale, seqlens, cu_seqlens_q, cu_seqlens_k, block_table, k_scales, v_scales});
                });
  define_kernel(module, "gated_sum",
                [](TensorArg out, TensorArg compressed, TensorArg selected, TensorArg local,
                   TensorArg gates) { nsa::gated_sum({compressed, selected, local}, gates, out); });
  define_kernel(
      module, "gated_sum_backward",
      [](TensorArg dcompressed, TensorArg dselected, TensorArg dlocal, TensorArg dgates, TensorArg dout,
         TensorArg compressed, TensorArg selected, TensorArg local, TensorArg gates) {
        nsa::gated_sum_backward({compressed, selected, local}, gates, dout, {dcompressed, dselected, dlocal},
                                dgates);
      });
}

}  // namespace treadle::binding
