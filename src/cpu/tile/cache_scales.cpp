#include "cpu/tile/cache_scales.h"

#include "core/attention_problem.h"
#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

template <int Lanes = kMaxGemvRows>
Floats scale_lines(float* data, int64_t lanes, int64_t key_count, const float* scales, Floats factors) {
  if constexpr (Lanes > 1) {
    if (lanes < Lanes) return scale_lines<Lanes / 2>(data, lanes, key_count, scales, factors);
  }
  Floats max_abs{};
  for (uint64_t index = 0; index < static_cast<uint64_t>(key_count) * Lanes; index += kLanes) {
    const float* first = scales + index / Lanes;
    const Floats key_scales = Lanes >= kLanes
                                  ? splat(*first)
                                  : shuffle<[](int lane) { return lane / Lanes; }>(load(first), load(first));
    const Floats products = load(data + index) * factors * key_scales;
    store(data + index, products);
    max_abs = max(max_abs, abs(products));
  }
  return reduce_max(max_abs, Lanes);
}

}  // namespace

float gather_scales(const RowSet& scales, float* to) {
  const RowSet rows = scales;  // a copy, which the stores cannot alias
  for (int64_t row = 0; row < rows.count; ++row) to[row] = read<float>(rows.get_address(row));
  store(to + rows.count, Floats{});
  Floats max_abs{};
  for (int64_t row = 0; row < rows.count; row += kLanes) {
    const Floats magnitudes = abs(load(to + row));
    max_abs = max(max_abs, magnitudes < kInfinity ? magnitudes : splat(kInfinity));
  }
  return reduce_max(max_abs)[0];
}

void zero_nonfinite_scales(float* scales, int64_t count) {
  for (int64_t row = 0; row < count; row += kLanes)
    store(scales + row, abs(load(scales + row)) < kInfinity ? load(scales + row) : Floats{});
}

Floats scale_by_key(float* data, int64_t lanes, int64_t key_count, const float* scales, Floats factors) {
  return scale_lines(data, lanes, key_count, scales, factors);
}

RowSet dequantize_rows(const RowSet& rows, const RowSet& scales, float* buffer) {
  const int64_t stride = pad_to_vectors(rows.width);
  dispatch_format<ByteFormats>(rows.dtype, rows.has_full_vectors(), [=]<typename Element>(Element) {
    for (int64_t index = 0; index < rows.count; ++index) {
      const Row row = rows[index];
      const auto scale = read<float>(scales.get_address(index));
      for (int64_t first = 0; first < rows.width; first += kLanes)
        store(buffer + index * stride + first, load<Element>(row, first, rows.width) * scale);
    }
  });
  return RowSet::from_floats(buffer, rows.count, rows.width, stride);
}

}  // namespace treadle::cpu::TREADLE_ISA
