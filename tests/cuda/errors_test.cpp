// Invalid CUDA calls: exceptions for what the host can check, and device assertions for index values.

#include <iostream>

#include "compare.h"
#include "treadle/grouped.h"
#include "treadle/moe.h"
#include "treadle/nsa.h"
#include "treadle/rotary.h"

namespace treadle::test {
namespace {

Array make_random(std::initializer_list<int64_t> shape) {
  return Array::make_random(DType::kBFloat16, shape);
}
Array make_int_vector(const std::vector<int32_t>& values) {
  return Array::from_integers({std::ssize(values)}, values);
}

void run_to_completion(const Call& call) {
  try {
    DeviceCopies cuda(Device::kCuda);
    call(cuda);
    cuda.copy_results();
  } catch (const std::runtime_error& error) {
    std::cerr << error.what();
    std::_Exit(1);
  }
}

// Runs `call` in a child process, because a failed device assertion invalidates the CUDA context.
// NOLINTNEXTLINE(readability-function-cognitive-complexity): EXPECT_DEATH expands to many branches
void expect_assertion(const char* message, const Call& call) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(run_to_completion(call), message);
}

void expect_rejection(const char* message, const Call& call) {
  DeviceCopies cuda(Device::kCuda);
  try {
    call(cuda);
    ADD_FAILURE() << "no error: " << message;
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(), message);
  }
}

TEST(CudaErrors, RejectsMixedDevicesMixedStreamsAndLargeHeadDimensions) {
  const Array x = make_random({1, 2, 1, 584});
  const Array out = make_random({1, 2, 1, 584});
  expect_rejection("attention: k is on the CPU, but q is on CUDA device 0",
                   [&](DeviceCopies& copy) { attention(copy(x), x, x, {copy(out)}); });
  expect_rejection("attention: on CUDA, the head dimension must be at most 576, but is 584",
                   [&](DeviceCopies& copy) { attention(copy(x), copy(x), copy(x), {copy(out)}); });
  expect_rejection("attention: on CUDA, the head dimension must be at most 576, but is 584",
                   [&](DeviceCopies& copy) { validate_attention(copy(x), copy(x), copy(x)); });
  expect_rejection("attention: out must be on the same stream as q", [&](DeviceCopies& copy) {
    Tensor on_other_stream = copy(out);
    on_other_stream.stream = &on_other_stream;
    attention(copy(x), copy(x), copy(x), {on_other_stream});
  });
}

TEST(CudaDeathTest, AssertsOnInvalidLengthsAndOffsets) {
  const Array x = make_random({8, 1, 8});
  const Array out = make_random({8, 1, 8});
  const Array valid = make_int_vector({0, 2, 4, 8});
  for (const Array& invalid : {make_int_vector({1, 2, 4, 8}), make_int_vector({0, 6, 4, 8}),
                               make_int_vector({0, 2, 4, 9}), make_int_vector({0, -3, 4, 8})}) {
    expect_assertion("cu_seqlens", [&](DeviceCopies& copy) {
      attention(copy(x), copy(x), copy(x), {copy(out)},
                {.cu_seqlens_q = copy(invalid), .cu_seqlens_k = copy(valid)});
    });
    expect_assertion("cu_seqlens", [&](DeviceCopies& copy) {
      attention(copy(x), copy(x), copy(x), {copy(out)},
                {.cu_seqlens_q = copy(valid), .cu_seqlens_k = copy(invalid)});
    });
  }
  const Array with_empty_sequence = make_int_vector({0, 4, 4, 8});
  const Array decreasing = make_int_vector({0, 6, 4, 8});
  expect_assertion("cu_seqlens", [&](DeviceCopies& copy) {
    attention(copy(x), copy(x), copy(x), {copy(out)},
              {.cu_seqlens_q = copy(with_empty_sequence), .cu_seqlens_k = copy(decreasing)});
  });
  const Array used = make_int_vector({2, 3, 4});
  expect_assertion("seqused", [&](DeviceCopies& copy) {
    attention(copy(x), copy(x), copy(x), {copy(out)},
              {.cu_seqlens_q = copy(valid), .cu_seqlens_k = copy(valid), .seqused_k = copy(used)});
  });
}

