#include "cpu/storage/rows.h"

#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

template <typename Element>
TREADLE_INLINE void store_scaled(const float* from, int64_t width, float scale, Row to) {
  for (int64_t i = 0; i < width; i += kLanes) store<Element>(to, i, width, load(from + i) * scale);
}

// A bias may also be bool or fp64.
void load_bias_row(Row from, int64_t width, float* to) {
  if (width > 0) store(to + pad_to_vectors(width) - kLanes, Floats{});
  if (from.dtype == DType::kBool && from.is_contiguous()) {
    const auto* __restrict flags = reinterpret_cast<const uint8_t*>(from.data);
    for (int64_t i = 0; i < width; ++i) to[i] = flags[i] != 0 ? 0 : -kInfinity;
  } else {
    for (int64_t i = 0; i < width; ++i) to[i] = from.get(i);
  }
}

}  // namespace

void load_row(Row from, int64_t width, float* to) {
  if (from.dtype == DType::kBool || from.dtype == DType::kFloat64) return load_bias_row(from, width, to);
  dispatch_format<OperandFormats>(from.dtype, has_full_vectors(from, width), [=]<typename Element>(Element) {
    for (int64_t i = 0; i < width; i += kLanes) store(to + i, load<Element>(from, i, width));
  });
}

void store_row(const float* from, int64_t width, float scale, Row to) {
  if (to.dtype == DType::kFloat64) {
    for (int64_t i = 0; i < width; ++i) to.set(i, from[i] * scale);
    return;
  }
  dispatch_format(to.dtype, has_full_vectors(to, width),
                  [=]<typename Element>(Element) { store_scaled<Element>(from, width, scale, to); });
}

void store_rows(const float* from, int64_t stride, const float* scales, const RowSet& to) {
  dispatch_format(to.dtype, to.has_full_vectors(), [=]<typename Element>(Element) {
    for (int64_t row = 0; row < to.count; ++row) {
      store_scaled<Element>(from + row * stride, to.width, scales[row], to[row]);
    }
  });
}

void store_residuals(const float* from, int64_t stride, const float* scales, const RowSet& to) {
  dispatch_format(to.dtype, to.has_full_vectors(), [=]<typename Element>(Element) {
    using Format = StorageFormat<typename Access<Element>::Type>;
    for (int64_t row = 0; row < to.count; ++row) {
      for (int64_t i = 0; i < to.width; i += kLanes) {
        const Floats value = load(from + row * stride + i) * scales[row];
        store<Element>(to[row], i, to.width, value - Format::to_floats(Format::from_floats(value)));
      }
    }
  });
}

void add_row(Row from, int64_t width, float weight, float* sum) {
  dispatch_format<CacheFormats>(from.dtype, has_full_vectors(from, width), [=]<typename Element>(Element) {
    for (int64_t i = 0; i < width; i += kLanes)
      store(sum + i, load(sum + i) + weight * load<Element>(from, i, width));
  });
}

float dot_rows(Row a, Row b, int64_t width) {
  Floats sum{};
  dispatch_format(a.dtype, has_full_vectors(a, width) && b.is_contiguous(), [&]<typename First>(First) {
    dispatch_format(b.dtype, [&]<typename Type>(Type) {
      using Second = std::conditional_t<Access<First>::kIsUnchecked, Unchecked<Type>, Type>;
      for (int64_t i = 0; i < width; i += kLanes) sum += load<First>(a, i, width) * load<Second>(b, i, width);
    });
  });
  return reduce_sum(sum)[0];
}

}  // namespace treadle::cpu::TREADLE_ISA
