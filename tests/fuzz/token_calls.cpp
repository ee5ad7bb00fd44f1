// Calls of the per-token operators: cache appends, compression, weighted sums and position encodings.

#include "calls.h"
#include "nsa_config.h"
#include "sequence_layout.h"
#include "treadle/rotary.h"

namespace treadle::fuzz {
namespace {

struct TokenTensors {
  ArgumentGenerator& generator;
  DType dtype = generator.draw_float_dtype();
  int64_t sequence_count = generator.draw_size(3);
  int64_t length = generator.draw_size(12, 100);
  int64_t head_count = generator.draw_size(3);
  int64_t dim = generator.draw_size(17, 70);
  SequenceLayout layout{generator, draw_dense_or(generator, LayoutKind::kPacked), sequence_count, length};
  Sizes shape = layout.make_shape({head_count, dim});

  Tensor make_input() const { return generator.make_input(dtype, shape); }
  Tensor make_output() const { return generator.make_output(dtype, shape); }
};

}  // namespace

void call_append_kv(ArgumentGenerator& generator) {
  const TokenTensors appended{generator};
  const int64_t value_dim = generator.draw_size(17);
  const SequenceLayout cache(generator, draw_dense_or(generator, LayoutKind::kPaged), appended.sequence_count,
                             appended.length + generator.draw_size(20));
  const DType cache_dtype = generator.draw_cache_dtype(appended.dtype);
  const Sizes k_shape = cache.make_shape({appended.head_count, appended.dim});
  const AppendOptions options{generator.make_indices(cache.draw_lengths(generator, appended.length)),
                              cache.table, appended.layout.offsets,
                              generator.make_cache_scales(cache_dtype, k_shape, true),
                              generator.make_cache_scales(cache_dtype, k_shape, true)};
  const Tensor k_cache = generator.make_output(cache_dtype, k_shape);
  const Tensor v_cache =
      generator.make_output(cache_dtype, cache.make_shape({appended.head_count, value_dim}));
  const Tensor k = appended.make_input();
  append_kv(
      k_cache, v_cache, k,
      generator.make_input(appended.dtype, appended.layout.make_shape({appended.head_count, value_dim})),
      options);
}

void call_compress(ArgumentGenerator& generator) {
  const TokenTensors tokens{generator};
  const Tensor& offsets = tokens.layout.offsets;
  const nsa::Config valid = draw_valid_config(generator);
  const nsa::Config config = mutate_config(generator, valid);
  const DType weight_dtype = generator.draw_float_dtype();
  const Sizes weight_shape = {valid.compress_block, tokens.head_count};
  const Tensor weight = generator.make_optional_input(weight_dtype, weight_shape);
  const Tensor x = tokens.make_input();
  Sizes shape = tokens.shape;
  int64_t& row_count = shape[shape.size() - 3];
  row_count = offsets ? row_count / valid.compress_stride : valid.entries(row_count);
  if (generator.draw_one_in(2)) {
    const Tensor y = generator.make_output(tokens.dtype, shape);
    return nsa::compress(
        x, weight, config, y, offsets,
        offsets ? generator.make_output(offsets.dtype, {tokens.sequence_count + 1}) : Tensor{});
  }
  const Tensor dy = generator.make_input(tokens.dtype, shape);
  const Tensor dweight = weight ? generator.make_optional_output(weight_dtype, weight_shape) : Tensor{};
  nsa::compress_backward(x, weight, config, dy, tokens.make_output(), dweight, offsets);
}

void call_append_compressed(ArgumentGenerator& generator) {
  const TokenTensors sizes{generator};
  const nsa::Config valid = draw_valid_config(generator);
  const SequenceLayout tokens(generator, draw_dense_or(generator, LayoutKind::kPaged), sizes.sequence_count,
                              sizes.length + generator.draw_size(30));
  const Sizes lengths = tokens.draw_lengths(generator);
  Sizes starts;
  int64_t max_length = 0;
  for (const int64_t length : lengths) {
    starts.push_back(generator.draw_integer(0, length));
    max_length = std::max(max_length, length);
  }
  const SequenceLayout entries(generator, draw_dense_or(generator, LayoutKind::kPaged), sizes.sequence_count,
                               valid.entries(max_length));
  const DType token_dtype = generator.draw_cache_dtype(sizes.dtype);
  const DType entry_dtype = generator.draw_cache_dtype(sizes.dtype);
  const Sizes token_shape = tokens.make_shape({sizes.head_count, sizes.dim});
  const Sizes entry_shape = entries.make_shape({sizes.head_count, sizes.dim});
  const nsa::AppendOptions options{generator.make_indices(starts),
                                   generator.make_indices(lengths),
                                   tokens.table,
                                   entries.table,
                                   generator.make_cache_scales(token_dtype, token_shape, false),
                                   generator.make_cache_scales(entry_dtype, entry_shape, true)};
  const Tensor cache = generator.make_input(token_dtype, token_shape);
  const Tensor cache_cmp = generator.make_output(entry_dtype, entry_shape);
  const Tensor weight =
      generator.make_optional_input(generator.draw_float_dtype(), {valid.compress_block, sizes.head_count});
  nsa::append_compressed(cache_cmp, cache, weight, mutate_config(generator, valid), options);
}

void call_merge_attention(ArgumentGenerator& generator) {
  const TokenTensors tokens{generator};
  const Sizes lse = tokens.layout.make_lse_shape(tokens.head_count);
  const auto make_input_part = [&] {
    return AttentionPart{tokens.make_input(), generator.make_input(DType::kFloat32, lse)};
  };
  const auto make_output_part = [&] {
    return AttentionPart{tokens.make_output(), generator.make_output(DType::kFloat32, lse)};
  };
  std::vector<AttentionPart> parts(generator.draw_size(5));
  std::ranges::generate(parts, make_input_part);
  if (generator.draw_one_in(2)) return merge_attention(parts, make_output_part());
  std::vector<AttentionPart> dparts(generator.draw_one_in(32) ? generator.draw_size(5) : parts.size());
  std::ranges::generate(dparts, make_output_part);
  merge_attention_backward(parts, make_input_part(), dparts);
}

void call_gated_sum(ArgumentGenerator& generator) {
  const TokenTensors tokens{generator};
  const nsa::Branches branches = {tokens.make_input(), tokens.make_input(), tokens.make_input()};
  const Sizes gate_shape = tokens.layout.make_shape({tokens.head_count, 3});
  const Tensor gates = generator.make_input(generator.draw_float_dtype(), gate_shape);
  if (generator.draw_one_in(2)) return nsa::gated_sum(branches, gates, tokens.make_output());
  const nsa::Branches dbranches = {tokens.make_output(), tokens.make_output(), tokens.make_output()};
  const Tensor dout = tokens.make_input();
  nsa::gated_sum_backward(branches, gates, dout, dbranches,
                          generator.make_output(generator.draw_float_dtype(), gate_shape));
}

void call_rotary(ArgumentGenerator& generator) {
  const TokenTensors tokens{generator};
  const int64_t spare = generator.draw_size(5);
  const Sizes table = {tokens.length + spare, tokens.dim / 2 - generator.draw_integer(0, tokens.dim / 2)};
  RotaryOptions options{.cu_seqlens = tokens.layout.offsets,
                        .interleaved = generator.draw_one_in(2),
                        .inverse = generator.draw_one_in(2)};
  if (generator.draw_one_in(3)) {
    const Sizes& leading = tokens.layout.leading;
    options.positions = generator.make_random_indices(
        generator.draw_one_in(2) ? Sizes{leading.back()} : leading, 0, table[0] - 1);
  } else if (generator.draw_one_in(2)) {
    options.offsets = generator.make_random_indices(
        generator.draw_one_in(4) ? Sizes{} : Sizes{tokens.sequence_count}, 0, spare);
  }
  options.offset = generator.mutate_integer(options.positions || options.offsets ? 0 : spare);
  const DType table_dtype = generator.draw_float_dtype();
  const Tensor cos = generator.make_input(table_dtype, table);
  const Tensor sin = generator.make_input(table_dtype, table);
  const Tensor x = tokens.make_input();
  rotary(x, cos, sin, generator.draw_one_in(3) ? generator.mark_as_output(x) : tokens.make_output(), options);
}

void call_position_tables(ArgumentGenerator& generator) {
  if (generator.draw_one_in(2))
    return alibi_slopes(generator.make_output(DType::kFloat32, {generator.draw_size(100)}));
  const Sizes shape = {generator.draw_size(20), generator.draw_size(9)};
  const Tensor cos = generator.make_output(DType::kFloat32, shape);
  const Tensor sin = generator.make_output(DType::kFloat32, shape);
  rotary_tables(cos, sin, generator.mutate_real(10000));
}

}  // namespace treadle::fuzz
