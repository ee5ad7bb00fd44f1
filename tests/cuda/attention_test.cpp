#include "treadle/attention.h"

#include "layer.h"
#include "treadle/cuda.h"
#include "treadle/nsa.h"

namespace treadle::test {
namespace {

class CudaAttention : public OnCuda {};

TEST_P(CudaAttention, EveryBucketOfHeadDimensions) {
  for (const auto [dim, value_dim] :
       {std::pair{1, 3}, {64, 64}, {72, 80}, {128, 128}, {192, 128}, {256, 256}}) {
    for (const int queries : {3, 45}) {  // few rows, and a query tile of many
      SCOPED_TRACE(testing::Message() << dim << "/" << value_dim << ", " << queries << " queries");
      const Layer layer(dtype(), 1, queries, 70, 3, 1, dim, value_dim);
      expect_same_as_cpu(
          [&](DeviceCopies& on) { layer.run(on, {.causal = true, .sinks = on(layer.sinks)}); });
    }
  }
}

TEST_P(CudaAttention, WindowsSkipTilesAndLeaveRowsEmpty) {
  const Layer longer_keys(dtype(), 2, 150, 290, 2, 2, 16, 16);
  expect_same_as_cpu([&](DeviceCopies& on) { longer_keys.run(on, {.window_left = 70, .window_right = 3}); });
  const Layer longer_queries(dtype(), 1, 150, 9, 4, 2, 16, 16);
  expect_same_as_cpu([&](DeviceCopies& on) { longer_queries.run(on, {.causal = true}); });
}

TEST_P(CudaAttention, SoftcapAlibiBiasAndDropout) {
  const Layer layer(dtype(), 2, 37, 75, 4, 2, 24, 24);
  const Array bias = random({1, 4, 37, 75});
  const Array dbias = make_blank({1, 4, 37, 75});
  Array slopes = floats({2, 4});
  for (int i = 0; i < 8; ++i) slopes.set(i, 0.01F * static_cast<float>(i));
  expect_same_as_cpu([&](DeviceCopies& on) {
    layer.run(on,
              {.scale = -0.3,
               .softcap = 2.5,
               .dropout_p = 0.25,
               .dropout_seed = 7,
               .alibi_slopes = on(slopes),
               .bias = on(bias)},
              on(dbias));
  });
}

TEST_P(CudaAttention, BiasThatARowsKeysShare) {
  const Layer layer(dtype(), 2, 20, 40, 2, 1, 8, 8);
  const Array bias = random({2, 20, 1});
  const Array dbias = make_blank({2, 20, 1});
  expect_same_as_cpu(
      [&](DeviceCopies& on) { layer.run(on, {.sinks = on(layer.sinks), .bias = on(bias)}, on(dbias)); });
}

TEST_P(CudaAttention, MaskedKeysAreNeverRead) {
  Layer layer(dtype(), 1, 4, 90, 2, 1, 16, 16);
  const Array ranges = Array::from_integers({1, 4, 2}, {0, 10, 50, 90, 7, 7, -5, 20});
  const Array mask(DType::kBool, {1, 90});
  for (const int key : {3, 64}) static_cast<std::byte*>(mask.get_view().data)[key] = std::byte{0};
  for (const int key : {3, 20, 33, 49, 64}) layer.poison_key(key);
  expect_same_as_cpu(
      [&](DeviceCopies& on) { layer.run(on, {.key_mask = on(mask), .key_range = on(ranges)}); });
}

TEST_P(CudaAttention, PackedSequencesWithEmptyOnesAndATail) {
  Layer layer(dtype(), 0, 120, 140, 10, 2, 16, 8);
  const Array query_offsets = Array::from_integers({6}, {0, 1, 1, 80, 100, 113});
  const Array key_offsets = Array::from_integers({6}, {0, 30, 35, 120, 120, 138});
  const Array used_queries = Array::from_integers({5}, {1, 0, 70, 20, 13});
  const Array used_keys = Array::from_integers({5}, {29, 5, 85, 0, 18});
  for (const int key : {29, 31, 139}) layer.poison_key(key);
  expect_same_as_cpu([&](DeviceCopies& on) {
    layer.run(on, {.causal = true,
                   .sinks = on(layer.sinks),
                   .cu_seqlens_q = on(query_offsets),
                   .cu_seqlens_k = on(key_offsets),
                   .seqused_q = on(used_queries),
                   .seqused_k = on(used_keys)});
  });
}

TEST_P(CudaAttention, PagedDecodingSplitsItsKeys) {
  const Layer layer(dtype(), 2, 2, 1, 8, 2, 64, 32);
  const Array k = random({9, 100, 2, 64});
  const Array v = random({9, 100, 2, 32});
  const Array table = Array::from_integers({2, 7}, {-1, 3, 0, 8, 5, 1, 7, 2, 4, 99, 99, 99, 99, 99});
  const Array lengths = Array::from_integers({2}, {693, 101});
  expect_same_as_cpu([&](DeviceCopies& on) {
    attention(on(layer.q), on(k), on(v), layer.result(on),
              {.causal = true,
               .window_left = 580,
               .sinks = on(layer.sinks),
               .seqused_k = on(lengths),
               .block_table = on(table)});
  });
}

TEST_P(CudaAttention, StridedAndMisalignedChannels) {
  const Layer layer(dtype(), 1, 20, 40, 2, 2, 41, 41);
  expect_same_as_cpu([&](DeviceCopies& on) {
    attention(slice_channels(on(layer.q), 0, 2, 20), slice_channels(on(layer.k), 1, 1, 20),
              slice_channels(on(layer.v), 40, -1, 13), {slice_channels(on(layer.out), 2, 3, 13)});
  });
}

TEST_P(CudaAttention, SparseListsInAnyOrder) {
  for (const auto [heads, lists, block_size] : {std::tuple{4, 1, 1}, {4, 2, 24}, {4, 4, 7}, {140, 2, 16}}) {
    const int queries = heads > 4 ? 2 : 9;
    Layer layer(dtype(), 1, queries, 100, heads, 2, 16, 16);
    std::vector<int32_t> blocks(queries * lists * 6);
    for (size_t i = 0; i < blocks.size(); ++i)
      blocks[i] = static_cast<int32_t>(i * i % (100 / block_size + 3)) - 1;
    const Array indices = Array::from_integers({1, queries, lists, 6}, blocks);
    expect_same_as_cpu([&](DeviceCopies& on) {
      layer.run_sparse(on, {on(indices), block_size}, {.causal = true, .sinks = on(layer.sinks)});
    });
    layer.is_deterministic = true;
    expect_same_as_cpu(
        [&](DeviceCopies& on) { layer.run_sparse(on, {on(indices), block_size}, {.causal = true}); });
  }
}

TEST_P(CudaAttention, SparseBlocksBeyondOneBitmap) {
  const Layer layer(dtype(), 1, 1, 70000, 2, 1, 2, 2);
  const Array indices = Array::from_integers({1, 1, 1, 6}, {69999, 5, 32768, 32767, 5, 65536});
  expect_same_as_cpu([&](DeviceCopies& on) {
    sparse_attention(on(layer.q), on(layer.k), on(layer.v), {on(indices), 1}, layer.result(on));
  });
}

TEST_P(CudaAttention, CompressedPrefillAndDecoding) {
  for (const auto [queries, length, heads] : {std::tuple{90, 90, 6}, {2, 1500, 32}, {2, 300, 140}}) {
    for (const nsa::Alignment alignment : {nsa::Alignment::kOverlap, nsa::Alignment::kCann}) {
      const nsa::Config config{4, 2, 8, 6, 1, 2, 16, alignment};
      const Layer layer(dtype(), 2, queries, config.entries(length) + 1, heads, 2, 16, 8);
      const Array lengths = Array::from_integers({2}, {length, length - 37});
      const Array indices(DType::kInt32, {2, queries, 2, 6});
      const Array scores = floats({2, queries, 2, length / 8 + 2});
      expect_same_as_cpu([&](DeviceCopies& on) {
        nsa::compressed_attention(on(layer.q), on(layer.k), on(layer.v), config, layer.result(on),
                                  {on(indices), on(scores)}, {.seqlens = on(lengths)});
        nsa::compressed_attention_backward(on(layer.q), on(layer.k), on(layer.v), config, layer.result(on),
                                           layer.gradients(on, false), {.seqlens = on(lengths)});
      });
    }
  }
}

TEST_P(CudaAttention, LatentDimensionsWithValuesAViewOfKeys) {
  const Layer layer(dtype(), 1, 3, 48, 16, 1, 576, 512);
  const Array pool = random({4, 16, 1, 576});
  const Array table = Array::from_integers({1, 3}, {3, 0, 2});
  const Array length = Array::from_integers({1}, {41});
  const Array indices = Array::from_integers({1, 3, 1, 4}, {7, 30, 2, -1, 40, 0, 1, 9, 33, 34, 35, 5});
  for (const bool is_paged : {false, true}) {
    for (const bool is_sparse : {false, true}) {
      expect_same_as_cpu([&](DeviceCopies& on) {
        const Tensor k = on(is_paged ? pool : layer.k);
        const Tensor v = slice_channels(k, 0, 1, 512);
        const AttentionOptions options{
            .causal = true, .seqused_k = on(length), .block_table = is_paged ? on(table) : Tensor{}};
        is_sparse ? sparse_attention(on(layer.q), k, v, {on(indices), 1}, layer.result(on), options)
                  : attention(on(layer.q), k, v, layer.result(on), options);
      });
    }
  }
}

TEST_P(CudaAttention, LatentGradientsRunOrNameTheSharedMemoryThatTheyLack) {
  const Layer layer(dtype(), 1, 3, 48, 16, 1, 576, 512);
  const Call train = [&](DeviceCopies& on) { layer.run(on, {.causal = true}); };
  if (get_limits().shared_bytes >= 160 << 10) return expect_same_as_cpu(train);
  DeviceCopies cuda(Device::kCuda);
  EXPECT_THROW(train(cuda), std::invalid_argument);
}

TEST_P(CudaAttention, NanStaysInItsDocument) {
  for (const int poisoned : {0, 1, 2, 3}) {
    Layer layer(dtype(), 1, 60, 60, 2, 1, 16, 16);
    Array& array = *std::array{&layer.q, &layer.k, &layer.v, &layer.dout}[poisoned];
    for (int64_t i = 0; i < array.get_view().stride(1); ++i)
      array.set(40 * array.get_view().stride(1) + i, kNaN);
    std::vector<int32_t> bounds;
    for (int query = 0; query < 60; ++query)
      bounds.insert(bounds.end(), {query < 27 ? 0 : 27, query < 27 ? 27 : 60});
    const Array ranges = Array::from_integers({1, 60, 2}, bounds);
    expect_same_as_cpu([&](DeviceCopies& on) {
      DeviceCopies unchecked(on(layer.q).device);  // the max of a row that is NaN is unspecified
      const AttentionResult result{on(layer.out), on(layer.lse), unchecked(layer.stats)};
      attention(on(layer.q), on(layer.k), on(layer.v), result, {.key_range = on(ranges)});
      attention_backward(on(layer.q), on(layer.k), on(layer.v), result, layer.gradients(on, false),
                         {.key_range = on(ranges)});
    });
  }
}

TEST_P(CudaAttention, SparseGradientsIterateOverKeyBlocks) {
  constexpr int kQueries = 2100;  // more than one chunk
  const Layer layer(dtype(), 1, kQueries, 96, 1, 1, 8, 8);
  std::vector<int32_t> blocks(kQueries, -1);
  for (int query = 0; query < kQueries; query += 41) blocks[query] = query % 4;
  const Array indices = Array::from_integers({1, kQueries, 1, 1}, blocks);
  const cuda::LaunchLog log;
  expect_same_as_cpu([&](DeviceCopies& on) { layer.run_sparse(on, {on(indices), 24}, {}); });
  EXPECT_EQ(log.count_launches("KeyGradients"), 1);
}

TEST_P(CudaAttention, DeterministicGradientsOfASharedBias) {
  Layer layer(dtype(), 2, 40, 150, 4, 2, 16, 16);
  layer.is_deterministic = true;
  const Array bias = random({1, 150});
  const Array dbias = make_blank({1, 150});
  const Call call = [&](DeviceCopies& on) { layer.run(on, {.bias = on(bias)}, on(dbias)); };
  expect_same_as_cpu(call);
  expect_repeatable(call);
}

TEST_P(CudaAttention, ScratchMemoryComesFromTheCallersAllocator) {
  static int live_count = 0;
  static int total_count = 0;
  const auto allocate = [](int64_t byte_count, int /*device_index*/, void* /*stream*/) {
    ++live_count, ++total_count;
    void* memory = to_device(std::vector<std::byte>(byte_count).data(), byte_count);
    return CudaAllocator::Allocation{memory, memory};
  };
  const CudaAllocator previous = set_cuda_allocator(
      {allocate, [](void* memory, void* /*stream*/) { --live_count, free_device(memory); }});
  const Layer layer(dtype(), 1, 40, 40, 2, 1, 16, 16);
  total_count = 0;
  expect_same_as_cpu([&](DeviceCopies& on) { layer.run(on, {}); });
  set_cuda_allocator(previous);
  EXPECT_GT(total_count, 0);
  EXPECT_EQ(live_count, 0);
}

INSTANTIATE_TEST_SUITE_P(EveryDtype, CudaAttention, list_dtypes());

}  // namespace
}  // namespace treadle::test
