// The operators of Native Sparse Attention (arXiv 2502.11089). A layer is `compressed_attention`,
// `sparse_attention` over the blocks that it selects, `attention` with a sliding window, and the `gated_sum`
// of the three outputs. An entry is one compressed token, and C is the entry count of a sequence.
// treadle/attention.h defines the layouts, and treadle/tensor.h the rules for dtypes, outputs and errors.
#pragma once

#include <optional>

#include "treadle/attention.h"

namespace treadle::nsa {

// The weight of an entry's probability in the score of a selection block. kOverlap: the number of tokens
// that the two share, divided by compress_stride. kCann: the kOverlap weight of the preceding entry.
enum class Alignment : uint8_t { kOverlap, kCann };

// The block sizes and counts of a layer.
struct Config {
  int64_t compress_block = 32;                // tokens in one entry
  int64_t compress_stride = 16;               // tokens between consecutive entries
  int64_t select_block = 64;                  // tokens in one selection block
  int64_t select_count = 16;                  // blocks that a query selects, including the forced ones
  int64_t first_blocks = 1;                   // forced blocks at the start of the sequence
  int64_t local_blocks = 2;                   // forced blocks that end with the query's own
  int64_t window = 512;                       // tokens in the sliding window, including the query's own
  Alignment alignment = Alignment::kOverlap;  // how entries contribute to block scores