TEST(CudaDeathTest, AssertsOnInvalidPagesAndBlocks) {
  const Array q = make_random({1, 1, 1, 8});
  const Array out = make_random({1, 1, 1, 8});
  const Array pool = make_random({2, 4, 1, 8});
  const Array other_pool = make_random({2, 4, 1, 8});
  const Array table = Array::from_integers({1, 2}, {1, 2});
  const Array five = make_int_vector({5});
  const Array eight = make_int_vector({8});
  const Array blocks = Array::from_integers({1, 1, 1, 2}, {0, -2});
  expect_assertion("block_table", [&](DeviceCopies& copy) {
    attention(copy(q), copy(pool), copy(pool), {copy(out)},
              {.seqused_k = copy(five), .block_table = copy(table)});
  });
  expect_assertion("block_table", [&](DeviceCopies& copy) {
    append_kv(copy(pool), copy(other_pool), copy(q), copy(q), {copy(five), copy(table)});
  });
  expect_assertion("start", [&](DeviceCopies& copy) {
    append_kv(copy(pool), copy(other_pool), copy(q), copy(q), {copy(eight), copy(table)});
  });
  expect_assertion("block_indices", [&](DeviceCopies& copy) {
    sparse_attention(copy(q), copy(q), copy(q), {copy(blocks), 1}, {copy(out)});
  });
}

TEST(CudaDeathTest, AssertsOnInvalidIndicesInPrefill) {
  const Array q = make_random({1, 80, 1, 8});
  const Array out = make_random({1, 80, 1, 8});
  const Array pool = make_random({2, 64, 1, 8});
  const Array table = Array::from_integers({1, 2}, {1, 2});
  for (const auto& [name, length] : {std::pair{"block_table", 65}, {"seqused", 129}}) {
    const Array used = make_int_vector({length});
    expect_assertion(name, [&](DeviceCopies& copy) {
      attention(copy(q), copy(pool), copy(pool), {copy(out)},
                {.seqused_k = copy(used), .block_table = copy(table)});
    });
  }
}

TEST(CudaDeathTest, AssertsOnInvalidNsaLengths) {
  const nsa::Config config{4, 2, 8};
  const Array q = make_random({1, 1, 1, 8});
  const Array out = make_random({1, 1, 1, 8});
  const Array cache = make_random({1, 9, 1, 8});
  const Array indices(DType::kInt32, {1, 1, 1, 16});
  const Array scores(DType::kFloat32, {1, 1, 1, 1});
  const auto make_attention_call = [&](const Array& lengths) {
    return [&](DeviceCopies& copy) {
      nsa::compressed_attention(copy(q), copy(cache), copy(cache), config, {copy(out)},
                                {copy(indices), copy(scores)}, {.seqlens = copy(lengths)});
    };
  };
  expect_assertion("seqlens", make_attention_call(make_int_vector({-1})));
  expect_assertion("k_cmp", make_attention_call(make_int_vector({22})));
  expect_assertion("max_seqlen", make_attention_call(make_int_vector({9})));
  const Array zero = make_int_vector({0});
  const Array six = make_int_vector({6});
  expect_assertion("cache_cmp", [&](DeviceCopies& copy) {
    nsa::append_compressed(copy(out), copy(cache), {}, config, {copy(zero), copy(six)});
  });
  expect_assertion("start", [&](DeviceCopies& copy) {
    nsa::append_compressed(copy(out), copy(cache), {}, config, {copy(six), copy(zero)});
  });
}

TEST(CudaDeathTest, AssertsOnInvalidGroupsAndPositions) {
  const Array grad = make_random({4, 8});
  const Array dbias = make_random({2, 8});
  for (const Array& ends : {make_int_vector({5, 4}), make_int_vector({-1, 4}), make_int_vector({1, 3})})
    expect_assertion("ends", [&](DeviceCopies& copy) {
      grouped_bias_add_grad(copy(grad), {.ends = copy(ends)}, copy(dbias));
    });
  const Array x = make_random({3, 1, 16});
  expect_assertion("positions", [&](DeviceCopies& copy) {
    rotary(copy(x), copy(grad), copy(grad), copy(x), {.offset = 2});
  });
}

TEST(CudaDeathTest, AssertsOnInvalidExpertIndices) {
  const Array x = make_random({1, 8});
  const Array out = make_random({1, 8});
  const Array weights = make_random({1, 2});
  const Array gate_up = make_random({3, 16, 8});
  const Array down = make_random({3, 8, 8});
  for (const Array& indices : {Array::from_integers({1, 2}, {0, 3}), Array::from_integers({1, 2}, {-2, 0})})
    expect_assertion("expert_indices", [&](DeviceCopies& copy) {
      apply_moe(copy(x), {copy(indices), copy(weights)}, {{copy(gate_up)}, {copy(down)}}, copy(out));
    });
}

TEST(CudaDeathTest, AssertsOnTwoWritesToOneSlot) {
  const Array k_pool = make_random({2, 4, 1, 8});
  const Array v_pool = make_random({2, 4, 1, 8});
  const Array x = make_random({2, 1, 1, 8});
  const Array start = make_int_vector({3, 3});
  const Array table = Array::from_integers({2, 1}, {1, 1});
  expect_assertion("two writes to one slot", [&](DeviceCopies& copy) {
    append_kv(copy(k_pool), copy(v_pool), copy(x), copy(x),
              {.start = copy(start), .block_table = copy(table)});
  });
}

}  // namespace
}  // namespace treadle::test
