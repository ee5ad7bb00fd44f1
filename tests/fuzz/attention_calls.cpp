#include "calls.h"
#include "nsa_config.h"
#include "sequence_layout.h"

namespace treadle::fuzz {
namespace {

// The tensors that dense, sparse and compressed attention share.
struct Operands {
  ArgumentGenerator& generator;
  bool is_backward = generator.draw_one_in(2);
  DType dtype = generator.draw_float_dtype();
  int64_t sequence_count = generator.draw_size(3);
  int64_t kv_head_count = generator.draw_size(2);
  int64_t head_count = kv_head_count * generator.draw_positive_size(2, 20);
  int64_t dim = generator.draw_positive_size(8, 40);
  int64_t value_dim = generator.draw_positive_size(8, 40);
  SequenceLayout queries{generator, draw_dense_or(generator, LayoutKind::kPacked), sequence_count,
                         generator.draw_size(9, 80)};
  SequenceLayout keys{
      generator,
      static_cast<LayoutKind>(generator.draw_integer(0, is_backward && !generator.draw_one_in(32) ? 1 : 2)),
      sequence_count, generator.draw_size(20, generator.draw_one_in(4) ? 1200 : 300)};
  Tensor q = generator.make_input(dtype, queries.make_shape({head_count, dim}));
  DType cache_dtype = is_backward && !generator.draw_one_in(16) ? dtype : generator.draw_cache_dtype(dtype);
  Tensor k = generator.make_input(cache_dtype, keys.make_shape({kv_head_count, dim}));
  Tensor v = generator.make_input(cache_dtype, keys.make_shape({kv_head_count, value_dim}));
  Tensor k_scales = generator.make_cache_scales(cache_dtype, keys.make_shape({kv_head_count, 1}), false);
  Tensor v_scales = generator.make_cache_scales(cache_dtype, keys.make_shape({kv_head_count, 1}), false);

  AttentionResult make_result() const {
    const Sizes out = queries.make_shape({head_count, value_dim});
    Sizes stats = queries.make_lse_shape(head_count);
    stats.push_back(2);
    if (is_backward) {
      return {generator.make_input(dtype, out),
              {},
              generator.make_input(DType::kFloat32, stats),
              generator.make_optional_input(dtype, out)};
    }
    return {generator.make_output(dtype, out),
            generator.make_optional_output(DType::kFloat32, queries.make_lse_shape(head_count)),
            generator.make_optional_output(DType::kFloat32, stats),
            generator.make_optional_output(dtype, out)};
  }

  AttentionGradients make_gradients() const {
    return {generator.make_input(dtype, queries.make_shape({head_count, value_dim})),
            generator.make_optional_input(DType::kFloat32, queries.make_lse_shape(head_count)),
            generator.make_output(dtype, queries.make_shape({head_count, dim})),
            generator.make_output(dtype, keys.make_shape({kv_head_count, dim})),
            generator.make_output(dtype, keys.make_shape({kv_head_count, value_dim}))};
  }

  // Returns the options that sparse attention also supports. With sinks, it may set gradients.dsinks.
  AttentionOptions make_options(AttentionGradients& gradients) const {
    const auto sink_dtype = static_cast<DType>(generator.draw_integer(0, 3));
    AttentionOptions options{.scale = generator.mutate_real(0.5),
                             .causal = generator.draw_one_in(2),
                             .query_offset = generator.mutate_integer(0),
                             .sinks = generator.make_optional_input(sink_dtype, {head_count}),
                             .cu_seqlens_q = queries.offsets,
                             .cu_seqlens_k = keys.offsets,
                             .block_table = keys.table,
                             .k_scales = k_scales,
                             .v_scales = v_scales};
    if (generator.draw_one_in(3)) options.seqused_q = generator.make_indices(queries.draw_lengths(generator));
    if (keys.table || generator.draw_one_in(3))
      options.seqused_k = generator.make_indices(keys.draw_lengths(generator));
    if (options.sinks) gradients.dsinks = generator.make_optional_output(sink_dtype, {head_count});
    return options;
  }

