#include "cpu/storage/nonfinite.h"

#include <cmath>

#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

TREADLE_INLINE Ints is_finite(Floats values) {
  constexpr uint32_t kExponent = StorageFormat<float>::kExponentBits;
  return (bit_cast_vector<Words>(values) & kExponent) != kExponent;
}

// Tests the raw elements: adding 1 to an all-ones exponent carries into the sign bit.
template <typename Element>
bool has_full_exponent(const RowSet rows) {
  using Type = Access<Element>::Type;
  constexpr uint32_t kExponents = StorageFormat<Type>::kExponentBits;
  constexpr uint32_t kLowestBits = kExponents & ~(kExponents << 1);
  constexpr uint32_t kSignBits = kExponents + kLowestBits;
  Words carries{};
  for (int64_t index = 0; index < rows.count; ++index) {
    const Row row = rows[index];
    for (int64_t first = 0; first < rows.width; first += kVectorBytes / sizeof(Type))
      carries |= (load_raw<Words, Element>(row, first, rows.width) & kExponents) + kLowestBits;
  }
  return reduce_sum(__builtin_convertvector((carries & kSignBits) != 0, Floats))[0] != 0;
}

template <typename Element>
float compute_max_norm(const RowSet rows) {
  float max_square = 0;
  for (int64_t index = 0; index < rows.count; ++index) {
    const Row row = rows[index];
    Floats squares{};
    for (int64_t first = 0; first < rows.width; first += kLanes) {
      const Floats values = load<Element>(row, first, rows.width);
      squares = fused_multiply_add(squares, values, values);
    }
    const float square = reduce_sum(squares)[0];
    if (std::isfinite(square) || !has_nonfinite(rows.slice({index, index + 1})))
      max_square = std::max(max_square, square);
  }
  return std::sqrt(max_square);
}

}  // namespace

bool has_nonfinite(const RowSet& rows) {
  bool is_found = false;
  dispatch_format(rows.dtype, rows.has_full_vectors(kVectorBytes / size_of(rows.dtype)),
                  [&]<typename Element>(Element) { is_found = has_full_exponent<Element>(rows); });
  return is_found;
}

bool OperandRows::has_nonfinite() const {
  if (!has_nonfinite_) has_nonfinite_ = TREADLE_ISA::has_nonfinite(rows_);
  return *has_nonfinite_;
}

float OperandRows::get_max_norm() const {
  if (max_norm_) return *max_norm_;
  float norm = 0;
  dispatch_format(rows_.dtype, rows_.has_full_vectors(),
                  [&]<typename Element>(Element) { norm = compute_max_norm<Element>(rows_); });
  return max_norm_.emplace(norm);
}

RowSet FiniteCopier::copy_rows(const RowSet& rows) {
  if (buffer_ == nullptr) buffer_ = scratch_.allocate(float_count_);
  RowSet copy = RowSet::from_floats(buffer_, rows.count, rows.width, pad_to_vectors(rows.width));
  copy.dtype = rows.dtype;
  copy.channel_stride = size_of(rows.dtype);
  dispatch_format<CacheFormats>(rows.dtype, [&]<typename Element>(Element) {
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t first = 0; first < rows.width; first += kLanes) {
        const Floats values = load<Element>(rows[row], first, rows.width);
        store<Unchecked<Element>>(copy[row], first, rows.width, is_finite(values) ? values : Floats{});
      }
    }
  });
  return copy;
}

void add_nonfinite(const RowSet& rows, float weight, const PairMask& mask, float* sums, int64_t stride) {
  for (int64_t row = 0; row < rows.count; ++row) {
    if (!has_nonfinite(rows.slice({row, row + 1}))) continue;
    for (int64_t first = 0; first < rows.width; first += kLanes) {
      Floats values;
      dispatch_format(rows.dtype, [&]<typename Element>(Element) {
        values = load<Element>(rows[row], first, rows.width);
      });
      for (int64_t output_row = 0; output_row < mask.output_count; ++output_row) {
        if (!mask.is_visible(row, output_row)) continue;
        float* sum = sums + output_row * stride + first;
        store(sum, is_finite(values) ? load(sum) : load(sum) + weight * values);
      }
    }
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
