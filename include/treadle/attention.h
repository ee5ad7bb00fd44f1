// Fused attention, block-sparse attention, the merge of partial results, and KV cache updates.
// treadle/tensor.h states the rules for dtypes, outputs and errors.
//
// A tensor of tokens has one of three layouts:
//   dense      (B, S, H, D)
//   packed     (T, H, D), with the offsets of its B sequences in a cu_seqlens tensor
//   page pool  (pages, page_size, H, D), with the pages of each sequence in a block_table
// Sq and Sk are S of the queries and of the keys, Tk is T of the keys, and Hq and Hkv are the head counts.
#pragma once

#include <optional>
#include <span>

#include "treadle/tensor.h"

namespace treadle {

// In a sequence of Lq queries and Lk keys, query i has position p = i + Lk - Lq + query_offset. Its score for
// key j in head h is cap(scale * dot(q[i], k[j])) + bias[h, i, j] - alibi_slopes[h] * |p - j|. A key is
// visible if every mask keeps it. All fields are optional.
struct AttentionOptions {
  std::optional<double> scale;          // finite; D ** -0.5 by default
  bool causal = false;                  // keeps j <= p
  std::optional<int64_t> window_left;   // at least 0: keeps j >= p - window_left
  std::optional<int64_t> window_right;  // at least 0: keeps j <= p + window_right
  int64_t query_offset = 0;             // added to p, for keys that are one part of a longer sequence
  std::optional<double> softcap;        // cap(s) = softcap * tanh(s / softcap); 0 disables it
  double dropout_p = 0;                 // in [0, 1]: the probability of dropping an attention weight
  uint64_t dropout_seed = 0;            // must be the same in the forward and the backward pass

  Tensor sinks;         // float or fp64 (Hq): an extra score in each softmax denominator, with no value
  Tensor alibi_slopes;  // float or fp64 (Hq) or (B, Hq)
  Tensor bias;          // broadcasts to (B, Hq, Sq, Sk), dense only; float or fp64, or a bool mask
  Tensor key_mask;      // bool (B, Sk), packed (Tk) or paged (B, max_pages * page_size): true keeps a key
  Tensor key_range;     // integer (B, Sq, 2) or (T, 2): a query's pair (lo, hi) keeps lo <= j < hi

  Tensor cu_seqlens_q;  // integer (B + 1), non-decreasing from 0: q is packed
  Tensor cu_seqlens_k;  // integer (B + 1), non-decreasing from 0: k and v are packed
  Tensor seqused_q;     // integer (B): Lq, if only a prefix of the stored queries is in use
  Tensor seqused_k;     // integer (B): Lk, likewise; required with block_table
  Tensor block_table;   // integer (B, max_pages): k and v are page pools

  // fp32, with the shape of k or v and a last axis of 1: that tensor is a cache of kInt8 or kFloat8E4M3
  // elements, each multiplied by the scale of its token and head. Both are present or neither, and k and v
  // have one dtype.
  Tensor k_scales;
  Tensor v_scales;

  Tensor dropout_seed_offset;  // int64 (): the kernel adds it to dropout_seed, also in each CUDA graph replay
};

// The outputs of a forward pass. The backward pass reads `out`, `stats` and `residual`.
struct AttentionResult {
  Tensor out;    // the dtype and shape of q, with the head dimension of v
  Tensor lse;    // optional, fp32 (B, Hq, Sq) or (Hq, T): the log-sum-exp of each row's scores and sink
  Tensor stats;  // optional, fp32, the shape of lse + (2): each row's maximum and log-sum
  // Optional, like `out`: the fp32 result minus the rounded `out`. Without it, a bf16 or fp16 backward pass
  // runs the forward pass again.
  Tensor residual;
};

// The inputs and outputs of a backward pass. Each has the dtype and shape of the tensor that it is the
// gradient of. The outputs are overwritten, not accumulated into.
struct AttentionGradients {
  Tensor dout;    // input
  Tensor dlse;    // optional input
  Tensor dq;      // output
  Tensor dk;      // output
  Tensor dv;      // output
  Tensor dsinks;  // optional output; requires sinks
  Tensor dbias;   // optional output, summed over the broadcast axes; requires a bias that is not bool
  // On CUDA: accumulate the gradients in a fixed order, which is slower. The CPU backend always does.
  bool deterministic = false;
};

// Computes result.out = softmax(scores) @ v over the visible keys. A query with no visible key gets zeros.
//   q  float (B, Sq, Hq, D) or packed; Hq is a multiple of Hkv
//   k  (B, Sk, Hkv, D), packed or a page pool, in the dtype of q unless it is quantized
//   v  like k, with its own head dimension. Head dimensions are from 1 to 1024; on CUDA, to 576.
//
// Example:
//   const float zeros[] = {0, 0}, values[] = {2, 4};  // equal scores average the visible values
//   float out[2];
//   const auto view = [](const float* data) { return Tensor(data, DType::kFloat32, {1, 2, 1, 1}); };
//   attention(view(zeros), view(zeros), view(values), {.out = view(out)}, {.causal = true});
//   assert(out[0] == 2 && out[1] == 3);
TREADLE_API void attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionResult& result,
                           const AttentionOptions& options = {});

