#include "ops/decoder.h"

#include "ops/check.h"
#include "treadle/attention.h"
#include "treadle/rotary.h"

namespace treadle {
namespace {

constexpr int64_t kAlignment = 256;     // bytes, of each tensor in the workspace
constexpr int64_t kMaxLiveTensors = 7;  // the three of DecoderPass, and q, k, v and the attention output

// Returns indices [begin, end) of `axis`. An absent tensor stays absent.
Tensor slice_axis(Tensor tensor, int axis, int64_t begin, int64_t end) {
  if (!tensor) return tensor;
  tensor.data = static_cast<std::byte*>(tensor.data) + begin * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = end - begin;
  return tensor;
}

Tensor slice_last_tokens(const Tensor& tensor, int64_t count) {
  return slice_axis(tensor, 1, tensor.shape[1] - count, tensor.shape[1]);
}

// Returns a contiguous view of `shape` that begins at the data of `tensor`.
Tensor view_as(Tensor tensor, std::initializer_list<int64_t> shape) {
  const Tensor layout(nullptr, tensor.dtype, shape);
  tensor.rank = layout.rank;
  tensor.shape = layout.shape;
  tensor.strides = layout.strides;
  return tensor;
}

int64_t get_output_width(const LinearWeights& weights) { return weights.weight.data.size(0); }

void apply_linear(const Tensor& x, const LinearWeights& weights, const Tensor& out) {
  linear(x, weights.weight, weights.bias, out, weights.activation_format);
}

// A bump allocator. A copy allocates after the original, which therefore reuses the copy's memory.
class Workspace {
 public:
  explicit Workspace(const Tensor& bytes) : free_bytes_(bytes) {}

  Tensor allocate_matrix(DType dtype, int64_t row_count, int64_t column_count) {
    const auto padding = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(free_bytes_.data) % kAlignment);
    const int64_t end = padding + row_count * column_count * size_of(dtype);
    if (end > free_bytes_.size(0)) throw std::invalid_argument("run_decoder: workspace is too small");
    Tensor matrix = view_as(slice_axis(free_bytes_, 0, padding, end), {row_count, column_count});
    matrix.dtype = dtype;
    free_bytes_ = slice_axis(free_bytes_, 0, end, free_bytes_.size(0));
    return matrix;
  }

 private:
  Tensor free_bytes_;
};

// The state of one call. A block reads `normalized_` and writes `branch_`, which the next norm adds to the
// residual stream. Both hold the last `length_` tokens of each sequence.
class DecoderPass {
 public:
  DecoderPass(const Decoder& decoder, const DecoderInputs& inputs)
      : decoder_(decoder),
        inputs_(inputs),
        batch_(inputs.x.size(0)),
        length_(inputs.x.size(1)),
        width_(inputs.x.size(2)),
        workspace_(inputs.workspace),
        residual_(inputs.x),
        residual_buffer_(view_tokens(allocate_rows(workspace_, width_))),
        normalized_(allocate_rows(workspace_, width_)),
        branch_(allocate_rows(workspace_, width_)) {}

  void run_layers(const Tensor& out) {
    apply_rms_norm(inputs_.x, decoder_.layers[0].attention.input_norm, view_tokens(normalized_));
    for (size_t index = 0; index < decoder_.layers.size(); ++index) {
      const DecoderLayer& layer = decoder_.layers[index];
      const bool is_last = index + 1 == decoder_.layers.size();
      run_attention(layer.attention, inputs_.caches.empty() ? nullptr : &inputs_.caches[index],
                    is_last ? out.size(1) : length_);
      add_and_normalize(layer.mlp_norm, view_tokens(normalized_));
      std::visit([&](const auto& mlp) { run_mlp(mlp); }, layer.mlp);
      is_last ? add_and_normalize(decoder_.final_norm, out)
              : add_and_normalize(decoder_.layers[index + 1].attention.input_norm, view_tokens(normalized_));
    }
  }

 private:
  Tensor allocate_rows(Workspace& workspace, int64_t width) const {
    return workspace.allocate_matrix(inputs_.x.dtype, batch_ * length_, width);
  }
  Tensor view_tokens(const Tensor& rows) const { return view_as(rows, {batch_, length_, rows.size(1)}); }
  Tensor view_heads(const Tensor& rows, int64_t head_dim) const {
    return view_as(rows, {batch_, rows.size(0) / batch_, rows.size(1) / head_dim, head_dim});
  }

  void add_and_normalize(const RmsNorm& norm, const Tensor& out) {
    const Tensor sum = slice_last_tokens(residual_buffer_, length_);
    apply_rms_norm(slice_last_tokens(residual_, length_), norm, out, {view_tokens(branch_), sum});
    residual_ = sum;
  }

