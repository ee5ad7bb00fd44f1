#include "workloads.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "core/integers.h"
#include "tensors.h"
#include "treadle/grouped.h"
#include "treadle/nsa.h"

namespace bench {
namespace {

using treadle::AttentionOptions;
using treadle::DType;
using treadle::Tensor;

int64_t sum_values(const std::vector<int64_t>& values) {
  return std::ranges::fold_left(values, int64_t{0}, std::plus{});
}

DType parse_dtype(const Arguments& arguments) {
  const std::map<std::string, DType> dtypes{
      {"bf16", DType::kBFloat16}, {"fp16", DType::kFloat16}, {"fp32", DType::kFloat32}};
  return dtypes.at(arguments.get_string("dtype"));
}

// Queries are packed if their counts differ, and keys are paged if there is a page size.
struct AttentionInputs {
  explicit AttentionInputs(const Arguments& arguments)
      : dtype(parse_dtype(arguments)),
        queries(arguments.get_integers("queries")),
        keys(arguments.get_integers("keys")),
        batch(std::ssize(queries)),
        heads(arguments.get_integer("heads")),
        kv_heads(arguments.get_integer("kv_heads")),
        dim(arguments.get_integer("dim")),
        value_dim(arguments.get_integer("value_dim")),
        is_bnsd(arguments.get_string("layout") == "BNSD") {
    options.causal = arguments.get_bool("causal");
    if (const int64_t window = arguments.get_integer("window")) {
      options.window_left = window - 1;
      options.window_right = 0;
    }
    if (arguments.get_bool("sinks")) options.sinks = make_random_tensor(DType::kFloat32, {heads});
    if (std::ranges::min(queries) != std::ranges::max(queries)) pack_queries();
    q = make_query_tensor(dim);
    out = make_query_tensor(value_dim);
    if (const int64_t page_size = arguments.get_integer("page_size")) {
      make_pages(page_size);
    } else {
      k = make_key_tensor(dim);
      v = make_key_tensor(value_dim);
    }
  }

  Tensor make_dense_tensor(int64_t length, int64_t head_count, int64_t width) const {
    return is_bnsd ? make_random_tensor(dtype, {batch, head_count, length, width}).transposed(1, 2)
                   : make_random_tensor(dtype, {batch, length, head_count, width});
  }
  Tensor make_key_tensor(int64_t width) const { return make_dense_tensor(keys[0], kv_heads, width); }
  Tensor make_query_tensor(int64_t width) const {
    return options.cu_seqlens_q ? make_random_tensor(dtype, {sum_values(queries), heads, width})
                                : make_dense_tensor(queries[0], heads, width);
  }

  void pack_queries() {
    std::vector<int64_t> offsets{0};
    std::partial_sum(queries.begin(), queries.end(), std::back_inserter(offsets));
    options.cu_seqlens_q = make_index_tensor(offsets);
  }

  // Allocates the longest sequence's page count for every sequence, in random order.
  void make_pages(int64_t page_size) {
    const int64_t pages_per_sequence = treadle::ceil_div(std::ranges::max(keys), page_size);
    std::vector<int64_t> pages(batch * pages_per_sequence);
    std::ranges::iota(pages, 0);
    std::ranges::shuffle(pages, std::mt19937());
    options.block_table = make_index_tensor(pages, {batch, pages_per_sequence});
    options.seqused_k = make_index_tensor(keys);
    k = make_random_tensor(dtype, {std::ssize(pages), page_size, kv_heads, dim});
    v = make_random_tensor(dtype, {std::ssize(pages), page_size, kv_heads, value_dim});
  }

