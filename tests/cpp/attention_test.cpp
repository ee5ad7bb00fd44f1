#include "treadle/attention.h"

#include <algorithm>
#include <functional>

#include "support.h"
#include "treadle/nsa.h"

namespace treadle::test {
namespace {

// One sequence with one KV head.
struct Inputs {
  int64_t query_count, key_count, head_count, head_dim;
  Array q, k, v, dout, sinks;

  Inputs(DType dtype, int64_t query_count, int64_t key_count, int64_t head_count, int64_t head_dim)
      : query_count(query_count),
        key_count(key_count),
        head_count(head_count),
        head_dim(head_dim),
        q(Array::make_random(dtype, {1, query_count, head_count, head_dim})),
        k(Array::make_random(dtype, {1, key_count, 1, head_dim})),
        v(Array::make_random(dtype, {1, key_count, 1, head_dim})),
        dout(Array::make_random(dtype, {1, query_count, head_count, head_dim})),
        sinks(Array::make_random(DType::kFloat32, {head_count})) {}

  double compute_dot(const Array& a, int64_t row, const Array& b, int64_t key) const {
    double sum = 0;
    for (int64_t c = 0; c < head_dim; ++c) sum += a[row * head_dim + c] * b[key * head_dim + c];
    return sum;
  }
};

// Unfused attention and its gradients, in fp64.
struct Reference {
  std::vector<double> probabilities, out, dq, dk, dv;

  Reference(const Inputs& in, const AttentionOptions& options,
            const std::function<bool(int64_t, int64_t)>& is_visible)
      : probabilities(in.query_count * in.head_count * in.key_count),
        out(in.q.size()),
        dq(in.q.size()),
        dk(in.k.size()),
        dv(in.v.size()) {
    const double scale = 1 / std::sqrt(in.head_dim);
    const double cap = options.softcap.value_or(1e9);
    for (int64_t row = 0; row < in.query_count * in.head_count; ++row) {
      const auto compute_tanh = [&](int64_t key) {
        return std::tanh(scale * in.compute_dot(in.q, row, in.k, key) / cap);
      };
      double* p = &probabilities[row * in.key_count];
      double sum = options.sinks ? std::exp(in.sinks[row % in.head_count]) : 1e-300;
      for (int64_t key = 0; key < in.key_count; ++key)
        sum += p[key] = is_visible(row / in.head_count, key) ? std::exp(cap * compute_tanh(key)) : 0;
      double delta = 0;
      for (int64_t key = 0; key < in.key_count; ++key)
        delta += (p[key] /= sum) * in.compute_dot(in.dout, row, in.v, key);
      for (int64_t key = 0; key < in.key_count; ++key) {
        if (p[key] == 0) continue;
        add_key(in, row, key,
                scale * p[key] * (in.compute_dot(in.dout, row, in.v, key) - delta) *
                    (1 - std::pow(compute_tanh(key), 2)));
      }
    }
  }

  void add_key(const Inputs& in, int64_t row, int64_t key, double dscore) {
    const double p = probabilities[row * in.key_count + key];
    for (int64_t c = 0, row_offset = row * in.head_dim, key_offset = key * in.head_dim; c < in.head_dim;
         ++c, ++row_offset, ++key_offset) {
      out[row_offset] += p * in.v[key_offset];
      dv[key_offset] += p * in.dout[row_offset];
      dq[row_offset] += dscore * in.k[key_offset];
      dk[key_offset] += dscore * in.q[row_offset];
    }
  }
};

struct Outputs {
  Array out, stats, dq, dk, dv;

  Outputs(DType dtype, const Inputs& in)
      : out(dtype, {1, in.query_count, in.head_count, in.head_dim}),
        stats(DType::kFloat32, {1, in.head_count, in.query_count, 2}),
        dq(out),
        dk(dtype, {1, in.key_count, 1, in.head_dim}),
        dv(dk) {}

  AttentionResult get_result() const { return {.out = out, .stats = stats}; }
  AttentionGradients get_gradients(const Inputs& in) const {
    return {.dout = in.dout, .dq = dq, .dk = dk, .dv = dv};
  }

