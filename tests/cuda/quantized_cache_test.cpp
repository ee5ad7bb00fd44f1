// Quantized KV caches, in every dtype of the queries and both 8-bit formats.

#include "core/quantized_elements.h"
#include "layer.h"
#include "treadle/nsa.h"

namespace treadle::test {
namespace {

constexpr std::array kFormats = {DType::kInt8, DType::kFloat8E4M3};

std::byte* get_bytes(const Array& array) { return static_cast<std::byte*>(array.get_view().data); }

// Starts with NaN scales, and for fp8 with NaN codes.
struct Cache {
  Array codes, scales;

  Cache(DType format, int64_t pages, int64_t slots, int64_t heads, int64_t dim)
      : codes(format, {pages, slots, heads, dim}), scales(floats({pages, slots, heads, 1})) {}

  // Quantizes `values` by the rules of core/quantized_elements.h.
  Cache(DType format, const Array& values)
      : Cache(format, values.get_view().size(0), values.get_view().size(1), values.get_view().size(2),
              values.get_view().size(3)) {
    for (int64_t row = 0; row < scales.size(); ++row) quantize_row(row, values, row);
  }

  void quantize_row(int64_t row, const Array& values, int64_t source_row) {
    const DType format = codes.get_view().dtype;
    const int64_t dim = codes.get_view().size(-1);
    const auto get_value = [&](int64_t i) { return static_cast<float>(values[source_row * dim + i]); };
    float max_abs = 0;
    for (int64_t i = 0; i < dim; ++i)
      max_abs = std::isnan(get_value(i)) ? kInfinity : std::max(max_abs, std::fabs(get_value(i)));
    const float scale = select_scale(max_abs, format);
    scales.set(row, scale);
    for (int64_t i = 0; i < dim; ++i) {
      const float value = get_value(i) / get_divisor(scale);
      std::byte* to = get_bytes(codes) + row * dim + i;
      format == DType::kInt8 ? write(to, Int8::round(value)) : write(to, Float8::round(value));
    }
  }

  // `token` counts over the whole storage.
  void multiply_scales(int64_t token, float factor) {
    const int64_t heads = scales.get_view().size(2);
    for (int64_t i = token * heads; i < (token + 1) * heads; ++i)
      scales.set(i, static_cast<float>(scales[i]) * factor);
  }
  void poison_token(int64_t token) {
    multiply_scales(token, kNaN);
    std::fill_n(get_bytes(codes) + token * codes.get_view().stride(1), codes.get_view().stride(1),
                std::byte{0xff});
  }
};

// Random values whose magnitude varies from token to token and from head to head.
Cache make_random_cache(DType format, int64_t pages, int64_t slots, int64_t heads, int64_t dim) {
  Cache cache(format, Array::make_random(DType::kFloat32, {pages, slots, heads, dim}));
  for (int64_t i = 0; i < cache.scales.size(); ++i)
    cache.scales.set(i,
                     static_cast<float>(cache.scales[i]) * (0.25F + 0.25F * static_cast<float>(i * i % 7)));
  return cache;
}

// The arguments of an attention call, on one device.
struct Arguments {
  Tensor q, k, v;
  AttentionResult result;
  AttentionOptions options;

  void run() const { attention(q, k, v, result, options); }
};

class CudaQuantizedCache : public OnCuda {
 protected:
  // Also checks that the decoding kernel runs if `is_decode` and q is 16-bit, and otherwise the general one.
  static void expect_attention(const Layer& layer, const Cache& k, const Cache& v, bool is_decode,
                               const std::function<void(Arguments&, DeviceCopies&)>& call) {
    const cuda::LaunchLog log;
    expect_same_as_cpu([&](DeviceCopies& on) {
      DeviceCopies unchecked(on(layer.q).device);
      Arguments arguments{on(layer.q),
                          unchecked(k.codes),
                          unchecked(v.codes),
                          {on(layer.out), on(layer.lse)},
                          {.k_scales = unchecked(k.scales), .v_scales = unchecked(v.scales)}};
      call(arguments, on);
    });
    const bool expects_decode = is_decode && dtype() != DType::kFloat32;
    EXPECT_EQ(log.count_launches("Decode") > 0, expects_decode);
    EXPECT_EQ(log.count_launches("GeneralForward") > 0, !expects_decode);
  }

