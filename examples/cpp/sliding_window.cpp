// Causal attention with sinks and a window of four keys, over plain vectors.

#include <treadle/attention.h>
#include <treadle/runtime.h>

#include <cmath>
#include <exception>
#include <iostream>
#include <numeric>
#include <print>
#include <vector>

int main() try {
  constexpr int64_t kTokens = 8;
  constexpr auto kFloat = treadle::DType::kFloat32;
  const std::vector<float> zeros(kTokens);  // every score is 0, so a query averages its visible values
  const float sink = 0;                     // one more key, whose value is 0
  std::vector<float> values(kTokens);
  std::vector<float> out(kTokens);
  std::ranges::iota(values, 1);

  // A Tensor is a view: (batch, seq, heads, dim).
  const auto make_view = [&](const std::vector<float>& data) {
    return treadle::Tensor(data.data(), kFloat, {1, kTokens, 1, 1});
  };
  treadle::attention(make_view(zeros), make_view(zeros), make_view(values), {.out = make_view(out)},
                     {.causal = true, .window_left = 3, .sinks = treadle::Tensor(&sink, kFloat, {1})});

  std::println("treadle {} on {}: {::.4g}", treadle::version(), treadle::cpu_path(), out);
  return std::abs(out.back() - (5 + 6 + 7 + 8) / 5.0) < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