// Computes the gradients of `attention`, from the same q, k, v and options and from its `result`. Throws
// std::invalid_argument if result.stats is absent or the keys are paged or quantized.
//
// Example:
//   const float zeros[] = {0, 0}, ones[] = {1, 1};
//   float out[2], stats[4], dq[2], dk[2], dv[2];
//   const auto view = [](const float* data) { return Tensor(data, DType::kFloat32, {1, 2, 1, 1}); };
//   const AttentionResult result{.out = view(out), .stats = Tensor(stats, DType::kFloat32, {1, 1, 2, 2})};
//   attention(view(zeros), view(zeros), view(ones), result, {.causal = true});
//   attention_backward(view(zeros), view(zeros), view(ones), result,
//                      {.dout = view(ones), .dq = view(dq), .dk = view(dk), .dv = view(dv)},
//                      {.causal = true});
//   assert(std::abs(dv[0] - 1.5) < 1e-5 && std::abs(dv[1] - 0.5) < 1e-5);
TREADLE_API void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionResult& result, const AttentionGradients& gradients,
                                    const AttentionOptions& options = {});

// Throws what `attention` would throw for these inputs, and computes nothing. Call it before `append_kv`, so
// that an invalid decoding step leaves the cache unmodified.
TREADLE_API void validate_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const AttentionOptions& options = {});

// The key blocks that each query attends to.
struct BlockSelection {
  // Integer (B, Sq, Hs, n) or (T, Hs, n), where Hs is 1, Hkv or Hq. Order and duplicates have no effect, -1
  // is padding, and a block beyond the sequence is empty.
  Tensor block_indices;
  int64_t block_size = 1;  // at least 1: key j belongs to block j / block_size
};

// Computes `attention` over the selected blocks only. Throws std::invalid_argument if `options` has a window,
// softcap, dropout_p, alibi_slopes, bias, key_mask or key_range.
//
// Example:
//   const float zeros[4] = {}, values[] = {1, 2, 3, 5};
//   const int32_t blocks[] = {1, -1};  // keys 2 and 3
//   float out;
//   const auto view = [](const float* data, int64_t length) {
//     return Tensor(data, DType::kFloat32, {1, length, 1, 1});
//   };
//   const BlockSelection selection{Tensor(blocks, DType::kInt32, {1, 1, 1, 2}), 2};
//   sparse_attention(view(zeros, 1), view(zeros, 4), view(values, 4), selection, {.out = view(&out, 1)});
//   assert(out == 4);
TREADLE_API void sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                                  const BlockSelection& selection, const AttentionResult& result,
                                  const AttentionOptions& options = {});

// Computes the gradients of `sparse_attention`, with the requirements of `attention_backward`.
TREADLE_API void sparse_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                           const BlockSelection& selection, const AttentionResult& result,
                                           const AttentionGradients& gradients,
                                           const AttentionOptions& options = {});

// An attention output with its log-sum-exp, or the gradients of the two.
struct AttentionPart {
  Tensor out;  // float (B, Sq, Hq, D) or (T, Hq, D)
  Tensor lse;  // fp32 (B, Hq, Sq) or (Hq, T)
};

// Combines one or more results over disjoint keys into `merged`, the result over their union. All have the
// same dtype and shape, and at most one may have been computed with sinks. A row whose lse is -inf, or +inf
// as FlashAttention writes it, is empty.
//
// Example:
//   const float outs[] = {2, 4}, lses[] = {0, 0};
//   float out, lse;
//   const auto view = [](const float* out, const float* lse) {
//     return AttentionPart{Tensor(out, DType::kFloat32, {1, 1, 1}), Tensor(lse, DType::kFloat32, {1, 1})};
//   };
//   merge_attention(std::array{view(&outs[0], &lses[0]), view(&outs[1], &lses[1])}, view(&out, &lse));
//   assert(std::abs(out - 3) < 1e-5 && std::abs(lse - std::log(2)) < 1e-5);
TREADLE_API void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged);

// Writes to dparts[i] the gradients of parts[i], given those of the merged result. dmerged.lse is optional.
TREADLE_API void merge_attention_backward(std::span<const AttentionPart> parts, const AttentionPart& dmerged,
                                          std::span<const AttentionPart> dparts);

// The destination and layout of the tokens that `append_kv` copies.
struct AppendOptions {
  Tensor start;        // integer (B): the cache position of each sequence's first new token
  Tensor block_table;  // optional, integer (B, max_pages): the caches are page pools
  Tensor cu_seqlens;   // optional, integer (B + 1): the new tokens are packed
  Tensor k_scales;     // optional, as in AttentionOptions: the tokens are quantized as by quantize_tensor
  Tensor v_scales;
};

// Copies the new tokens `k` and `v`, dense or packed, into `k_cache` and `v_cache`, dense or page pools. All
// four have one head count, and each source has its cache's head dimension. `k` and `v` have one float dtype,
// which is that of the caches unless they are quantized. Throws std::invalid_argument if a sequence would
// exceed its capacity, or two tokens map to the same slot.
//
// Example:
//   float k_cache[4] = {}, v_cache[4] = {};
//   const float k = 1, v = 2;
//   const int32_t start = 3;
//   const auto view = [](const float* data, int64_t length) {
//     return Tensor(data, DType::kFloat32, {1, length, 1, 1});
//   };
//   append_kv(view(k_cache, 4), view(v_cache, 4), view(&k, 1), view(&v, 1),
//             {.start = Tensor(&start, DType::kInt32, {1})});
//   assert(k_cache[3] == 1 && v_cache[3] == 2);
TREADLE_API void append_kv(const Tensor& k_cache, const Tensor& v_cache, const Tensor& k, const Tensor& v,
                           const AppendOptions& options);

}  // namespace treadle
