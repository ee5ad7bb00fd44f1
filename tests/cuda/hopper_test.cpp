// Calls that have a specialized kernel. On a Hopper, each test also checks that this kernel is the one
// launched.

#include "layer.h"
#include "treadle/grouped.h"
#include "treadle/nsa.h"

namespace treadle::test {
namespace {

class CudaSpecialized : public OnCuda {
 protected:
  static void expect_kernels(std::initializer_list<const char*> kernels, const Call& call) {
    const cuda::LaunchLog log;
    expect_same_as_cpu(call);
    for (const char* kernel : kernels)
      EXPECT_EQ(log.count_launches(kernel) > 0, get_limits().is_hopper) << kernel;
  }
  static void expect_both_passes(const Call& call) {
    expect_kernels({"HopperForward", "HopperBackward"}, call);
  }
};

TEST_P(CudaSpecialized, WholeTilesAndRaggedEdges) {
  for (const auto [heads, dim, value_dim] :
       {std::tuple{4, 64, 64}, {3, 128, 128}, {2, 192, 128}, {1, 256, 256}}) {
    SCOPED_TRACE(testing::Message() << dim << "/" << value_dim);
    const Layer layer(dtype(), 1, 140, 270, heads, 1, dim, value_dim);
    expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.causal = true, .sinks = on(layer.sinks)}); });
  }
}

TEST_P(CudaSpecialized, PagesOfAnySizeBesideUnusedOnes) {
  for (const int page_size : {16, 48, 100, 256}) {
    const int pages = (300 + page_size - 1) / page_size;
    const Layer layer(dtype(), 1, 70, 1, 2, 1, 64, 64);
    Layer pool(dtype(), pages + 1, 1, page_size, 1, 1, 64, 64);
    std::vector<int32_t> order(pages + 1, -1);
    for (int i = 0; i < pages; ++i) order[i] = pages - i;
    for (int key = 0; key < page_size; ++key) pool.poison_key(key);
    for (int key = 299 % page_size + 1; key < page_size; ++key) pool.poison_key(page_size + key);
    const Array table = Array::from_integers({1, pages + 1}, order);
    const Array length = Array::from_integers({1}, {300});
    expect_kernels({"HopperForward"}, [&](DeviceCopies& on) {
      attention(on(layer.q), on(pool.k), on(pool.v), layer.result(on),
                {.causal = true, .window_left = 205, .seqused_k = on(length), .block_table = on(table)});
    });
  }
}

TEST_P(CudaSpecialized, OneQueryTileSplitsItsKeys) {
  const Layer layer(dtype(), 1, 5, 2200, 8, 1, 16, 16);
  expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.causal = true, .sinks = on(layer.sinks)}); });
}

TEST_P(CudaSpecialized, MaskedKeysAreNeverRead) {
  Layer layer(dtype(), 1, 40, 300, 2, 1, 16, 16);
  const Array mask(DType::kBool, {1, 300});
  for (const int key : {3, 170}) {
    static_cast<std::byte*>(mask.get_view().data)[key] = std::byte{0};
    layer.poison_key(key);
  }
  expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.key_mask = on(mask)}); });
  std::vector<int32_t> bounds;
  for (int query = 0; query < 40; ++query)
    bounds.insert(bounds.end(), {query % 2 * 171 + 4, query % 2 * 130 + 170});
  const Array ranges = Array::from_integers({1, 40, 2}, bounds);
  expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.key_range = on(ranges)}); });
}

TEST_P(CudaSpecialized, SelectionForEachSizeOfGroup) {
  const nsa::Config config{4, 2, 8, 6, 1, 2, 16};
  for (const int heads : {4, 8, 16}) {
    const int queries = 65 * get_limits().multiprocessors / heads;
    const int tokens = std::max(400, queries);
    const Layer layer(dtype(), 1, queries, config.entries(tokens), heads, 1, 16, 8);
    const Array length = Array::from_integers({1}, {tokens});
    const Array indices(DType::kInt32, {1, queries, 1, 6});
    const Array scores = floats({1, queries, 1, tokens / 8 + 1});
    expect_kernels({"HopperSelection"}, [&](DeviceCopies& on) {
      nsa::compressed_attention(on(layer.q), on(layer.k), on(layer.v), config, layer.result(on),
                                {on(indices), on(scores)}, {.seqlens = on(length)});
    });
  }
}

