#include <future>

#include "compare.h"
#include "treadle/attention.h"
#include "treadle/grouped.h"
#include "treadle/matmul.h"
#include "treadle/nsa.h"
#include "treadle/rotary.h"

namespace treadle::test {
namespace {

class CudaOperators : public OnCuda {};

TEST_P(CudaOperators, BatchedGemmsInEveryLayout) {
  const Array a = random({3, 9, 9});
  const Array b = random({3, 9, 18});
  const Array input = random({1, 9});
  const Array out = make_blank({3, 9, 9});
  const Array wide_out = random({3, 9, 18});
  const Array sums(DType::kFloat32, {3, 9, 9});
  const auto right = [&](DeviceCopies& on, int64_t stride) { return slice_channels(on(b), 0, stride, 9); };
  expect_same_as_cpu([&](DeviceCopies& on) { baddbmm(on(input), on(a), right(on, 1), on(out), 0.5, 2); });
  expect_same_as_cpu([&](DeviceCopies& on) {
    baddbmm({}, on(a).transposed(1, 2), right(on, 2), on(out).transposed(1, 2), 0, 1);
  });
  expect_same_as_cpu([&](DeviceCopies& on) { baddbmm(on(input), on(out), right(on, 1), on(sums), 3, 0); });
  expect_same_as_cpu([&](DeviceCopies& on) { bmm(on(a), right(on, 1).transposed(1, 2), on(sums)); });
  expect_same_as_cpu([&](DeviceCopies& on) {
    const Tensor in_place = slice_channels(on(wide_out), 1, 2, 9);
    baddbmm(in_place, on(a), right(on, 1), in_place);
  });
}

TEST_P(CudaOperators, BatchedGemmOnAThreadThatHasNotUsedTheDevice) {
  const Array a = random({2, 16, 16});
  const Array out = make_blank({2, 16, 16});
  expect_same_as_cpu(
      [&](DeviceCopies& on) { std::async(std::launch::async, bmm, on(a), on(a), on(out)).get(); });
}

TEST_P(CudaOperators, GroupedGemmsMatchTheCpu) {
  const Array sizes = Array::from_integers({4}, {3, 0, 140, 7});
  for (const auto [k_size, width] : {std::pair{72, 136}, {131, 5}, {0, 8}}) {
    const Array x = random({150, k_size});
    const Array weight = random({4, k_size, width});
    const Array bias = random({4, width});
    const Array y = make_blank({150, width});
    const Array dx = make_blank({150, k_size});
    const Array dweight = make_blank({4, k_size, width});
    expect_same_as_cpu([&](DeviceCopies& on) {
      grouped_matmul(on(x), on(weight), on(bias), {.sizes = on(sizes)}, on(y));
      grouped_matmul(on(y), on(weight).transposed(1, 2), {}, {.sizes = on(sizes)}, on(dx));
      grouped_matmul_weight_grad(on(x), on(y), {.sizes = on(sizes)}, on(dweight));
    });
  }
}

TEST_P(CudaOperators, GroupedBiasMatchesTheCpu) {
  std::vector<int32_t> values(40, 300);
  for (int i = 0; i < 36; ++i) values[i] = i / 2 * 3;
  const Array ends = Array::from_integers({40}, values);
  for (const int width : {5, 1040}) {
    const Array x = random({300, width});
    const Array batches = random({2, 70, width});
    const Array bias = random({40, width});
    const Array y = make_blank({300, width});
    const Array dbias = make_blank({40, width});
    const Array batch_sums(DType::kFloat32, {2, width});
    expect_same_as_cpu([&](DeviceCopies& on) {
      grouped_bias_add(on(x), on(bias), {.ends = on(ends)}, on(y));
      grouped_bias_add_grad(on(x), {.ends = on(ends)}, on(dbias));
      grouped_bias_add_grad(on(batches), {}, on(batch_sums));
    });
  }
}

TEST_P(CudaOperators, BiasGradientOfGroupsAroundTheSizeOfAChunk) {
  const Array sizes = Array::from_integers({9}, {63, 65, 0, 64, 1, 128, 129, 1200, 66});
  const Array grad = random({1716, 24});
  const Array dbias = make_blank({9, 24});
  expect_same_as_cpu(
      [&](DeviceCopies& on) { grouped_bias_add_grad(on(grad), {.sizes = on(sizes)}, on(dbias)); });
}

TEST_P(CudaOperators, RotaryMatchesTheCpu) {
  const Array cu_seqlens = Array::from_integers({4}, {0, 5, 5, 17});
  const Array offsets = Array::from_integers({3}, {2, 0, 9});
  for (const auto [dim, pairs] : {std::pair{32, 16}, {48, 8}, {27, 11}}) {
    const Array x = random({20, 3, dim});
    const Array out = make_blank({20, 3, dim});
    const Array cos = Array::make_random(DType::kFloat32, {30, pairs});
    const Array sin = Array::make_random(DType::kFloat32, {30, pairs});
    for (const bool interleaved : {false, true}) {
      expect_same_as_cpu([&](DeviceCopies& on) {
        rotary(on(x), on(cos), on(sin), on(out),
               {.offsets = on(offsets), .cu_seqlens = on(cu_seqlens), .interleaved = interleaved});
        rotary(on(x), on(cos), on(sin), on(x), {.offset = 3, .interleaved = interleaved, .inverse = true});
      });
    }
  }
}

TEST_P(CudaOperators, AppendsToPagesAndCompressesWhatIsNew) {
  const nsa::Config config{4, 2, 8};
  const Array k_cache = random({6, 5, 2, 16});
  const Array v_cache = random({6, 5, 2, 3});
  const Array compressed = make_blank({2, 7, 2, 16});
  const Array k = random({9, 2, 16});
  const Array v = random({9, 2, 3});
  const Array weight = random({4, 2});
  const Array table = Array::from_integers({2, 3}, {4, 0, 2, 5, 1, -1});
  const Array start = Array::from_integers({2}, {6, 3});
  const Array lengths = Array::from_integers({2}, {13, 5});
  const Array cu_seqlens = Array::from_integers({3}, {0, 7, 9});
  expect_same_as_cpu([&](DeviceCopies& on) {
    append_kv(on(k_cache), on(v_cache), on(k), on(v), {on(start), on(table), on(cu_seqlens)});
    nsa::append_compressed(on(compressed), on(k_cache), on(weight), config,
                           {on(start), on(lengths), on(table)});
  });
}

TEST_P(CudaOperators, CompressesPackedAndDenseTokens) {
  const nsa::Config config{4, 2, 8};
  const Array x = random({41, 2, 12});
  const Array weight = random({4, 2});
  const Array cu_seqlens = Array::from_integers({4}, {0, 3, 24, 38});
  const Array cu_seqlens_y(DType::kInt32, {4});
  const Array y = make_blank({20, 2, 12});
  const Array dx = make_blank({41, 2, 12});
  const Array dweight = make_blank({4, 2});
  const Array dense = random({2, 11, 1, 8});
  const Array means = make_blank({2, 4, 1, 8});
  expect_same_as_cpu([&](DeviceCopies& on) {
    nsa::compress(on(x), on(weight), config, on(y), on(cu_seqlens), on(cu_seqlens_y));
    nsa::compress_backward(on(x), on(weight), config, on(y), on(dx), on(dweight), on(cu_seqlens));
    nsa::compress(on(dense), {}, config, on(means));
  });
}

TEST_P(CudaOperators, MergesAnyNumberOfParts) {
  for (const int count : {2, 19}) {
    std::vector<Array> outs;
    std::vector<Array> lses;
    for (int i = 0; i < 2 * count + 1; ++i) {  // the parts, their gradients and the result
      outs.push_back(random({2, 3, 2, 20}));
      lses.push_back(Array::make_random(DType::kFloat32, {2, 2, 3}));
      lses.back().set(0, -kInfinity);
    }
    const Array dlse = Array::make_random(DType::kFloat32, {2, 2, 3});
    expect_same_as_cpu([&](DeviceCopies& on) {
      std::vector<AttentionPart> all(outs.size());
      for (size_t i = 0; i < all.size(); ++i) all[i] = {on(outs[i]), on(lses[i])};
      merge_attention(std::span(all).first(count), all.back());
      merge_attention_backward(std::span(all).first(count), {all.back().out, on(dlse)},
                               std::span(all).subspan(count, count));
    });
  }
}

TEST_P(CudaOperators, GatedSumMatchesTheCpu) {
  std::vector<Array> rows(7, make_blank({}));  // the branches, their gradients and the sum
  std::ranges::generate(rows, [] { return random({5, 2, 300}); });
  const Array gates = random({5, 2, 3});
  const Array dgates = make_blank({5, 2, 3});
  expect_same_as_cpu([&](DeviceCopies& on) {
    const nsa::Branches branches{on(rows[0]), on(rows[1]), on(rows[2])};
    nsa::gated_sum(branches, on(gates), on(rows[6]));
    nsa::gated_sum_backward(branches, on(gates), on(rows[6]), {on(rows[3]), on(rows[4]), on(rows[5])},
                            on(dgates));
  });
}

INSTANTIATE_TEST_SUITE_P(EveryDtype, CudaOperators, list_dtypes());

}  // namespace
}  // namespace treadle::test