  static void expect_same_bytes(const std::vector<Array>& actual,
                                std::initializer_list<const Array*> expected) {
    for (int index = 0; const Array* array : expected) {
      const int64_t byte_count = array->size() * size_of(array->get_view().dtype);
      EXPECT_EQ(std::memcmp(get_bytes(actual[index]), get_bytes(*array), byte_count), 0)
          << "tensor " << index;
      ++index;
    }
  }
};

TEST_P(CudaQuantizedCache, EveryBucketOfHeadDimensions) {
  for (const DType format : kFormats) {
    for (const auto& [dim, value_dim] : {std::pair{1, 3}, {64, 64}, {80, 112}, {192, 128}, {256, 256}}) {
      const Cache k = make_random_cache(format, 1, 70, 1, dim);
      const Cache v = make_random_cache(format, 1, 70, 1, value_dim);
      for (const int queries : {4, 12}) {
        SCOPED_TRACE(testing::Message() << dim << "/" << value_dim << ", " << queries << " queries");
        const Layer layer(dtype(), 1, queries, 1, 3, 1, dim, value_dim);
        expect_attention(layer, k, v, queries == 4 && dim > 1, [&](Arguments& arguments, DeviceCopies& on) {
          arguments.options.causal = true;
          arguments.options.sinks = on(layer.sinks);
          arguments.run();
        });
      }
    }
  }
}

TEST_P(CudaQuantizedCache, PagedDecodingNeverReadsUnusedSlots) {
  const Layer layer(dtype(), 2, 2, 1, 8, 2, 32, 16);
  const Array table = Array::from_integers({2, 7}, {-1, 3, 0, 8, 5, 1, 7, 2, 4, 99, 99, 99, 99, 99});
  const Array lengths = Array::from_integers({2}, {693, 101});
  for (const DType format : kFormats) {
    Cache k = make_random_cache(format, 9, 100, 2, 32);
    Cache v = make_random_cache(format, 9, 100, 2, 16);
    for (const int token : {310, 401, 402, 499, 600, 793, 799}) k.poison_token(token), v.poison_token(token);
    expect_attention(layer, k, v, true, [&](Arguments& arguments, DeviceCopies& on) {
      arguments.options.causal = true;
      arguments.options.window_left = 580;
      arguments.options.seqused_k = on(lengths);
      arguments.options.block_table = on(table);
      arguments.run();
    });
  }
}

TEST_P(CudaQuantizedCache, LongDecodingSplitsItsKeysAndSkipsMaskedOnes) {
  const Layer layer(dtype(), 1, 1, 1, 4, 1, 16, 16);
  Cache k = make_random_cache(DType::kFloat8E4M3, 1, 1500, 1, 16);
  Cache v = make_random_cache(DType::kFloat8E4M3, 1, 1500, 1, 16);
  const Array mask(DType::kBool, {1, 1500});
  for (int key = 0; key < 1500; key += key < 70 ? 1 : 37) {
    get_bytes(mask)[key] = std::byte{0};
    k.poison_token(key), v.poison_token(key);
  }
  Array slopes = floats({4});
  for (int i = 0; i < 4; ++i) slopes.set(i, 0.002F * static_cast<float>(i));
  expect_attention(layer, k, v, true, [&](Arguments& arguments, DeviceCopies& on) {
    arguments.options.softcap = 3;
    arguments.options.alibi_slopes = on(slopes);
    arguments.options.key_mask = on(mask);
    arguments.run();
  });
}

TEST_P(CudaQuantizedCache, PackedPrefillWithDropout) {
  const Layer layer(dtype(), 0, 80, 1, 4, 2, 16, 16);
  Cache k = make_random_cache(DType::kInt8, 1, 140, 2, 16);
  Cache v = make_random_cache(DType::kInt8, 1, 140, 2, 16);
  for (const int token : {29, 139}) k.poison_token(token), v.poison_token(token);
  const Array query_offsets = Array::from_integers({4}, {0, 1, 1, 75});
  const Array key_offsets = Array::from_integers({4}, {0, 30, 35, 139});
  const Array used_keys = Array::from_integers({3}, {29, 5, 104});
  expect_attention(layer, k, v, false, [&](Arguments& arguments, DeviceCopies& on) {
    for (Tensor* tensor :
         {&arguments.k, &arguments.v, &arguments.options.k_scales, &arguments.options.v_scales}) {
      *tensor = Tensor(tensor->data, tensor->dtype, {140, 2, tensor->size(3)});
      tensor->device = arguments.q.device;
    }
    arguments.options.causal = true;
    arguments.options.dropout_p = 0.25;
    arguments.options.cu_seqlens_q = on(query_offsets);
    arguments.options.cu_seqlens_k = on(key_offsets);
    arguments.options.seqused_k = on(used_keys);
    arguments.run();
  });
}

TEST_P(CudaQuantizedCache, StridedChannelsWithBiasAndKeyRanges) {
  const Layer layer(dtype(), 1, 2, 1, 2, 2, 20, 13);
  Cache cache = make_random_cache(DType::kFloat8E4M3, 1, 60, 2, 41);
  cache.poison_token(20);
  const Array bias = random({2, 60});
  const Array ranges = Array::from_integers({1, 2, 2}, {0, 10, 25, 60});
  expect_attention(layer, cache, cache, false, [&](Arguments& arguments, DeviceCopies& on) {
    arguments.k = slice_channels(arguments.k, 1, 2, 20);
    arguments.v = slice_channels(arguments.v, 40, -1, 13);
    arguments.options.bias = on(bias);
    arguments.options.key_range = on(ranges);
    arguments.run();
  });
}

TEST_P(CudaQuantizedCache, LatentDimensionsWithValuesAViewOfKeys) {
  const Layer layer(dtype(), 1, 1, 1, 16, 1, 576, 512);
  const Cache cache = make_random_cache(DType::kFloat8E4M3, 1, 20, 1, 576);
  expect_attention(layer, cache, cache, false, [&](Arguments& arguments, DeviceCopies& /*on*/) {
    arguments.v = slice_channels(arguments.k, 0, 1, 512);
    arguments.run();
  });
}

// The first key's V scale is 2^30 times the others', and its probability is about 2^-30 of theirs.
TEST_P(CudaQuantizedCache, ScalesAndQueriesOutsideTheRangeOfFloat16) {
  const auto [query_factor, small_factor, large_factor] = dtype() == DType::kFloat16
                                                              ? std::array{0x1p-6F, 0x1p-8F, 0x1p10F}
                                                              : std::array{0x1p-50F, 0x1p-60F, 0x1p60F};
  Array keys = Array::make_random(DType::kFloat32, {1, 150, 1, 16});
  for (int i = 0; i < 16; ++i) keys.set(i, i == 0 ? -21 : 0);
  Cache k(DType::kInt8, keys);
  for (int token = 0; token < 150; ++token) k.multiply_scales(token, 1 / query_factor);
  for (const auto& [queries, value_factor] :
       {std::pair{1, small_factor}, {1, large_factor}, {17, small_factor}, {17, large_factor}}) {
    Layer layer(dtype(), 1, queries, 1, 2, 1, 16, 16);
    for (int64_t i = 0; i < layer.q.size(); ++i)
      layer.q.set(i, query_factor * (i % 16 == 0 ? 4 : static_cast<float>(layer.q[i])));
    Cache v = make_random_cache(DType::kInt8, 1, 150, 1, 16);
    v.multiply_scales(0, 0x1p30F);
    for (int token = 0; token < 150; ++token)
      v.multiply_scales(token, token % 3 == 0 ? -value_factor : value_factor);
    expect_attention(layer, k, v, queries == 1,
                     [](Arguments& arguments, DeviceCopies& /*on*/) { arguments.run(); });
  }
}

TEST_P(CudaQuantizedCache, NanInAVisibleKeyReachesOnlyItsHead) {
  for (const int queries : {1, 33}) {
    const Layer layer(dtype(), 1, queries, 1, 4, 4, 16, 16);
    const Cache k = make_random_cache(DType::kFloat8E4M3, 1, 40, 4, 16);
    Cache v = make_random_cache(DType::kFloat8E4M3, 1, 40, 4, 16);
    get_bytes(k.codes)[(35 * 4 + 0) * 16 + 5] = std::byte{0x7f};
    get_bytes(v.codes)[(2 * 4 + 1) * 16 + 6] = std::byte{0xff};
    v.scales.set(9 * 4 + 2, kNaN);
    expect_attention(layer, k, v, queries == 1,
                     [](Arguments& arguments, DeviceCopies& /*on*/) { arguments.run(); });
  }
}

TEST_P(CudaQuantizedCache, SparseAttention) {
  for (const auto& [format, heads, block_size] :
       {std::tuple{DType::kInt8, 4, 7}, {DType::kFloat8E4M3, 80, 64}}) {
    const Layer layer(dtype(), 1, 2, 1, heads, 2, 16, 16);
    Cache k = make_random_cache(format, 1, 4 * block_size - 3, 2, 16);
    Cache v = make_random_cache(format, 1, 4 * block_size - 3, 2, 16);
    k.poison_token(block_size), v.poison_token(block_size);
    const Array indices = Array::from_integers({1, 2, 2, 3}, {3, 0, 2, 2, -1, 2, 0, 3, -1, -1, -1, -1});
    expect_attention(layer, k, v, heads == 4, [&](Arguments& arguments, DeviceCopies& on) {
      arguments.options.causal = true;
      sparse_attention(arguments.q, arguments.k, arguments.v, {on(indices), block_size}, arguments.result,
                       arguments.options);
    });
  }
}

TEST_P(CudaQuantizedCache, CompressedAttentionWithScoresAndTopK) {
  const nsa::Config config{4, 2, 8, 6, 1, 2, 16};
  for (const auto& [format, queries, length] :
       {std::tuple{DType::kInt8, 1, 900}, {DType::kFloat8E4M3, 2, 300}, {DType::kFloat8E4M3, 40, 120}}) {
    const int64_t entries = config.entries(length) + 1;
    const Layer layer(dtype(), 1, queries, 1, 16, 2, 16, 16);
    Cache k = make_random_cache(format, 1, entries, 2, 16);
    Cache v = make_random_cache(format, 1, entries, 2, 16);
    k.poison_token(entries - 1), v.poison_token(entries - 1);
    const Array lengths = Array::from_integers({1}, {length});
    const Array indices(DType::kInt32, {1, queries, 2, 6});
    const Array scores = floats({1, queries, 2, length / 8 + 2});
    expect_attention(layer, k, v, queries <= 2, [&](Arguments& arguments, DeviceCopies& on) {
      nsa::compressed_attention(arguments.q, arguments.k, arguments.v, config, arguments.result,
                                {on(indices), on(scores)},
                                {.seqlens = on(lengths),
                                 .k_scales = arguments.options.k_scales,
                                 .v_scales = arguments.options.v_scales});
    });
  }
}

TEST_P(CudaQuantizedCache, AppendWritesTheExactCodesAndScales) {
  constexpr int kHeads = 3;
  const Array table = Array::from_integers({2, 2}, {3, 0, 1, -1});
  const Array offsets = Array::from_integers({3}, {0, 3, 4});
  const Array start = Array::from_integers({2}, {2, 1});
  const std::array slots = {14, 15, 0, 5};
  for (const DType format : kFormats) {
    for (const auto& [dim, value_dim] : {std::pair{128, 64}, {301, 3}}) {
      Array k = random({5, kHeads, dim});
      Array v = random({5, kHeads, value_dim});
      k.set(dim - 1, kNaN);
      k.set(dim + 2, -kInfinity);
      for (int i = 0; i < value_dim; ++i) v.set(i, 0), v.set(value_dim + i, 0x1p-130F);
      Cache k_cache(format, 4, 4, kHeads, dim);
      Cache v_cache(format, 4, 4, kHeads, value_dim);
      DeviceCopies on(Device::kCuda);
      for (const Array* array : {&k_cache.codes, &k_cache.scales, &v_cache.codes, &v_cache.scales})
        on(*array);
      append_kv(on(k_cache.codes), on(v_cache.codes), on(k), on(v),
                {on(start), on(table), on(offsets), on(k_cache.scales), on(v_cache.scales)});
      for (int row = 0; row < 4 * kHeads; ++row) {
        k_cache.quantize_row(slots[row / kHeads] * kHeads + row % kHeads, k, row);
        v_cache.quantize_row(slots[row / kHeads] * kHeads + row % kHeads, v, row);
      }
      expect_same_bytes(on.copy_results(),
                        {&k_cache.codes, &k_cache.scales, &v_cache.codes, &v_cache.scales});
    }
  }
}

// The tokens are small integers with a scale of 2, so every mean is exact in every dtype.
TEST_P(CudaQuantizedCache, AppendCompressedReadsAndWritesQuantizedCaches) {
  constexpr int kDim = 270;
  const nsa::Config config{4, 2, 8, 6, 1, 2, 16};
  const Array start = Array::from_integers({1}, {0});
  const Array lengths = Array::from_integers({1}, {8});
  for (const DType format : kFormats) {
    Array tokens = make_blank({1, 8, 2, kDim});
    Cache quantized_tokens(format, 1, 8, 2, kDim);
    for (int i = 0; i < tokens.size(); ++i) {
      const auto code = static_cast<float>(i * i % 29 - 14);
      tokens.set(i, 2 * code);
      quantized_tokens.scales.set(i / kDim, 2);
      std::byte* to = get_bytes(quantized_tokens.codes) + i;
      format == DType::kInt8 ? write(to, Int8::round(code)) : write(to, Float8::round(code));
    }
    const Array expected = make_blank({1, 3, 2, kDim});
    nsa::append_compressed(expected, tokens, {}, config, {start, lengths});
    const Cache quantized_expected(format, expected);

    const Array from_quantized = make_blank({1, 3, 2, kDim});
    const std::array outputs = {Cache(format, 1, 3, 2, kDim), Cache(format, 1, 3, 2, kDim)};
    DeviceCopies on(Device::kCuda);
    for (const Array* array :
         {&from_quantized, &outputs[0].codes, &outputs[0].scales, &outputs[1].codes, &outputs[1].scales})
      on(*array);
    const Tensor scales = on(quantized_tokens.scales);
    nsa::append_compressed(on(from_quantized), on(quantized_tokens.codes), {}, config,
                           {.start = on(start), .seqlens = on(lengths), .cache_scales = scales});
    for (const int i : {0, 1}) {
      nsa::append_compressed(on(outputs[i].codes), on(i == 0 ? tokens : quantized_tokens.codes), {}, config,
                             {.start = on(start),
                              .seqlens = on(lengths),
                              .cache_scales = i == 0 ? Tensor{} : scales,
                              .cache_cmp_scales = on(outputs[i].scales)});
    }
    expect_same_bytes(on.copy_results(), {&expected, &quantized_expected.codes, &quantized_expected.scales,
                                          &quantized_expected.codes, &quantized_expected.scales});
  }
}

INSTANTIATE_TEST_SUITE_P(EveryDtype, CudaQuantizedCache, list_dtypes());

}  // namespace
}  // namespace treadle::test
