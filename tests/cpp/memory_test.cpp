// The heap usage of the operators: its growth with the token count, leaks, and allocation failures.

#include <omp.h>

#include <deque>
#include <functional>
#include <thread>

#include "allocation_tracker.h"
#include "support.h"
#include "treadle/grouped.h"
#include "treadle/matmul.h"
#include "treadle/nsa.h"
#include "treadle/rotary.h"
#include "weights.h"

namespace treadle::test {
namespace {

constexpr int kThreads = 3;
constexpr int64_t kHeads = 2;
constexpr int64_t kDim = 16;
constexpr nsa::Config kConfig;

// Owns the tensors of a call.
class ArrayPool {
 public:
  Tensor make_input(std::initializer_list<int64_t> shape, DType dtype = DType::kBFloat16) {
    return inputs_.emplace_back(Array::make_random(dtype, shape));
  }
  Tensor make_tokens(int64_t count, int64_t head_count = kHeads) {
    return make_input({1, count, head_count, kDim});
  }
  Tensor make_integers(std::initializer_list<int64_t> shape, const std::vector<int32_t>& values) {
    return inputs_.emplace_back(Array::from_integers(shape, values));
  }
  Tensor make_output(std::initializer_list<int64_t> shape, DType dtype = DType::kBFloat16) {
    return outputs_.emplace_back(dtype, shape);
  }
  Tensor make_output_like(const Tensor& x) {
    return make_output({x.size(0), x.size(1), x.size(2), x.size(3)});
  }

  AttentionResult make_result(const Tensor& q) {
    return {make_output_like(q), {}, make_output({1, q.size(2), q.size(1), 2}, DType::kFloat32)};
  }
  AttentionGradients make_gradients(const Tensor& q, const Tensor& k) {
    return {q, {}, make_output_like(q), make_output_like(k), make_output_like(k)};
  }

  // Returns the values of all outputs, and zeroes them.
  std::vector<std::vector<double>> take_outputs() {
    std::vector<std::vector<double>> values;
    for (const Array& array : outputs_) {
      values.push_back(array.to_vector());
      std::memset(array.get_view().data, 0, array.size() * size_of(array.get_view().dtype));
    }
    return values;
  }

