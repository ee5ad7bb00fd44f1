#include "support.h"
#include "treadle/attention.h"
#include "treadle/quantized.h"

namespace treadle::test {
namespace {

constexpr int64_t kCapacity = 140;
constexpr int64_t kKeyCount = 135;
constexpr int64_t kKvHeadCount = 2;

// Its unused slots keep the NaN scales and elements of a new Array.
struct Cache {
  Array data, scales;

  Cache(DType dtype, int64_t dim)
      : data(dtype, {1, kCapacity, kKvHeadCount, dim}),
        scales(DType::kFloat32, {1, kCapacity, kKvHeadCount, 1}) {}

  Array dequantize() const {
    Array values(DType::kFloat32, {1, kCapacity, kKvHeadCount, data.get_view().size(-1)});
    dequantize_tensor({data, scales}, values);
    return values;
  }
};

class QuantizedCache : public OnEveryPath {
 protected:
  // Compares with fp32 attention over the dequantized cache.
  static void expect_accurate_attention(DType format, int64_t query_count, int64_t group_size, int64_t dim) {
    SCOPED_TRACE(testing::Message() << query_count << " queries, " << group_size << " heads per group, dim "
                                    << dim);
    const Cache k(format, dim);
    const Cache v(format, dim);
    append_kv(k.data, v.data, make_random({1, kKeyCount, kKvHeadCount, dim}),
              make_random({1, kKeyCount, kKvHeadCount, dim}),
              {.start = Array::from_integers({1}, {0}), .k_scales = k.scales, .v_scales = v.scales});
    const std::initializer_list<int64_t> shape = {1, query_count, group_size * kKvHeadCount, dim};
    const Array q = make_random(shape);
    const Array out = make_blank(shape);
    const Array lengths = Array::from_integers({1}, {kKeyCount});
    attention(q, k.data, v.data, {.out = out},
              {.causal = true, .seqused_k = lengths, .k_scales = k.scales, .v_scales = v.scales});

    Array float_q(DType::kFloat32, shape);
    for (int64_t i = 0; i < q.size(); ++i) float_q.set(i, static_cast<float>(q[i]));
    const Array expected(DType::kFloat32, shape);
    attention(float_q, k.dequantize(), v.dequantize(), {.out = expected},
              {.causal = true, .seqused_k = lengths});
    expect_accurate(out, expected.to_vector());
  }
};

TEST_P(QuantizedCache, AttentionMatchesTheDequantizedCache) {
  for (const DType format : {DType::kInt8, DType::kFloat8E4M3}) {
    for (const int64_t dim : {37, 128}) {
      for (const int64_t group_size : {1, 2, 3, 5, 8}) expect_accurate_attention(format, 1, group_size, dim);
      expect_accurate_attention(format, 20, 2, dim);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(EveryPath, QuantizedCache, list_isas_and_dtypes());

TEST(QuantizedCacheErrors, ScalesOfTheWrongShapeAreRejected) {
  const Cache cache(DType::kInt8, 8);
  const Array q = Array::make_random(DType::kFloat32, {1, 1, kKvHeadCount, 8});
  const Array out(DType::kFloat32, {1, 1, kKvHeadCount, 8});
  const Array scales(DType::kFloat32, {1, kCapacity, 1, 1});
  EXPECT_EQ(get_error_message([&] {
              attention(q, cache.data, cache.data, {.out = out},
                        {.k_scales = cache.scales, .v_scales = scales});
            }),
            "attention: v_scales must have shape (1, 140, 2, 1), but has (1, 140, 1, 1)");
}

}  // namespace
}  // namespace treadle::test