  DType dtype;
  std::vector<int64_t> queries, keys;  // lengths of each sequence
  int64_t batch, heads, kv_heads, dim, value_dim;
  bool is_bnsd;
  AttentionOptions options;
  Tensor q, k, v, out;
};

Call prepare_forward(const Arguments& arguments) {
  return [a = AttentionInputs(arguments)] { treadle::attention(a.q, a.k, a.v, {.out = a.out}, a.options); };
}

Call prepare_training_step(const Arguments& arguments) {
  const AttentionInputs a(arguments);
  const treadle::AttentionResult result{
      .out = a.out,
      .stats = make_empty_tensor(DType::kFloat32, {a.batch, a.heads, a.queries[0], 2}),
      .residual = a.dtype == DType::kFloat32 ? Tensor() : a.make_query_tensor(a.value_dim)};
  const treadle::AttentionGradients gradients{
      .dout = a.make_query_tensor(a.value_dim),
      .dq = a.make_query_tensor(a.dim),
      .dk = a.make_key_tensor(a.dim),
      .dv = a.make_key_tensor(a.value_dim),
      .dsinks = a.options.sinks ? make_empty_tensor(DType::kFloat32, {a.heads}) : Tensor()};
  return [=] {
    treadle::attention(a.q, a.k, a.v, result, a.options);
    treadle::attention_backward(a.q, a.k, a.v, result, gradients, a.options);
  };
}

// The default configuration over one cache. Prefill includes compressing it, and decoding does not.
Call prepare_nsa(const Arguments& arguments) {
  namespace nsa = treadle::nsa;
  const AttentionInputs a(arguments);
  const nsa::Config config;
  const Tensor k_cmp = a.make_dense_tensor(config.entries(a.keys[0]), a.kv_heads, a.dim);
  const Tensor v_cmp = a.make_dense_tensor(config.entries(a.keys[0]), a.kv_heads, a.value_dim);
  const Tensor block_indices =
      make_empty_tensor(DType::kInt32, {a.batch, a.queries[0], a.kv_heads, config.select_count});
  const Tensor lengths = make_index_tensor(a.keys);
  const Tensor gates = a.make_query_tensor(3);
  const nsa::Branches branches{a.make_query_tensor(a.value_dim), a.make_query_tensor(a.value_dim),
                               a.make_query_tensor(a.value_dim)};
  const auto compress_cache = [=] {
    nsa::compress(a.k, {}, config, k_cmp);
    nsa::compress(a.v, {}, config, v_cmp);
  };
  compress_cache();
  return [=] {
    if (a.queries == a.keys) compress_cache();
    nsa::compressed_attention(a.q, k_cmp, v_cmp, config, {branches[0]}, {block_indices},
                              {.seqlens = lengths});
    treadle::sparse_attention(a.q, a.k, a.v, {block_indices, config.select_block}, {branches[1]},
                              {.causal = true});
    treadle::attention(a.q, a.k, a.v, {branches[2]}, {.causal = true, .window_left = config.window - 1});
    nsa::gated_sum(branches, gates, a.out);
  };
}

Call prepare_grouped_matmul(const Arguments& arguments) {
  const DType dtype = parse_dtype(arguments);
  const std::vector<int64_t> sizes = arguments.get_integers("sizes");
  const int64_t k = arguments.get_integer("k");
  const int64_t n = arguments.get_integer("n");
  const Tensor x = make_random_tensor(dtype, {sum_values(sizes), k});
  const Tensor out = make_random_tensor(dtype, {sum_values(sizes), n});
  const Tensor weight = arguments.get_bool("transposed")
                            ? make_random_tensor(dtype, {std::ssize(sizes), n, k}).transposed(1, 2)
                            : make_random_tensor(dtype, {std::ssize(sizes), k, n});
  const treadle::Groups groups{.sizes = make_index_tensor(sizes)};
  return [=] { treadle::grouped_matmul(x, weight, {}, groups, out); };
}

}  // namespace

Call prepare_workload(const Arguments& arguments) {
  const std::map<std::string, Call (*)(const Arguments&)> factories{
      {"attention", prepare_forward},
      {"training", prepare_training_step},
      {"nsa", prepare_nsa},
      {"grouped_matmul", prepare_grouped_matmul}};
  std::vector<Call> copies(arguments.get_integer("copies"));
  for (Call& copy : copies) copy = factories.at(arguments.get_string("workload"))(arguments);
  return [copies, call_index = size_t{0}]() mutable { copies[call_index++ % copies.size()](); };
}

}  // namespace bench