  // Returns C for a sequence of `tokens` tokens.
  constexpr int64_t entries(int64_t tokens) const {
    return tokens < compress_block ? 0 : (tokens - compress_block) / compress_stride + 1;
  }
};

// Throws std::invalid_argument unless compress_stride divides compress_block and select_block, the forced
// blocks do not exceed select_count, and every field is in [1, 2^31); first_blocks and local_blocks may be 0.
// Each operator that takes a Config calls it.
TREADLE_API void validate(const Config& config);

// Computes entry e of head h as the sum over i of weight[i, h] * x[e * compress_stride + i, h].
//   x             float (B, S, H, D), or (T, H, D) with cu_seqlens
//   weight        float (compress_block, H); if absent, an entry is the mean of its tokens
//   y             output in the dtype of x: (B, C, H, D), or (T / compress_stride, H, D) with zeros after the
//                 last entry
//   cu_seqlens    integer (B + 1): x is packed
//   cu_seqlens_y  output like cu_seqlens, and required with it: the offset of each sequence's entries in y
//
// Example:
//   const nsa::Config config{.compress_block = 2, .compress_stride = 2};
//   const float x[] = {1, 3, 5, 7};
//   float y[2];
//   nsa::compress(Tensor(x, DType::kFloat32, {1, 4, 1, 1}), {}, config,
//                 Tensor(y, DType::kFloat32, {1, config.entries(4), 1, 1}));
//   assert(y[0] == 2 && y[1] == 6);
TREADLE_API void compress(const Tensor& x, const Tensor& weight, const Config& config, const Tensor& y,
                          const Tensor& cu_seqlens = {}, const Tensor& cu_seqlens_y = {});

// Computes the gradients of `compress` from `dy`, which is like y. The outputs are `dx`, like x, and the
// optional `dweight`, like weight, which must then be present.
TREADLE_API void compress_backward(const Tensor& x, const Tensor& weight, const Config& config,
                                   const Tensor& dy, const Tensor& dx, const Tensor& dweight = {},
                                   const Tensor& cu_seqlens = {});

// The sequence lengths and layouts of `append_compressed`.
struct AppendOptions {
  Tensor start;             // integer (B): each sequence's length in tokens before the append
  Tensor seqlens;           // integer (B): its length after the append, at least `start`
  Tensor block_table;       // optional, integer (B, max_pages): `cache` is a page pool
  Tensor block_table_cmp;   // optional, integer (B, max_pages): `cache_cmp` is a page pool
  Tensor cache_scales;      // optional, as AttentionOptions::k_scales: `cache` is quantized
  Tensor cache_cmp_scales;  // optional, likewise: the entries are quantized as by quantize_tensor
};

// Writes to `cache_cmp` the entries that tokens [start, seqlens) of `cache` complete. Each cache is dense or
// a page pool, and they have the same H and D, and the same float dtype unless one is quantized. `weight` is
// as in `compress`. Throws std::invalid_argument if the entries exceed the capacity of cache_cmp, or two map
// to the same slot.
TREADLE_API void append_compressed(const Tensor& cache_cmp, const Tensor& cache, const Tensor& weight,
                                   const Config& config, const AppendOptions& options);

// The options of `compressed_attention`. All fields are optional.
struct CompressedOptions {
  std::optional<double> scale;  // finite; D ** -0.5 by default
  // Integer (B): the sequence lengths in uncompressed tokens. They default to the query counts, and k_cmp
  // must then store no more entries than those lengths have.
  Tensor seqlens;
  Tensor cu_seqlens_q;  // integer (B + 1): q is packed
  Tensor cu_seqlens_k;  // integer (B + 1), in entries: k_cmp and v_cmp are packed
  Tensor block_table;   // integer (B, max_pages): k_cmp and v_cmp are page pools
  Tensor k_scales;      // as in AttentionOptions: k_cmp and v_cmp are quantized
  Tensor v_scales;
};

// The selection outputs of `compressed_attention`. Their leading axes are those of q: (B, Sq) or (T).
struct Selection {
  // int32 (..., Hkv, select_count): the forced and the top-scoring blocks, ascending and padded with -1.
  Tensor block_indices;
  // Optional, fp32 (..., Hkv, at least ceil(max length / select_block)): the scores, before any is forced.
  Tensor scores;
};

// Computes attention over the entries `k_cmp` and `v_cmp`, and selects blocks by its probabilities, summed
// over the query heads of each KV head. The queries are the last tokens of their sequences, and an entry is
// visible to the queries at or after its last token. Shapes, dtypes and `result` are as in `attention`.
//
// Example:
//   const nsa::Config config{.compress_block = 2, .compress_stride = 2, .select_block = 2,
//                            .select_count = 1, .first_blocks = 0, .local_blocks = 0};
//   const float q = 1, entries[] = {0, 50, 0};  // entry 1 has nearly all of the probability
//   const int32_t token_count = 6;
//   float out;
//   int32_t block;
//   const auto view = [](const float* data, int64_t length) {
//     return Tensor(data, DType::kFloat32, {1, length, 1, 1});
//   };
//   nsa::compressed_attention(view(&q, 1), view(entries, 3), view(entries, 3), config,
//                             {.out = view(&out, 1)}, {Tensor(&block, DType::kInt32, {1, 1, 1, 1})},
//                             {.seqlens = Tensor(&token_count, DType::kInt32, {1})});
//   assert(block == 1 && std::abs(out - 50) < 1e-3);
TREADLE_API void compressed_attention(const Tensor& q, const Tensor& k_cmp, const Tensor& v_cmp,
                                      const Config& config, const AttentionResult& result,
                                      const Selection& selection, const CompressedOptions& options = {});

// Computes the gradients of `compressed_attention`, with the requirements of `attention_backward`. The
// selection has no gradient.
TREADLE_API void compressed_attention_backward(const Tensor& q, const Tensor& k_cmp, const Tensor& v_cmp,
                                               const Config& config, const AttentionResult& result,
                                               const AttentionGradients& gradients,
                                               const CompressedOptions& options = {});

// One tensor for each branch: compressed, selected and sliding-window attention. All are (B, Sq, Hq, D) or
// all (T, Hq, D), in one float dtype.
using Branches = std::array<Tensor, 3>;

// Computes out = the sum over i of gates[..., i] * branches[i]. `gates` is float (..., Hq, 3), and no sigmoid
// is applied to it. `out` is like each branch.
//
// Example:
//   const float outs[] = {1, 10, 100}, gates[] = {3, 2, 1};
//   float sum;
//   const auto view = [](const float* data) { return Tensor(data, DType::kFloat32, {1, 1, 1}); };
//   nsa::gated_sum({view(&outs[0]), view(&outs[1]), view(&outs[2])},
//                  Tensor(gates, DType::kFloat32, {1, 1, 3}), view(&sum));
//   assert(sum == 123);
TREADLE_API void gated_sum(const Branches& branches, const Tensor& gates, const Tensor& out);

// Computes the gradients of `gated_sum` from `dout`, which is like out. The outputs are `dbranches`, like the
// branches, and `dgates`, float in the shape of gates.
TREADLE_API void gated_sum_backward(const Branches& branches, const Tensor& gates, const Tensor& dout,
                                    const Branches& dbranches, const Tensor& dgates);

}  // namespace treadle::nsa
