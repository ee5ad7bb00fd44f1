// Sizes, strides and options at the limits of their ranges.

#include "support.h"
#include "treadle/grouped.h"
#include "treadle/nsa.h"

namespace treadle::test {
namespace {

constexpr DType kFloat = DType::kFloat32;
constexpr float kOne = 1;

// Returns the value 1, broadcast to (1, tokens, 1, 1).
Tensor make_ones(int64_t tokens) { return {&kOne, kFloat, {1, tokens, 1, 1}, {0, 0, 0, 0}}; }

TEST(Limits, OverflowingSizesAndStridesAreRejected) {
  const Array out(kFloat, {1, 1});
  const auto get_sum_error = [&](const Tensor& grad) {
    return get_error_message([&] { grouped_bias_add_grad(grad, {}, out); });
  };
  EXPECT_EQ(get_sum_error({&kOne, kFloat, {1, 2, 1}, {0, int64_t{1} << 62, 0}}),
            "grouped_bias_add_grad: grad must span at most 2^56 elements, but its strides span 9.22337e+18");
  // The product of these sizes wraps to 0.
  EXPECT_EQ(
      get_sum_error({nullptr, kFloat, {1, int64_t{1} << 62, 4}, {0, 0, 0}}),
      "grouped_bias_add_grad: grad must have at most 2^56 elements, but its sizes multiply to 1.84467e+19");
}

TEST(Limits, UnknownDTypeIsRejected) {
  Tensor q = make_ones(1);
  q.dtype = static_cast<DType>(200);
  EXPECT_EQ(get_error_message([&] { validate_attention(q, q, q); }),
            "attention: q must be float32, bfloat16 or float16, but is an unsupported dtype");
}

TEST(Limits, MisalignedSeedIsRejected) {
  const std::array<int64_t, 2> words{};
  const Tensor seed(reinterpret_cast<const char*>(words.data()) + 1, DType::kInt64, {});
  EXPECT_EQ(get_error_message([&] {
              validate_attention(make_ones(1), make_ones(1), make_ones(1), {.dropout_seed_offset = seed});
            }),
            "attention: seed must be aligned to its element size of 8 bytes");
}

TEST(Limits, BlockTableWithOverflowingTokenCountIsRejected) {
  const int32_t page = 0;
  const Tensor pool = make_ones(int64_t{1} << 32);
  const Array used = Array::from_integers({1}, {0});
  const AttentionOptions options{.seqused_k = used,
                                 .block_table = {&page, DType::kInt32, {1, int64_t{1} << 32}, {0, 0}}};
  EXPECT_EQ(get_error_message([&] { validate_attention(make_ones(1), pool, pool, options); }),
            "attention: block_table must cover at most 2^56 tokens per sequence, but covers 1.84467e+19");
}

TEST(Limits, ManyHugeSparseBlocksDoNotOverflow) {
  const int32_t block = 0;
  const Tensor keys = make_ones(int64_t{1} << 55);
  const BlockSelection selection{{&block, DType::kInt32, {1, 1, 1, 512}, {0, 0, 0, 0}}, keys.size(1)};
  const Array used = Array::from_integers({1}, {3});
  const Array out(kFloat, {1, 1, 1, 1});
  sparse_attention(make_ones(1), keys, keys, selection, {out}, {.seqused_k = used});
  EXPECT_EQ(out[0], 1);
}

// Iterating over all 2^31 coefficients of the block for each query would take an hour.
TEST(Limits, HugeSelectionBlockIsScoredWithinTheTimeout) {
  constexpr int64_t kTokens = 300;
  const nsa::Config config{
      .compress_block = 1, .compress_stride = 1, .select_block = std::numeric_limits<int32_t>::max()};
  const Array out(kFloat, {1, kTokens, 1, 1});
  const Array indices(DType::kInt32, {1, kTokens, 1, config.select_count});
  const Array scores(kFloat, {1, kTokens, 1, 1});
  nsa::compressed_attention(make_ones(kTokens), make_ones(kTokens), make_ones(kTokens), config, {out},
                            {indices, scores});
  expect_accurate(scores, std::vector<double>(kTokens, 1));
}

}  // namespace
}  // namespace treadle::test