 private:
  std::deque<Array> inputs_;
  std::deque<Array> outputs_;
};

using Call = std::function<void()>;

Call make_prefill_call(ArrayPool& arrays, int64_t token_count) {
  const Tensor q = arrays.make_tokens(token_count);
  return [=, result = arrays.make_result(q)] {
    attention(q, q, q, result, {.causal = true, .window_left = 300});
  };
}

// Runs no forward pass, so that each thread first allocates inside a backward work item. With one KV head,
// the work items wait for each other.
template <bool HasDbias>
Call make_backward_call(ArrayPool& arrays, int64_t token_count) {
  const Tensor q = arrays.make_tokens(token_count);
  const Tensor k = arrays.make_tokens(token_count, 1);
  const AttentionResult result{q, {}, arrays.make_input({1, kHeads, token_count, 2}, DType::kFloat32)};
  const AttentionOptions options{.causal = true,
                                 .window_left = 40,
                                 .sinks = arrays.make_input({kHeads}),
                                 .bias = arrays.make_input({token_count, 1})};
  AttentionGradients gradients = arrays.make_gradients(q, k);
  gradients.dsinks = arrays.make_output({kHeads});
  if (HasDbias) gradients.dbias = arrays.make_output({token_count, 1});
  return [=] { attention_backward(q, k, k, result, gradients, options); };
}

Call make_paged_decoding_call(ArrayPool& arrays, int64_t token_count) {
  const Tensor q = arrays.make_tokens(1, 4 * kHeads);
  const Tensor k = arrays.make_tokens(1);
  const Tensor k_pool = arrays.make_output({2, token_count, kHeads, kDim});
  const Tensor v_pool = arrays.make_output_like(k_pool);
  const AppendOptions append_options{arrays.make_integers({1}, {7}), arrays.make_integers({1, 2}, {1, 0})};
  const AttentionOptions options{
      .seqused_k = arrays.make_integers({1}, {static_cast<int32_t>(2 * token_count)}),
      .block_table = append_options.block_table};
  return [=, result = arrays.make_result(q)] {
    append_kv(k_pool, v_pool, k, k, append_options);
    attention(q, k_pool, v_pool, result, options);
  };
}

Call make_nsa_call(ArrayPool& arrays, int64_t token_count) {
  const Tensor q = arrays.make_tokens(token_count);
  const Tensor k = arrays.make_tokens(token_count, 1);
  const Tensor dk = arrays.make_output_like(k);
  const Tensor entries = arrays.make_output({1, kConfig.entries(token_count), 1, kDim});
  const nsa::Config config{.select_block = 16, .select_count = 3};
  const Tensor blocks = arrays.make_output({1, token_count, 1, config.select_count}, DType::kInt32);
  const AttentionResult result = arrays.make_result(q);
  const AttentionGradients gradients = arrays.make_gradients(q, k);
  return [=] {
    nsa::compress(k, {}, config, entries);
    nsa::compress_backward(k, {}, config, entries, dk);
    nsa::compressed_attention(q, entries, entries, config, result, {blocks});
    sparse_attention(q, k, k, {blocks, config.select_block}, result, {.causal = true});
    sparse_attention_backward(q, k, k, {blocks, config.select_block}, result, gradients, {.causal = true});
  };
}

Call make_gemm_call(ArrayPool& arrays, int64_t token_count) {
  constexpr int64_t kWidth = 48;
  const Tensor x = arrays.make_input({token_count, kWidth});
  const Tensor batch(x.data, x.dtype, {2, token_count / 2, kWidth});
  const Tensor weight = arrays.make_input({2, kWidth, kWidth});
  const Groups groups{.ends = arrays.make_integers({2}, {5, static_cast<int32_t>(token_count)})};
  const Tensor bmm_out = arrays.make_output({2, token_count / 2, kWidth});
  const Tensor hidden = arrays.make_output({token_count, kWidth});
  const Tensor sum = arrays.make_output({token_count, kWidth});
  const Tensor dweight = arrays.make_output({2, kWidth, kWidth});
  const Tensor dbias = arrays.make_output({2, kWidth});
  return [=] {
    bmm(batch, weight, bmm_out);
    grouped_matmul(x, weight, {}, groups, hidden);
    grouped_matmul_weight_grad(x, hidden, groups, dweight);
    grouped_bias_add_grad(x, groups, dbias);
    grouped_bias_add(x, dbias, groups, sum);
  };
}

Call make_quantized_layers_call(ArrayPool& arrays, int64_t token_count) {
  constexpr int64_t kWidth = 32;
  const Weights gate_up(kQuantizedFormats[0], 2, 2 * kWidth, kWidth);
  const Weights down(kQuantizedFormats[1], 2, kWidth, kWidth);
  const Tensor x = arrays.make_input({token_count, kWidth});
  const Routing routing{arrays.make_integers({token_count, 1}, std::vector(token_count, 1)),
                        arrays.make_input({token_count, 1})};
  const auto make_output = [&] { return arrays.make_output({token_count, kWidth}); };
  return [=, outputs = std::array{make_output(), make_output(), make_output(), make_output()}] {
    const Experts experts{gate_up.get_tensor(), down.get_tensor()};
    linear(x, down.get_first(), {}, outputs[0], ActivationFormat::kInt8);
    linear_backward(x, down.get_first(), outputs[1]);
    apply_moe(x, routing, experts, outputs[2]);
    apply_moe_backward(x, routing, experts, {x, outputs[3]});
  };
}

Call make_per_token_call(ArrayPool& arrays, int64_t token_count) {
  const Tensor x = arrays.make_tokens(token_count);
  const Tensor gates = arrays.make_input({1, token_count, kHeads, 3});
  const Tensor cos = arrays.make_output({token_count, kDim / 2}, DType::kFloat32);
  const Tensor sin = arrays.make_output({token_count, kDim / 2}, DType::kFloat32);
  const Tensor rotated = arrays.make_output_like(x);
  const Tensor gated = arrays.make_output_like(x);
  return [=] {
    rotary_tables(cos, sin);
    rotary(x, cos, sin, rotated);
    nsa::gated_sum({x, rotated, x}, gates, gated);
  };
}

// A new thread starts without scratch memory, and so does its OpenMP team.
void run_on_new_thread(const Call& call) {
  std::thread([&] {
    omp_set_num_threads(kThreads);
    call();
  }).join();
}

// Returns the peak heap usage during `call`, in bytes above the usage before it.
int64_t measure_peak_bytes(const Call& call) {
  const int64_t before = heap::get_allocated_bytes();
  heap::reset_peak_bytes();
  call();
  return heap::reset_peak_bytes() - before;
}

class Memory : public testing::TestWithParam<Call (*)(ArrayPool&, int64_t)> {
 protected:
  static constexpr int64_t kTokens = 600;

