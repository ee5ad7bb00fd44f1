// The tensors of both passes of attention.
#pragma once

#include "compare.h"
#include "treadle/attention.h"

namespace treadle::test {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

inline Array floats(std::initializer_list<int64_t> shape) { return {DType::kFloat32, shape}; }

struct Layer {
  Array q, k, v, out, lse, stats, dout, dlse, dq, dk, dv, sinks, dsinks;
  bool is_deterministic = false;

  // A batch of 0 stands for packed tokens.
  Layer(DType dtype, int64_t batch, int64_t queries, int64_t keys, int64_t heads, int64_t kv_heads,
        int64_t dim, int64_t value_dim)
      : q(rows(dtype, batch, queries, heads, dim)),
        k(rows(dtype, batch, keys, kv_heads, dim)),
        v(rows(dtype, batch, keys, kv_heads, value_dim)),
        out(rows(dtype, batch, queries, heads, value_dim)),
        lse(batch == 0 ? floats({heads, queries}) : floats({batch, heads, queries})),
        stats(batch == 0 ? floats({heads, queries, 2}) : floats({batch, heads, queries, 2})),
        dout(rows(dtype, batch, queries, heads, value_dim)),
        dlse(batch == 0 ? Array::make_random(DType::kFloat32, {heads, queries})
                        : Array::make_random(DType::kFloat32, {batch, heads, queries})),
        dq(q),
        dk(k),
        dv(v),
        sinks(Array::make_random(DType::kFloat32, {heads})),
        dsinks(sinks) {}

  static Array rows(DType dtype, int64_t batch, int64_t tokens, int64_t heads, int64_t dim) {
    return batch == 0 ? Array::make_random(dtype, {tokens, heads, dim})
                      : Array::make_random(dtype, {batch, tokens, heads, dim});
  }

  // Makes a key, counted over the whole storage, NaN.
  void poison_key(int64_t key) {
    for (Array* array : {&k, &v}) {
      const int64_t size = array->get_view().stride(-3);
      for (int64_t i = key * size; i < (key + 1) * size; ++i) array->set(i, kNaN);
    }
  }

  AttentionResult result(DeviceCopies& on) const { return {on(out), on(lse), on(stats)}; }
  AttentionGradients gradients(DeviceCopies& on, bool with_sinks) const {
    return {on(dout), on(dlse),        on(dq), on(dk), on(dv), with_sinks ? on(dsinks) : Tensor{},
            {},       is_deterministic};
  }

  void run(DeviceCopies& on, const AttentionOptions& options, const Tensor& dbias = {}) const {
    attention(on(q), on(k), on(v), result(on), options);
    AttentionGradients all_gradients = gradients(on, static_cast<bool>(options.sinks));
    all_gradients.dbias = dbias;
    attention_backward(on(q), on(k), on(v), result(on), all_gradients, options);
  }

  void run_sparse(DeviceCopies& on, const BlockSelection& selection, const AttentionOptions& options) const {
    sparse_attention(on(q), on(k), on(v), selection, result(on), options);
    sparse_attention_backward(on(q), on(k), on(v), selection, result(on),
                              gradients(on, static_cast<bool>(options.sinks)), options);
  }
};

}  // namespace treadle::test