  int64_t get_key_count() const { return sequence_count == 0 ? keys.leading.back() : keys.capacities[0]; }
};

void add_masks(const Operands& operands, AttentionOptions& options) {
  ArgumentGenerator& generator = operands.generator;
  const int64_t key_count = operands.get_key_count();
  if (generator.draw_one_in(3)) options.window_left = generator.mutate_integer(generator.draw_size(9, 200));
  if (generator.draw_one_in(3)) options.window_right = generator.mutate_integer(generator.draw_size(9));
  options.key_mask = generator.make_optional_input(
      DType::kBool, operands.keys.table ? Sizes{operands.sequence_count, key_count} : operands.keys.leading);
  if (generator.draw_one_in(3))
    options.key_range = generator.make_random_indices(operands.queries.make_shape({2}), -1, key_count + 1);
}

void add_bias(const Operands& operands, AttentionOptions& options, AttentionGradients& gradients) {
  ArgumentGenerator& generator = operands.generator;
  Sizes shape = {operands.sequence_count, operands.head_count, operands.queries.leading.back(),
                 operands.get_key_count()};
  for (int64_t& size : shape) size = generator.draw_one_in(2) ? size : 1;
  shape.erase(shape.begin(), shape.begin() + generator.draw_integer(0, 4));
  const DType dtype =
      generator.draw_one_in(4) ? DType::kBool : static_cast<DType>(generator.draw_integer(0, 3));
  options.bias = generator.make_input(dtype, shape);
  gradients.dbias = generator.make_optional_output(dtype, shape);
}

}  // namespace

void call_attention(ArgumentGenerator& generator) {
  const Operands operands{generator};
  AttentionGradients gradients = operands.is_backward ? operands.make_gradients() : AttentionGradients{};
  AttentionOptions options = operands.make_options(gradients);
  add_masks(operands, options);
  const bool is_dense = !operands.queries.offsets && !operands.keys.offsets && !operands.keys.table;
  if (generator.draw_one_in(is_dense ? 2 : 64)) add_bias(operands, options, gradients);
  if (generator.draw_one_in(3)) options.softcap = generator.mutate_real(2);
  if (generator.draw_one_in(3)) options.dropout_p = generator.mutate_real(0.3);
  options.dropout_seed_offset = generator.make_optional_input(DType::kInt64, {});
  options.alibi_slopes = generator.make_optional_input(
      generator.draw_float_dtype(), generator.draw_one_in(2)
                                        ? Sizes{operands.sequence_count, operands.head_count}
                                        : Sizes{operands.head_count});
  if (operands.is_backward)
    return attention_backward(operands.q, operands.k, operands.v, operands.make_result(), gradients, options);
  if (generator.draw_one_in(16)) return validate_attention(operands.q, operands.k, operands.v, options);
  attention(operands.q, operands.k, operands.v, operands.make_result(), options);
}

void call_sparse_attention(ArgumentGenerator& generator) {
  const Operands operands{generator};
  AttentionGradients gradients = operands.is_backward ? operands.make_gradients() : AttentionGradients{};
  const AttentionOptions options = operands.make_options(gradients);
  const int64_t block_size = generator.draw_positive_size(8, 400);
  const int64_t list_count =
      std::array<int64_t, 3>{1, operands.kv_head_count, operands.head_count}[generator.draw_integer(0, 2)];
  const BlockSelection selection{
      generator.make_random_indices(operands.queries.make_shape({list_count, generator.draw_size(6)}), -1,
                                    operands.get_key_count() / block_size + 1),
      generator.mutate_integer(block_size)};
  const AttentionResult result = operands.make_result();
  if (!operands.is_backward)
    return sparse_attention(operands.q, operands.k, operands.v, selection, result, options);
  sparse_attention_backward(operands.q, operands.k, operands.v, selection, result, gradients, options);
}

void call_compressed_attention(ArgumentGenerator& generator) {
  const Operands operands{generator};
  const nsa::Config valid = draw_valid_config(generator);
  Sizes lengths = operands.keys.draw_lengths(generator);
  int64_t max_length = operands.queries.leading.back();
  for (int64_t& length : lengths) {
    length = length * valid.compress_stride + valid.compress_block - 1 - generator.draw_integer(0, 1);
    max_length = std::max(max_length, length);
  }
  const nsa::CompressedOptions options{
      generator.mutate_real(0.5), generator.draw_one_in(8) ? Tensor{} : generator.make_indices(lengths),
      operands.queries.offsets,   operands.keys.offsets,
      operands.keys.table,        operands.k_scales,
      operands.v_scales};
  const nsa::Config config = mutate_config(generator, valid);
  const AttentionResult result = operands.make_result();
  if (operands.is_backward) {
    return nsa::compressed_attention_backward(operands.q, operands.k, operands.v, config, result,
                                              operands.make_gradients(), options);
  }
  const auto make_selection_shape = [&](int64_t width) {
    return operands.queries.make_shape({operands.kv_head_count, width});
  };
  const nsa::Selection selection{
      generator.make_output(DType::kInt32, make_selection_shape(valid.select_count)),
      generator.make_optional_output(DType::kFloat32,
                                     make_selection_shape(ceil_div(max_length, valid.select_block)))};
  nsa::compressed_attention(operands.q, operands.k, operands.v, config, result, selection, options);
}

}  // namespace treadle::fuzz