TEST_P(CudaSpecialized, EachScoreOptionAtEachDimension) {
  for (const int dim : {64, 128, 256}) {
    SCOPED_TRACE(dim);
    const int keys = dim == 128 ? 141 : 144;  // a bias with odd rows is copied
    const Layer layer(dtype(), 1, 70, keys, 2, 1, dim, dim);
    const Array bias = random({2, 70, keys});
    const Array dbias = make_blank({2, 70, keys});
    Array slopes = floats({2});
    for (int i = 0; i < 2; ++i) slopes.set(i, 0.01F * static_cast<float>(i + 1));
    expect_both_passes([&](DeviceCopies& on) {
      layer.run(on, {.causal = true, .softcap = 2.5, .alibi_slopes = on(slopes)});
    });
    expect_both_passes([&](DeviceCopies& on) {
      layer.run(on, {.window_left = 50, .dropout_p = 0.25, .dropout_seed = 7, .bias = on(bias)}, on(dbias));
    });
  }
}

TEST_P(CudaSpecialized, BooleanAndFloatBiases) {
  const Layer layer(dtype(), 2, 40, 160, 2, 2, 32, 32);
  const Array mask(DType::kBool, {2, 1, 40, 160});
  for (int64_t i = 0; i < mask.size(); i += 3)
    static_cast<std::byte*>(mask.get_view().data)[i] = std::byte{0};
  const Array bias = Array::make_random(DType::kFloat32, {160});
  expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.bias = on(mask)}); });
  expect_both_passes([&](DeviceCopies& on) { layer.run(on, {.scale = -0.2, .bias = on(bias)}); });
}

TEST_P(CudaSpecialized, ScoresTooLargeToFoldIntoTheExponential) {
  Layer layer(dtype(), 1, 40, 200, 2, 1, 16, 16);
  for (int64_t i = 0; i < layer.q.size(); ++i)
    layer.q.set(i, i % 16 == 0 ? 64 : std::round(2 * layer.q[i]) / 2);
  for (int64_t i = 0; i < layer.k.size(); ++i)
    layer.k.set(i, i % 16 == 0 ? 64 : std::round(2 * layer.k[i]) / 2);
  const cuda::LaunchLog log;
  // dQ is left out: its first channel is 64 times a sum that cancels.
  expect_same_as_cpu([&](DeviceCopies& on) {
    DeviceCopies unchecked(on(layer.q).device);
    attention(on(layer.q), on(layer.k), on(layer.v), layer.result(on));
    attention_backward(on(layer.q), on(layer.k), on(layer.v), layer.result(on),
                       {on(layer.dout), {}, unchecked(layer.dq), on(layer.dk), on(layer.dv)});
  });
  EXPECT_EQ(log.count_launches("HopperBackward"), get_limits().is_hopper ? 1 : 0);
}

TEST_P(CudaSpecialized, DeterministicGradientsRepeat) {
  for (const int dim : {64, 128, 256}) {
    Layer layer(dtype(), 1, 200, 400, 2, 1, dim, dim);
    layer.is_deterministic = true;
    const Call call = [&](DeviceCopies& on) { layer.run(on, {.window_left = 150, .window_right = 20}); };
    expect_both_passes(call);
    if (dim == 64) expect_repeatable(call);
  }
}

TEST_P(CudaSpecialized, NeighboringTokensShareTheirSelectedBlocks) {
  for (const auto [heads, dim, block_size] : {std::tuple{16, 128, 64}, {6, 64, 128}, {2, 16, 64}}) {
    const int queries = 65 * get_limits().multiprocessors / heads;
    const Layer layer(dtype(), 1, queries, queries + 300, heads, 1, dim, dim);
    std::vector<int32_t> blocks(queries * 3);
    for (size_t i = 0; i < blocks.size(); ++i)
      blocks[i] = static_cast<int32_t>(i * i % ((queries + 300) / block_size + 2)) - 1;
    const Array indices = Array::from_integers({1, queries, 1, 3}, blocks);
    expect_kernels({"MergeSelections", "HopperForward"}, [&](DeviceCopies& on) {
      layer.run_sparse(on, {on(indices), block_size}, {.causal = true});
    });
  }
}

