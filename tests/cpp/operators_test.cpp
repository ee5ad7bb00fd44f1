#include "support.h"
#include "treadle/grouped.h"
#include "treadle/matmul.h"
#include "treadle/nsa.h"
#include "treadle/rotary.h"

namespace treadle::test {
namespace {

using Operators = OnEveryPath;
INSTANTIATE_TEST_SUITE_P(, Operators, list_isas_and_dtypes());

template <typename Function>
std::vector<double> tabulate_values(int64_t count, Function function) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = function(i);
  return values;
}

template <typename Function>
double sum_range(int64_t begin, int64_t end, Function function) {
  double sum = 0;
  for (int64_t i = begin; i < end; ++i) sum += function(i);
  return sum;
}

TEST_P(Operators, BaddbmmMatchesReferenceWithEveryGemmAlgorithm) {
  constexpr int64_t kInnerSize = 271;
  constexpr int64_t kColumns = 80;
  for (const int64_t row_count : {1, 3, 7, 20, 70}) {
    for (const bool transposed : {false, true}) {
      const Array a = make_random({1, row_count, kInnerSize});
      const Array b = make_random({kInnerSize * kColumns});
      const Array input = make_random({kColumns});
      const Array out = make_blank({1, row_count, kColumns});
      const Tensor view(b.get_view().data, get_dtype(), {1, kInnerSize, kColumns},
                        {0, transposed ? 1 : kColumns, transposed ? kInnerSize : 1});
      baddbmm(input, a, view, out, 2, 0.5);
      expect_accurate(out, tabulate_values(out.size(), [&](int64_t i) {
                        const auto compute_term = [&](int64_t k) {
                          return a[i / kColumns * kInnerSize + k] *
                                 b[k * view.stride(1) + i % kColumns * view.stride(2)];
                        };
                        return 2 * input[i % kColumns] + 0.5 * sum_range(0, kInnerSize, compute_term);
                      }));
    }
  }
}

TEST_P(Operators, GroupedOperatorsMatchReference) {
  const std::vector<int32_t> starts = {0, 5, 5, 600};
  const Array ends = Array::from_integers({3}, {5, 5, 600});
  const Array x = make_random({600, 19});
  const Array weight = make_random({3, 19, 19});
  const Array bias = make_random({3, 19});
  const auto get_group = [](int64_t i) { return i / 19 < 5 ? 0 : 2; };
  const Array out = make_blank({600, 19});
  grouped_bias_add(x, bias, {ends}, out);
  expect_accurate(
      out, tabulate_values(out.size(), [&](int64_t i) { return x[i] + bias[get_group(i) * 19 + i % 19]; }));

  grouped_matmul(x, weight, {}, {ends}, out);
  expect_accurate(out, tabulate_values(out.size(), [&](int64_t i) {
                    return sum_range(0, 19, [&](int64_t k) {
                      return x[i / 19 * 19 + k] * weight[(get_group(i) * 19 + k) * 19 + i % 19];
                    });
                  }));

  const Array dbias = make_blank({3, 19});
  grouped_bias_add_grad(x, {ends}, dbias);
  expect_accurate(dbias, tabulate_values(dbias.size(), [&](int64_t i) {
                    return sum_range(starts[i / 19], starts[i / 19 + 1],
                                     [&](int64_t row) { return x[row * 19 + i % 19]; });
                  }));

  const Array dweight = make_blank({3, 19, 19});
  grouped_matmul_weight_grad(x, out, {ends}, dweight);
  expect_accurate(dweight, tabulate_values(dweight.size(), [&](int64_t i) {
                    return sum_range(starts[i / 361], starts[i / 361 + 1], [&](int64_t row) {
                      return x[row * 19 + i / 19 % 19] * out[row * 19 + i % 19];
                    });
                  }));
}

TEST_P(Operators, PartialRotaryMatchesReference) {
  const Array x = make_random({1, 9, 1, 45});
  const Array cos(DType::kFloat32, {20, 19});
  const Array sin = cos;  // NOLINT(performance-unnecessary-copy-initialization): it is written
  rotary_tables(cos, sin);
  for (const bool interleaved : {false, true}) {
    const Array out = make_blank({1, 9, 1, 45});
    rotary(x, cos, sin, out, {.offset = 11, .interleaved = interleaved});
    expect_accurate(
        out, tabulate_values(out.size(), [&](int64_t i) {
          const int64_t channel = i % 45;
          if (channel >= 38) return x[i];
          const int64_t position = 11 + i / 45;
          const int64_t pair = interleaved ? channel / 2 : channel % 19;
          const int64_t sign = (interleaved ? channel % 2 == 0 : channel < 19) ? -1 : 1;
          const double angle = static_cast<double>(position) * std::pow(1e4, static_cast<double>(-pair) / 19);
          return x[i] * std::cos(angle) +
                 static_cast<double>(sign) * x[i - sign * (interleaved ? 1 : 19)] * std::sin(angle);
        }));
  }
}

TEST_P(Operators, CompressMatchesReference) {
  const Array x = make_random({1, 50, 1, 21});
  const Array weight = make_random({8, 1});
  const Array y = make_blank({1, 11, 1, 21});
  nsa::compress(x, weight, {.compress_block = 8, .compress_stride = 4}, y);
  expect_accurate(y, tabulate_values(y.size(), [&](int64_t i) {
                    return sum_range(0, 8, [&](int64_t offset) {
                      return weight[offset] * x[(i / 21 * 4 + offset) * 21 + i % 21];
                    });
                  }));
}

TEST_P(Operators, MergeAttentionMatchesReference) {
  const std::array outs = {make_random({20, 1, 21}), make_random({20, 1, 21})};
  const std::array lses = {Array::make_random(DType::kFloat32, {1, 20}),
                           Array::make_random(DType::kFloat32, {1, 20})};
  const Array out = make_blank({20, 1, 21});
  const Array lse(DType::kFloat32, {1, 20});
  merge_attention(std::array<AttentionPart, 2>{{{outs[0], lses[0]}, {outs[1], lses[1]}}}, {out, lse});
  const auto expected_lse = tabulate_values(
      20, [&](int64_t row) { return std::log(std::exp(lses[0][row]) + std::exp(lses[1][row])); });
  expect_accurate(lse, expected_lse);
  expect_accurate(out, tabulate_values(out.size(), [&](int64_t i) {
                    return sum_range(0, 2, [&](int64_t part) {
                      return outs[part][i] * std::exp(lses[part][i / 21] - expected_lse[i / 21]);
                    });
                  }));
}

}  // namespace
}  // namespace treadle::test
