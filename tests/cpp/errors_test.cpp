// Error messages, and the arguments that only a C++ caller can pass: its own outputs, and negative strides.

#include "support.h"
#include "treadle/attention.h"

namespace treadle::test {
namespace {

TEST(Errors, InvalidOutputIsNamedAndNotWritten) {
  const Array x = Array::make_random(DType::kFloat32, {1, 3, 2, 4});
  const Array out(DType::kFloat32, {1, 3, 2, 4});
  const Array lse(DType::kFloat32, {1, 3, 2});
  EXPECT_EQ(get_error_message([&] { attention(x, x, x, {}); }), "attention: out is required");
  EXPECT_EQ(get_error_message([&] { attention(x, x, x, {x}); }),
            "attention: out is an output, so it must not overlap q in memory");
  EXPECT_EQ(get_error_message([&] { attention(x, x, x, {out, lse}); }),
            "attention: lse must have shape (1, 2, 3), but has (1, 3, 2)");
  const Tensor self_overlapping(out.get_view().data, DType::kFloat32, {1, 3, 2, 4}, {0, 4, 4, 1});
  EXPECT_EQ(get_error_message([&] { attention(x, x, x, {self_overlapping}); }),
            "attention: out is an output, so it must not overlap itself in memory");
  EXPECT_TRUE(std::isnan(out[0]));
}

TEST(Errors, InvalidViewConstructionReportsTheValues) {
  EXPECT_EQ(get_error_message([] { return Tensor(nullptr, DType::kFloat32, {1, 1, 1, 1, 1, 1}); }),
            "Tensor: shape must have at most 5 axes, but has 6");
  EXPECT_EQ(get_error_message([] { return Tensor(nullptr, DType::kFloat32, {1, 1, 1}, {1, 1}); }),
            "Tensor: strides has 2 entries, but shape has 3 axes");
  EXPECT_EQ(get_error_message([] { return Tensor(nullptr, DType::kFloat32, {1, 1}).transposed(0, 2); }),
            "Tensor::transposed: first_axis is 0 and second_axis is 2, but both must be in [0, 2)");
}

TEST(Errors, MessagesListExpectedShapesAndDTypes) {
  const Array x = Array::make_random(DType::kFloat32, {1, 1, 1, 4});
  const Array integers = Array::from_integers({1, 1}, {0});
  EXPECT_EQ(get_error_message([&] { validate_attention(x, x, x, {.seqused_k = x}); }),
            "attention: seqused_k must be int32 or int64, but is float32");
  EXPECT_EQ(get_error_message([&] { validate_attention(x, x, x, {.key_mask = integers}); }),
            "attention: key_mask must be bool, but is int32");
  const Array seed(DType::kInt64, {1});
  EXPECT_EQ(get_error_message([&] { validate_attention(x, x, x, {.dropout_seed_offset = seed}); }),
            "attention: seed must have shape (), but has (1)");
  const Array v(DType::kFloat32, {1, 2, 1, 4});
  EXPECT_EQ(get_error_message([&] { validate_attention(x, x, v); }),
            "attention: v must have shape (1, 1, 1, any), but has (1, 2, 1, 4)");
}

TEST(Errors, SparseAttentionRejectsUnsupportedOptions) {
  const Array x = Array::make_random(DType::kFloat32, {1, 1, 1, 4});
  const Array out(DType::kFloat32, {1, 1, 1, 4});
  const Array indices = Array::from_integers({1, 1, 1, 1}, {0});
  EXPECT_THROW(sparse_attention(x, x, x, {indices, 1}, {out}, {.softcap = 2}), std::invalid_argument);
}

TEST(Errors, InterleavedViewsOfOneBufferDoNotOverlap) {
  const Array buffer = Array::make_random(DType::kFloat32, {1, 1, 3, 8});
  auto* data = static_cast<float*>(buffer.get_view().data);
  const Tensor x(data, DType::kFloat32, {1, 1, 3, 4}, {0, 0, 8, 1});
  attention(x, x, x, {Tensor(data + 4, DType::kFloat32, {1, 1, 3, 4}, {0, 0, 8, 1})});
  EXPECT_EQ(buffer[4], buffer[0]);
  EXPECT_THROW(attention(x, x, x, {Tensor(data + 3, DType::kFloat32, {1, 1, 3, 4}, {0, 0, 8, 1})}),
               std::invalid_argument);
}

TEST(Errors, NegativeStridesAreSupported) {
  const std::array<float, 2> values = {1, 3};
  const std::array<float, 2> keys = {100, 0};
  const float one = 1;
  float out = 0;
  attention(Tensor(&one, DType::kFloat32, {1, 1, 1, 1}), Tensor(keys.data(), DType::kFloat32, {1, 2, 1, 1}),
            Tensor(&values[1], DType::kFloat32, {1, 2, 1, 1}, {0, -1, 0, 1}),
            {Tensor(&out, DType::kFloat32, {1, 1, 1, 1})});
  EXPECT_EQ(out, 3);
}

}  // namespace
}  // namespace treadle::test