  // Applies the per-head norm and the rotary embedding to queries or keys, in place. `heads` has all tokens,
  // or the last ones of a single sequence.
  void transform_heads(const AttentionBlock& block, const RmsNorm& norm, const Tensor& heads) const {
    const int64_t length = heads.size(1);
    const Tensor packed = view_as(heads, {batch_ * length, heads.size(2), block.head_dim});
    if (norm.weight) apply_rms_norm(packed, norm, packed);
    if (!block.uses_rotary) return;
    const auto view_table = [&](const Tensor& table) {
      const Tensor rows = view_as(slice_last_tokens(table, length), {table.size(0) * length, table.size(2)});
      return slice_axis(rows, 1, 0, block.head_dim / 2);
    };
    const Tensor& rotated = inputs_.cos.size(0) == 1 ? heads : packed;
    rotary(rotated, view_table(inputs_.cos), view_table(inputs_.sin), rotated);
  }

  // Appends `k` and `v` to `cache`, and returns its visible tokens, the new ones included.
  LayerCache append_tokens(const LayerCache& cache, const Tensor& k, const Tensor& v) const {
    const auto slice_slots = [&](int64_t begin) {
      const auto slice = [&](const Tensor& tensor) {
        return slice_axis(tensor, 1, begin, cache.end + length_);
      };
      return LayerCache{slice(cache.k), slice(cache.v), slice(cache.k_scales), slice(cache.v_scales)};
    };
    Tensor start = decoder_.zero;
    start.shape[0] = batch_;
    start.strides[0] = 0;
    const LayerCache slots = slice_slots(cache.end);
    append_kv(slots.k, slots.v, k, v,
              {.start = start, .k_scales = slots.k_scales, .v_scales = slots.v_scales});
    return slice_slots(cache.begin);
  }

  // Attends with the last `query_count` tokens, and drops the others from the pass.
  void run_attention(const AttentionBlock& block, const LayerCache* cache, int64_t query_count) {
    Workspace workspace = workspace_;
    const auto make_layer = [&](const LinearWeights& weights) {
      return LinearLayer{weights.weight, weights.bias, allocate_rows(workspace, get_output_width(weights))};
    };
    std::array projections = {make_layer(block.q), make_layer(block.k), make_layer(block.v)};
    const bool skips_queries = batch_ == 1 && query_count < length_;
    linear(normalized_, std::span(projections).subspan(skips_queries ? 1 : 0), block.q.activation_format);
    if (skips_queries) {
      projections[0].out.shape[0] = query_count;
      apply_linear(slice_axis(normalized_, 0, length_ - query_count, length_), block.q, projections[0].out);
    }
    const Tensor q = view_heads(projections[0].out, block.head_dim);
    LayerCache keys{view_heads(projections[1].out, block.head_dim),
                    view_heads(projections[2].out, block.head_dim)};
    transform_heads(block, block.q_norm, q);
    transform_heads(block, block.k_norm, keys.k);
    if (cache != nullptr) keys = append_tokens(*cache, keys.k, keys.v);

    length_ = query_count;
    normalized_.shape[0] = branch_.shape[0] = batch_ * length_;
    const Tensor attended = allocate_rows(workspace, get_output_width(block.q));
    attention(slice_last_tokens(q, length_), keys.k, keys.v, {.out = view_heads(attended, block.head_dim)},
              {.scale = block.scale,
               .causal = true,
               .window_left = block.window_left,
               .sinks = block.sinks,
               .key_mask = slice_last_tokens(inputs_.key_mask, keys.k.size(1)),
               .k_scales = keys.k_scales,
               .v_scales = keys.v_scales});
    apply_linear(attended, block.out, branch_);
  }

  void run_mlp(const GatedMlp& mlp) const {
    Workspace workspace = workspace_;
    const Tensor gate = allocate_rows(workspace, get_output_width(mlp.gate));
    const Tensor up = allocate_rows(workspace, get_output_width(mlp.gate));
    const std::array projections = {LinearLayer{mlp.gate.weight, mlp.gate.bias, gate},
                                    LinearLayer{mlp.up.weight, mlp.up.bias, up}};
    linear(normalized_, projections, mlp.gate.activation_format);
    apply_gated_activation(gate, up, gate, mlp.activation);
    apply_linear(gate, mlp.down, branch_);
  }

  void run_mlp(const RoutedExperts& moe) const {
    Workspace workspace = workspace_;
    const int64_t token_count = batch_ * length_;
    const Tensor logits =
        workspace.allocate_matrix(DType::kFloat32, token_count, get_output_width(moe.router));
    const Routing routing{workspace.allocate_matrix(DType::kInt32, token_count, moe.slot_count),
                          workspace.allocate_matrix(DType::kFloat32, token_count, moe.slot_count)};
    apply_linear(normalized_, moe.router, logits);
    select_experts(logits, routing, moe.normalizes_selected);
    apply_moe(normalized_, routing, moe.experts, branch_, moe.options);
  }