  void expect_accurate_results(const Reference& exact) const {
    expect_accurate(out, exact.out);
    expect_accurate_gradient(dq, exact.dq);
    expect_accurate_gradient(dk, exact.dk);
    expect_accurate_gradient(dv, exact.dv);
  }
};

using Attention = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(, Attention, list_isas_and_dtypes());

TEST_P(Attention, PrefillWithSinksWindowAndSoftcapMatchesReference) {
  const Inputs in(get_dtype(), 40, 290, 5, 23);
  const AttentionOptions options{.causal = true, .window_left = 140, .softcap = 3, .sinks = in.sinks};
  const Outputs actual(get_dtype(), in);
  attention(in.q, in.k, in.v, actual.get_result(), options);
  attention_backward(in.q, in.k, in.v, actual.get_result(), actual.get_gradients(in), options);
  actual.expect_accurate_results(
      {in, options, [](int64_t query, int64_t key) { return key <= query + 250 && key >= query + 110; }});
}

TEST_P(Attention, PagedSplitKvDecodingMatchesReference) {
  for (const int64_t head_count : {1, 2, 3, 7, 17}) {
    const Inputs in(get_dtype(), 1, 1100, head_count, head_count == 3 ? 72 : 64);
    const auto make_pool_view = [&](const Array& cache) {
      return Tensor(cache.get_view().data, get_dtype(), {4, 275, 1, in.head_dim});
    };
    const Array table = Array::from_integers({1, 5}, {3, 1, 0, 2, -7});
    const Array used = Array::from_integers({1}, {1090});
    const AttentionOptions options{.sinks = in.sinks, .seqused_k = used, .block_table = table};
    const Array out = make_blank({1, 1, head_count, in.head_dim});
    attention(in.q, make_pool_view(in.k), make_pool_view(in.v), {out}, options);
    expect_accurate(out, Reference(in, options, [](int64_t /*query*/, int64_t key) {
                           return key < 815 || key >= 825;
                         }).out);
  }
}

TEST_P(Attention, BlockSparseMatchesReference) {
  const Inputs in(get_dtype(), 30, 100, 4, 16);
  std::vector<int32_t> blocks;
  for (int32_t query = 0; query < 30; ++query) blocks.insert(blocks.end(), {query % 15, -1, 2, query % 15});
  const Array indices = Array::from_integers({1, 30, 1, 4}, blocks);
  const Outputs actual(get_dtype(), in);
  sparse_attention(in.q, in.k, in.v, {indices, 7}, actual.get_result());
  sparse_attention_backward(in.q, in.k, in.v, {indices, 7}, actual.get_result(), actual.get_gradients(in));
  actual.expect_accurate_results(
      {in, {}, [](int64_t query, int64_t key) { return key / 7 == query % 15 || key / 7 == 2; }});
}

TEST_P(Attention, CompressedOutputScoresAndTopKMatchReference) {
  constexpr int64_t kQueries = 9;
  constexpr int64_t kLength = 300;
  constexpr int64_t kBlocks = 38;
  const nsa::Config config{.compress_block = 4, .compress_stride = 2, .select_block = 8, .select_count = 4};
  const Inputs in(get_dtype(), kQueries, config.entries(kLength), 3, 16);
  const Array length = Array::from_integers({1}, {kLength});
  const Array indices(DType::kInt32, {1, kQueries, 1, 4});
  const Array scores(DType::kFloat32, {1, kQueries, 1, kBlocks});
  const Outputs actual(get_dtype(), in);
  nsa::compressed_attention(in.q, in.k, in.v, config, actual.get_result(), {indices, scores},
                            {.seqlens = length});
  nsa::compressed_attention_backward(in.q, in.k, in.v, config, actual.get_result(), actual.get_gradients(in),
                                     {.seqlens = length});
  const Reference exact(
      in, {}, [](int64_t query, int64_t entry) { return 2 * entry + 3 <= kLength - kQueries + query; });
  actual.expect_accurate_results(exact);

  // Each of an entry's four tokens adds probability / compress_stride to the block that contains it.
  std::vector<double> expected_scores(scores.size());
  for (int64_t i = 0; i < std::ssize(exact.probabilities); ++i) {
    for (int64_t token = 0; token < 4; ++token) {
      expected_scores[i / in.key_count / in.head_count * kBlocks + (i % in.key_count * 2 + token) / 8] +=
          exact.probabilities[i] / 2;
    }
  }
  EXPECT_LT(compute_relative_error(scores, expected_scores), 2e-4);
  const std::vector<double> actual_scores = scores.to_vector();
  EXPECT_EQ(indices[1], std::max_element(&actual_scores[1], &actual_scores[35]) - actual_scores.data());
  EXPECT_EQ(indices[3], 36);
}

}  // namespace
}  // namespace treadle::test
