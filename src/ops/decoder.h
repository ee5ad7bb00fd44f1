// Inference through a whole stack of pre-norm decoder layers, composed from the other operators. It is
// internal: treadle.transformers calls it, so that no Python runs between the kernels.
#pragma once

#include <variant>
#include <vector>

#include "ops/decoder_operators.h"

namespace treadle {

struct LinearWeights {
  QuantizedTensor weight;
  Tensor bias;
  ActivationFormat activation_format = ActivationFormat::kExact;  // the same for layers with one input
};

struct AttentionBlock {
  RmsNorm input_norm;
  LinearWeights q, k, v, out;
  RmsNorm q_norm, k_norm;  // of each head, if they have a weight
  int64_t head_dim = 0;
  double scale = 1;
  Tensor sinks;
  std::optional<int64_t> window_left;
  bool uses_rotary = true;
};

struct GatedMlp {
  LinearWeights gate, up, down;
  Activation activation = Activation::kSwiGlu;
};

struct RoutedExperts {
  LinearWeights router;
  int64_t slot_count = 0;  // experts per token
  bool normalizes_selected = true;
  Experts experts;
  MoeOptions options;
};

struct DecoderLayer {
  AttentionBlock attention;
  RmsNorm mlp_norm;
  std::variant<GatedMlp, RoutedExperts> mlp;
};

struct Decoder {
  std::vector<DecoderLayer> layers;
  RmsNorm final_norm;
  Tensor zero;  // int32 (1), with the value 0
};

// One layer's KV cache, (B, capacity, Hkv, D), with the scales of AttentionOptions if it is quantized. The
// visible tokens are in slots [begin, end), and the new ones are written after them.
struct LayerCache {
  Tensor k, v, k_scales, v_scales;
  int64_t begin = 0;
  int64_t end = 0;
};

struct DecoderInputs {
  Tensor x;  // float (B, S, H): the embeddings of the new tokens
  // Float (B or 1, S, D / 2 or D), contiguous: each token's rotary table. The first D / 2 columns are read.
  Tensor cos, sin;
  Tensor key_mask;                     // optional, bool (B, L): its last column is that of the last new token
  std::span<const LayerCache> caches;  // one for each layer, or none
  Tensor workspace;                    // uint8 (count_workspace_bytes(...)), contiguous
};

// Returns the workspace size for `token_count` = B * S tokens of any float dtype with `element_bytes`.
int64_t count_workspace_bytes(const Decoder& decoder, int64_t token_count, int64_t element_bytes);

// Writes the final hidden states of the last n tokens to `out`, (B, n, H) in the dtype of x. The last layer
// computes only the keys and values of the other tokens. Each operator validates its own arguments, so an
// error may leave `out`, the workspace and the slots after `end` partly written.
void run_decoder(const Decoder& decoder, const DecoderInputs& inputs, const Tensor& out);

}  // namespace treadle
