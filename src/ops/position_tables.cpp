// Tables that are computed once, on the CPU: rotary angles and ALiBi slopes.

#include <bit>
#include <cmath>

#include "cpu/parallel_ranges.h"
#include "cpu/scratch.h"
#include "ops/check.h"
#include "treadle/rotary.h"

namespace treadle {

void rotary_tables(const Tensor& cos, const Tensor& sin, double base) {
  const Check check("rotary_tables");
  check.require_cpu({"cos", cos});
  check.require_tensor({"cos", cos}, DType::kFloat32, {kAny, kAny});
  check.require_like({"sin", sin}, cos);
  check.require_true(base > 0 && std::isfinite(base), "base must be positive and finite, but is {}", base);
  check.require_no_overlap({{"cos", cos}, {"sin", sin}}, {});
  const View<2> cosines(cos);
  const View<2> sines(sin);
  const int64_t pairs = cos.size(1);
  std::vector<double> frequencies(pairs);
  for (int64_t i = 0; i < pairs; ++i)
    frequencies[i] = std::pow(base, -static_cast<double>(i) / static_cast<double>(pairs));
  const auto fill = [&](int64_t /*run*/, Interval positions) {
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double angle = static_cast<double>(position) * frequencies[i];
        cosines.get_row(position).set(i, static_cast<float>(std::cos(angle)));
        sines.get_row(position).set(i, static_cast<float>(std::sin(angle)));
      }
    }
  };
  cpu::parallel_for_ranges(
      1, pairs * cpu::kCacheLine, [&](int64_t /*run*/) { return Interval{0, cos.size(0)}; }, fill);
}

void alibi_slopes(const Tensor& slopes) {
  const Check check("alibi_slopes");
  check.require_cpu({"slopes", slopes});
  check.require_tensor({"slopes", slopes}, DType::kFloat32, {kAny});
  check.require_no_overlap({{"slopes", slopes}}, {});
  const auto power_of_two = static_cast<double>(std::bit_floor(static_cast<uint64_t>(slopes.size(0))));
  for (int64_t head = 0; head < slopes.size(0); ++head) {
    const auto index = static_cast<double>(head);
    const double exponent = index < power_of_two ? 8 * (index + 1) : 4 * (2 * (index - power_of_two) + 1);
    View<1>(slopes).get_row().set(head, static_cast<float>(std::exp2(-exponent / power_of_two)));
  }
}

}  // namespace treadle
