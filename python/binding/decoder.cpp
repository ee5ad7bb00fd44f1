// Bindings of the fused decoder and its operators. treadle/transformers/_decoder_layers.py describes a
// decoder as nested namespaces, with the field names of ops/decoder.h.

#include "ops/decoder.h"

#include <nanobind/stl/tuple.h>

#include "weight_arguments.h"

namespace treadle::binding {
namespace {

namespace nb = nanobind;

template <typename T = Tensor>
T read_field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

QuantizedTensor read_weight(nb::handle weight) {
  return make_quantized_tensor(read_field(weight, "data"), read_field(weight, "scales"),
                               read_field<std::remove_cvref_t<BlockShapeArg>>(weight, "block_shape"));
}

ActivationFormat read_activation_format(nb::handle object) {
  return ActivationFormat{read_field<uint8_t>(object, "activation_format")};
}

LinearWeights read_linear(nb::handle layer) {
  return {read_weight(layer.attr("weight")), read_field(layer, "bias"), read_activation_format(layer)};
}

RmsNorm read_norm(nb::handle norm) {
  if (norm.is_none()) return {};
  return {read_field(norm, "weight"), read_field<double>(norm, "epsilon")};
}

AttentionBlock read_attention(nb::handle block) {
  return {.input_norm = read_norm(block.attr("input_norm")),
          .q = read_linear(block.attr("q")),
          .k = read_linear(block.attr("k")),
          .v = read_linear(block.attr("v")),
          .out = read_linear(block.attr("out")),
          .q_norm = read_norm(block.attr("q_norm")),
          .k_norm = read_norm(block.attr("k_norm")),
          .head_dim = read_field<int64_t>(block, "head_dim"),
          .scale = read_field<double>(block, "scale"),
          .sinks = read_field(block, "sinks"),
          .window_left = read_field<std::optional<int64_t>>(block, "window_left"),
          .uses_rotary = read_field<bool>(block, "uses_rotary")};
}

std::variant<GatedMlp, RoutedExperts> read_mlp(nb::handle mlp) {
  const Activation activation{read_field<uint8_t>(mlp, "activation")};
  if (!nb::hasattr(mlp, "router")) {
    return GatedMlp{read_linear(mlp.attr("gate")), read_linear(mlp.attr("up")), read_linear(mlp.attr("down")),
                    activation};
  }
  return RoutedExperts{
      .router = read_linear(mlp.attr("router")),
      .slot_count = read_field<int64_t>(mlp, "slot_count"),
      .normalizes_selected = read_field<bool>(mlp, "normalizes_selected"),
      .experts = {read_weight(mlp.attr("gate_up_weight")), read_weight(mlp.attr("down_weight")),
                  read_field(mlp, "gate_up_bias"), read_field(mlp, "down_bias")},
      .options = {activation, read_field<std::optional<double>>(mlp, "limit"),
                  read_field<std::optional<double>>(mlp, "alpha"),
                  read_field<std::optional<bool>>(mlp, "interleaved"), read_activation_format(mlp)}};
}

// The result borrows its tensors: the caller must keep their storage alive and unmoved.
void construct_decoder(Decoder* decoder, const nb::list& layers, nb::handle final_norm, TensorArg zero) {
  Decoder result{.final_norm = read_norm(final_norm), .zero = zero};
  for (const nb::handle layer : layers) {
    result.layers.push_back({read_attention(layer.attr("attention")), read_norm(layer.attr("mlp_norm")),
                             read_mlp(layer.attr("mlp"))});
  }
  std::construct_at(decoder, std::move(result));
}

// Each of `caches` is ((k, v, k_scales, v_scales), begin, end).
void run_on_caches(const Decoder& decoder, TensorArg out, TensorArg workspace, TensorArg x, TensorArg cos,
                   TensorArg sin, TensorArg key_mask, const nb::list& caches) {
  std::vector<LayerCache> layer_caches;
  layer_caches.reserve(caches.size());
  for (const nb::handle cache : caches) {
    const auto [tensors, begin, end] = nb::cast<std::tuple<std::array<Tensor, 4>, int64_t, int64_t>>(cache);
    layer_caches.push_back({tensors[0], tensors[1], tensors[2], tensors[3], begin, end});
  }
  const nb::gil_scoped_release release;
  run_decoder(decoder, {x, cos, sin, key_mask, layer_caches, workspace}, out);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  nb::class_<Decoder>(module, "Decoder")
      .def("__init__", construct_decoder)
      .def("count_workspace_bytes", count_workspace_bytes)
      .def("run", run_on_caches, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg());
  define_kernel(module, "apply_rms_norm",
                [](TensorArg out, TensorArg sum, TensorArg x, TensorArg addend, TensorArg weight,
                   double epsilon) { apply_rms_norm(x, {weight, epsilon}, out, {addend, sum}); });
  define_kernel(module, "apply_gated_activation",
                [](TensorArg out, TensorArg gate, TensorArg up, uint8_t activation) {
                  apply_gated_activation(gate, up, out, Activation{activation});
                });
  define_kernel(module, "select_experts",
                [](TensorArg indices, TensorArg weights, TensorArg logits, bool normalizes) {
                  select_experts(logits, {indices, weights}, normalizes);
                });
}

}  // namespace treadle::binding