  const Decoder& decoder_;
  const DecoderInputs& inputs_;
  int64_t batch_, length_, width_;
  Workspace workspace_;
  Tensor residual_;  // (B, length_ or more, H): x, and after the first block a part of residual_buffer_
  Tensor residual_buffer_;
  Tensor normalized_, branch_;  // (B * length_, H)
};

// Checks what the views of DecoderPass rely on. The operators check the rest.
void validate_layer(const Check& check, const DecoderLayer& layer, const DecoderInputs& inputs) {
  const AttentionBlock& block = layer.attention;
  for (const LinearWeights* weights : {&block.q, &block.k, &block.v}) {
    check.require_true(block.head_dim > 0 && get_output_width(*weights) % block.head_dim == 0,
                       "head_dim is {}, but must divide a projection's width of {}", block.head_dim,
                       get_output_width(*weights));
  }
  const int64_t table_width = inputs.cos.size(2);
  check.require_true(!block.uses_rotary || table_width == block.head_dim || 2 * table_width == block.head_dim,
                     "cos must have head_dim = {} columns or half as many, but has {}", block.head_dim,
                     table_width);
}

void validate_cache(const Check& check, const LayerCache& cache, const DecoderInputs& inputs) {
  const int64_t end = cache.end + inputs.x.size(1);
  check.require_true(cache.begin >= 0 && cache.begin <= cache.end,
                     "a cache's slots must not be from {} to {}", cache.begin, cache.end);
  for (const Tensor* tensor : {&cache.k, &cache.v, &cache.k_scales, &cache.v_scales}) {
    if (*tensor && (tensor->rank != 4 || tensor->size(1) < end || tensor->data == nullptr))
      check.throw_error("a cache must have storage for {} slots, but has shape {}", end, Shape(*tensor));
  }
  check.require_true(!inputs.key_mask || inputs.key_mask.size(1) >= end - cache.begin,
                     "key_mask must cover {} keys, but covers {}", end - cache.begin,
                     inputs.key_mask.shape[1]);
}

void require_contiguous(const Check& check, NamedTensor argument) {
  const Tensor& tensor = argument.tensor;
  int64_t expected = 1;
  for (int axis = tensor.rank - 1; axis >= 0; expected *= tensor.size(axis--)) {
    check.require_true(tensor.size(axis) == 1 || tensor.stride(axis) == expected,
                       "{} must be contiguous, but axis {} has stride {}", argument.name, axis,
                       tensor.stride(axis));
  }
}

}  // namespace

int64_t count_workspace_bytes(const Decoder& decoder, int64_t token_count, int64_t element_bytes) {
  int64_t block_bytes = 0;  // per token
  for (const auto& [block, mlp_norm, mlp] : decoder.layers) {
    const auto* moe = std::get_if<RoutedExperts>(&mlp);
    block_bytes = std::max(
        {block_bytes,
         (2 * get_output_width(block.q) + get_output_width(block.k) + get_output_width(block.v)) *
             element_bytes,
         moe != nullptr ? (get_output_width(moe->router) + 2 * moe->slot_count) * size_of(DType::kFloat32)
                        : 2 * get_output_width(std::get<GatedMlp>(mlp).gate) * element_bytes});
  }
  const int64_t stream_bytes = 3 * decoder.final_norm.weight.elements() * element_bytes;
  return token_count * (stream_bytes + block_bytes) + kMaxLiveTensors * kAlignment;
}

void run_decoder(const Decoder& decoder, const DecoderInputs& inputs, const Tensor& out) {
  const Check check("run_decoder");
  const Tensor& x = inputs.x;
  check.require_float({"x", x}, {kAny, kAny, decoder.final_norm.weight.elements()});
  check.require_tensor({"out", out}, x.dtype, {x.size(0), kAny, x.size(2)});
  check.require_true(x.size(0) > 0, "x must have a sequence, but has shape {}", Shape(x));
  check.require_true(out.size(1) <= x.size(1), "out must have at most the {} tokens of x, but has {}",
                     x.size(1), out.size(1));
  check.require_float({"cos", inputs.cos});
  check.require_shape({"cos", inputs.cos}, {x.size(0), x.size(1), kAny}, {1, x.size(1), kAny});
  check.require_like({"sin", inputs.sin}, inputs.cos);
  check.require_tensor({"zero", decoder.zero}, DType::kInt32, {1});
  check.require_tensor({"workspace", inputs.workspace}, DType::kUInt8, {kAny});
  for (const NamedTensor& argument :
       {NamedTensor{"cos", inputs.cos}, {"sin", inputs.sin}, {"workspace", inputs.workspace}})
    require_contiguous(check, argument);
  if (inputs.key_mask)
    check.require_tensor({"key_mask", inputs.key_mask}, DType::kBool,
                         {x.size(0), inputs.caches.empty() ? x.size(1) : kAny});
  check.require_true(!decoder.layers.empty(), "the decoder must have a layer, but has none");
  check.require_true(inputs.caches.empty() || inputs.caches.size() == decoder.layers.size(),
                     "caches must have {} layers, but has {}", decoder.layers.size(), inputs.caches.size());
  for (const DecoderLayer& layer : decoder.layers) validate_layer(check, layer, inputs);
  for (const LayerCache& cache : inputs.caches) validate_cache(check, cache, inputs);
  DecoderPass(decoder, inputs).run_layers(out);
}

}  // namespace treadle