TEST_P(CudaSpecialized, LatentAttentionLoadsEachKeyOnce) {
  const Array pool = random({40, 16, 1, 576});
  std::vector<int32_t> pages(40);
  for (int i = 0; i < 40; ++i) pages[i] = i * 7 % 40;
  const Array table = Array::from_integers({1, 40}, pages);
  const Array length = Array::from_integers({1}, {611});
  for (const auto [queries, heads] : {std::pair{1, 16}, {3, 80}}) {  // with and without split keys
    const Layer layer(dtype(), 1, queries, 640, heads, 1, 576, 512);
    std::vector<int32_t> tokens(queries * 100);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(i * i % 641) - 1;
    const Array indices = Array::from_integers({1, queries, 1, 100}, tokens);
    for (const bool is_paged : {false, true}) {
      const auto get_options = [&](DeviceCopies& on) {
        return AttentionOptions{.causal = true,
                                .sinks = on(layer.sinks),
                                .seqused_k = on(length),
                                .block_table = is_paged ? on(table) : Tensor{}};
      };
      const Array& k = is_paged ? pool : layer.k;
      expect_kernels({"HopperLatent"}, [&](DeviceCopies& on) {
        attention(on(layer.q), on(k), slice_channels(on(k), 0, 1, 512), layer.result(on), get_options(on));
      });
      expect_kernels({"HopperLatent"}, [&](DeviceCopies& on) {
        sparse_attention(on(layer.q), on(k), slice_channels(on(k), 0, 1, 512), {on(indices), 1},
                         layer.result(on), get_options(on));
      });
    }
  }
}

TEST_P(CudaSpecialized, DecodingIsOneLaunch) {
  for (const auto [dim, value_dim] : {std::pair{64, 64}, {128, 128}, {192, 128}, {256, 256}}) {
    const Layer layer(dtype(), 2, 2, 300, 6, 2, dim, value_dim);
    const Array mask(DType::kBool, {2, 300});
    for (const int key : {0, 17, 599}) static_cast<std::byte*>(mask.get_view().data)[key] = std::byte{0};
    const cuda::LaunchLog log;
    expect_same_as_cpu([&](DeviceCopies& on) {
      attention(on(layer.q), on(layer.k), on(layer.v), layer.result(on),
                {.causal = true, .softcap = 5, .sinks = on(layer.sinks), .key_mask = on(mask)});
    });
    EXPECT_EQ(log.count_launches("Decode"), 1);
    EXPECT_EQ(log.count_launches("GeneralForward"), 0);
  }
}

TEST_P(CudaSpecialized, CompressedDecodingSelectsBlocksInTheSameLaunch) {
  const nsa::Config config{4, 2, 4, 6, 1, 2, 16};
  for (const auto [queries, heads, tokens] :
       {std::tuple{1, 16, 1100}, {3, 4, 700}, {1, 6, 20}, {1, 2, 4200}}) {
    const Layer layer(dtype(), 1, queries, config.entries(tokens), heads, 1, 64, 32);
    const Array length = Array::from_integers({1}, {tokens});
    const Array indices(DType::kInt32, {1, queries, 1, 6});
    const Array scores = floats({1, queries, 1, tokens / 4});
    const cuda::LaunchLog log;
    expect_same_as_cpu([&](DeviceCopies& on) {
      nsa::compressed_attention(on(layer.q), on(layer.k), on(layer.v), config, layer.result(on),
                                {on(indices), on(scores)}, {.seqlens = on(length)});
    });
    if (get_limits().is_hopper) {
      EXPECT_EQ(log.count_launches(), 1);
    }
  }
}

TEST_P(CudaSpecialized, GroupedGemmsOfManyAndFewRows) {
  for (const auto [rows, k, n] : {std::tuple{300, 72, 256}, {300, 136, 376}, {9, 200, 136}}) {
    SCOPED_TRACE(testing::Message() << rows << "x" << k << "x" << n);
    const Array x = random({rows, k});
    const Array y = random({rows, n});
    const Array out = make_blank({rows, n});
    const Array weight = random({4, k, n});
    const Array transposed = random({4, n, k});
    const Array bias = random({4, n});
    const Array sizes = Array::from_integers({4}, {1, 0, rows * 2 / 3, rows - rows * 2 / 3 - 1});
    for (const bool is_transposed : {false, true}) {
      const auto get_weight = [&](DeviceCopies& on) {
        return is_transposed ? on(transposed).transposed(1, 2) : on(weight);
      };
      expect_kernels({"HopperGroupedGemm"}, [&](DeviceCopies& on) {
        grouped_matmul(on(x), get_weight(on), on(bias), {.sizes = on(sizes)}, on(out));
      });
      expect_kernels({"HopperGroupedGemm"}, [&](DeviceCopies& on) {
        grouped_matmul_weight_grad(on(x), on(y), {.sizes = on(sizes)}, get_weight(on));
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Halves, CudaSpecialized, testing::Values(DType::kBFloat16, DType::kFloat16));

}  // namespace
}  // namespace treadle::test