  void SetUp() override { omp_set_num_threads(1); }
};

// For every n, the nth allocation fails.
TEST_P(Memory, FailedAllocationThrowsAndLaterCallsSucceed) {
  ArrayPool arrays;
  const Call call = GetParam()(arrays, kTokens);
  arrays.take_outputs();
  call();
  const auto expected = arrays.take_outputs();
  int64_t success_count = 0;
  for (bool has_failed = true; has_failed; ++success_count) {
    bool has_thrown = false;
    run_on_new_thread([&] {
      heap::inject_failure_after(success_count);
      try {
        call();
      } catch (const std::bad_alloc&) {
        has_thrown = true;
      }
      has_failed = heap::cancel_failure();
    });
    ASSERT_EQ(has_thrown, has_failed) << "allocation " << success_count;
  }
  EXPECT_GT(success_count, 3);
  EXPECT_EQ(arrays.take_outputs(), expected);
}

TEST_P(Memory, PeakIsLinearInTokenCountAndIsFreed) {
  ArrayPool arrays;
  const Call small = GetParam()(arrays, kTokens);
  const Call large = GetParam()(arrays, 10 * kTokens);
  small();  // allocates the thread's scratch block
  const int64_t idle_bytes = heap::get_allocated_bytes();
  const int64_t small_peak = measure_peak_bytes(small);
  const int64_t large_peak = measure_peak_bytes(large);
  EXPECT_EQ(heap::get_allocated_bytes(), idle_bytes);
  EXPECT_LE(large_peak, 2 * 10 * small_peak);  // a vector's capacity may be twice its size
}

INSTANTIATE_TEST_SUITE_P(Operators, Memory,
                         testing::Values(make_prefill_call, make_backward_call<false>,
                                         make_backward_call<true>, make_paged_decoding_call, make_nsa_call,
                                         make_gemm_call, make_quantized_layers_call, make_per_token_call));

TEST(Scratch, QuantizedWeightIsNeverCopiedWhole) {
  constexpr int64_t kWidth = 4096;
  const std::vector<uint8_t> codes(kWidth / 2, 0x22);
  const uint8_t scale = 100;
  const auto make_weight = [&](int64_t row_count) {  // its rows share their memory
    return QuantizedTensor{Tensor(codes.data(), DType::kUInt8, {1, row_count, kWidth / 2}, {0, 0, 1}),
                           Tensor(&scale, DType::kUInt8, {1, row_count, kWidth / 32}, {0, 0, 0})};
  };
  const Experts experts{make_weight(2 * kWidth), make_weight(kWidth)};
  const QuantizedTensor weight{Tensor(codes.data(), DType::kUInt8, {kWidth, kWidth / 2}, {0, 1}),
                               Tensor(&scale, DType::kUInt8, {kWidth, kWidth / 32}, {0, 0})};
  omp_set_num_threads(1);
  for (const int64_t token_count : {1, 17}) {
    ArrayPool arrays;
    const Tensor x = arrays.make_input({token_count, kWidth});
    const Tensor out = arrays.make_output({token_count, kWidth});
    const Routing routing{arrays.make_integers({token_count, 1}, std::vector(token_count, 0)),
                          arrays.make_input({token_count, 1})};
    linear(x, weight, {}, out);  // allocates the thread's scratch block
    const int64_t peak_bytes = measure_peak_bytes([&] {
      linear(x, weight, {}, out);
      linear_backward(x, weight, out);
      apply_moe(x, routing, experts, out);
      apply_moe_backward(x, routing, experts, {x, out});
    });
    EXPECT_LT(peak_bytes, kWidth * kWidth / 2) << token_count << " tokens";  // a quarter of a bf16 copy
  }
}

TEST(Scratch, AllocationBeyondThePerThreadBlockIsFreed) {
  constexpr int64_t kWidth = 3 << 20;  // the kernel converts a row to fp32 in scratch memory
  const BFloat16 zero{};
  const Tensor row(&zero, DType::kBFloat16, {1, kWidth}, {0, 0});
  const Array out(DType::kBFloat16, {1, kWidth});
  const Array sizes = Array::from_integers({1}, {1});
  const Call call = [&] { grouped_bias_add(row, row, {.sizes = sizes}, out); };
  const int64_t before = heap::get_allocated_bytes();
  run_on_new_thread([&] {
    EXPECT_GT(measure_peak_bytes(call), 4 * kWidth);
    EXPECT_LT(heap::get_allocated_bytes() - before, 9 << 20);
  });
}

}  // namespace
}  // namespace treadle::test
