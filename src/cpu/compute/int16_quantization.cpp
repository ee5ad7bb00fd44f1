#include "cpu/compute/int16_quantization.h"

#include "cpu/compute/pair_packing.h"
#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Outside this range, products of scales and probabilities could overflow or underflow fp32.
constexpr float kMinScale = 0x1p-45F;
constexpr float kMaxScale = 0x1p30F;

// If a larger fraction of a value's channels is rounded, its maximum is an outlier about 30 times the other
// channels, whose relative error would exceed 1e-3.
constexpr float kMaxInexactFraction = 0.35F;

// If one element has more than this fraction of a column's squared norm, as in a one-hot matrix, the GEMM
// copies the other operand. Its results then have no rounding error to cover the quantization error.
constexpr float kMaxSingleElementEnergy = 0.999F;

Floats square(Floats x) { return x * x; }

// The maximum magnitude and the sum of squares, per lane.
struct Magnitudes {
  Floats max_abs{};
  Floats squares{};  // also detects NaN

  TREADLE_INLINE void add(Floats even, Floats odd) {
    max_abs = max(max_abs, max(abs(even), abs(odd)));
    squares += even * even + odd * odd;
  }

  // Returns the smallest powers of two whose squares are at least `min_squares`, or infinity if out of range.
  Floats get_scales_from(Floats min_squares) const {
    const Words exponents = (bit_cast_vector<Words>(min_squares) + 0x7fffff) >> 23;
    const auto scales = bit_cast_vector<Floats>((exponents + 128) >> 1 << 23);
    const Ints is_in_range = (scales <= kMaxScale) & (scales >= kMinScale) & (squares < kInfinity);
    return is_in_range ? scales : ((max_abs == 0) & (squares == 0)) ? Floats{} : splat(kInfinity);
  }

  Floats get_dot_product_scales() const {
    return get_scales_from(max(square(max_abs / kMaxEntry), squares * (1 / (kMaxNorm * kMaxNorm))));
  }
};

Floats invert_scales(Floats scales) { return 1 / max(scales, splat(kMinScale)); }

template <typename SelectScales>
void quantize_lanes(PackedB& packed, float* scales, const float* dither, SelectScales select_scales) {
  const int64_t k_stride = packed.k_stride;
  for (int64_t lane = 0; lane < packed.columns; lane += kLanes) {
    float* first =
        const_cast<float*>(packed.words) + lane / kPanelColumns * packed.panel_stride + lane % kPanelColumns;
    const float* end = first + packed.k_words * k_stride;
    Magnitudes magnitudes;
    for (const float* word = first; word != end; word += k_stride)
      magnitudes.add(unpack_even_bf16(load_as<Words>(word)), unpack_odd_bf16(load_as<Words>(word)));
    store(scales + lane, select_scales(magnitudes, lane));
    const Floats inverse_scales = invert_scales(load(scales + lane));
    const float* offsets = dither;
    for (float* word = first; word != end; word += k_stride, offsets += 2) {
      const auto pairs = load_as<Words>(word);
      store_as(word,
               pack_integer_pairs(unpack_even_bf16(pairs) * inverse_scales + offsets[0] + kRoundingBias,
                                  unpack_odd_bf16(pairs) * inverse_scales + offsets[1] + kRoundingBias));
    }
  }
  packed.column_scales = scales;
}

// Quantizes up to kLanes rows together, so that their scales are computed in one vector, a row per lane.
template <typename Element>
class RowQuantizer {
 public:
  RowQuantizer(const RowSet& source, const RowSet& destination) : source_(source), destination_(destination) {
    SquareTile max_abs{};
    SquareTile squares{};
    for (int64_t row = 0; row < source_.count; ++row) {
      Magnitudes row_magnitudes;
      for_each_vector(row,
                      [&](int64_t /*first*/, Floats even, Floats odd) { row_magnitudes.add(even, odd); });
      max_abs[row] = row_magnitudes.max_abs;
      squares[row] = row_magnitudes.squares;
    }
    transpose(max_abs);
    for (const Floats part : max_abs) magnitudes_.max_abs = max(magnitudes_.max_abs, part);
    magnitudes_.squares = reduce_vectors([&](int row) { return squares[row]; });
  }

  Floats get_squared_norms() const { return magnitudes_.squares; }

  Floats quantize_as_keys(int64_t first_k = 0) const {
    const Floats scales = magnitudes_.get_dot_product_scales();
    const Floats inverse_scales = invert_scales(scales);
    for (int64_t row = 0; row < source_.count; ++row)
      write_integers(row, inverse_scales[row], get_dither(first_k));
    return scales;
  }

  // P @ V sums over keys, so the dither must differ between keys.
  Floats quantize_as_values(int64_t first_key) const {
    const Floats scales = magnitudes_.get_scales_from(square(magnitudes_.max_abs / kMaxValueEntry));
    const Floats inverse_scales = invert_scales(scales);
    SquareTile inexact{};
    for (int64_t row = 0; row < source_.count; ++row)
      inexact[row] = write_integers(row, inverse_scales[row], get_dither(first_key + row));
    const Ints has_outlier = reduce_vectors([&](int row) { return inexact[row]; }) >
                             kMaxInexactFraction * static_cast<float>(source_.width);
    return has_outlier ? splat(kInfinity) : scales;
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<typename Access<Element>::Type, float>;

  // Visits the even and the odd elements of each 2 * kLanes, or for fp32 their two halves.
  template <typename Visit>
  TREADLE_INLINE void for_each_vector(int64_t index, Visit visit) const {
    const Row row = source_[index];
    const int64_t width = source_.width;
#pragma GCC unroll 4
    for (int64_t first = 0; first < width; first += 2 * kLanes) {
      if constexpr (kIsFloat) {
        visit(first, load<Element>(row, first, width), load<Element>(row, first + kLanes, width));
      } else {
        const auto pairs = load_raw<Words, Element>(row, first, width);
        visit(first, unpack_even_bf16(pairs), unpack_odd_bf16(pairs));
      }
    }
  }

  // Returns the number of inexact elements in each lane.
  TREADLE_INLINE Floats write_integers(int64_t row, float inverse_scale, const float* dither) const {
    std::byte* destination = destination_.get_address(row);
    Floats inexact{};
    const auto round_to_integers = [&](Floats values, int64_t first) {
      const Floats shifted = values * inverse_scale + load(dither + first) + kRoundingBias;
      inexact = shifted - kRoundingBias != values * inverse_scale ? inexact + 1 : inexact;
      return shifted;
    };
    for_each_vector(row, [&](int64_t first, Floats a, Floats b) {
      a = round_to_integers(a, first);
      b = round_to_integers(b, first + kLanes);
      if constexpr (kIsFloat) {
        store_as(destination + 2 * first, shuffle_shorts<[](int i) { return 2 * i; }>(a, b));
      } else {
        store_as(destination + 2 * first, pack_integer_pairs(a, b));
      }
    });
    return inexact;
  }

  RowSet source_;
  RowSet destination_;
  Magnitudes magnitudes_;
};

}  // namespace

Floats quantize_keys(const RowSet& source, const RowSet& destination) {
  return dispatch_pair_access(source, [&]<typename Element>(Element) {
    return RowQuantizer<Element>(source, destination).quantize_as_keys();
  });
}

Floats quantize_values(const RowSet& source, const RowSet& destination, int64_t first_key) {
  return dispatch_pair_access(source, [&]<typename Element>(Element) {
    return RowQuantizer<Element>(source, destination).quantize_as_values(first_key);
  });
}

QuantizedRows quantize_gemm_rows(const RowSet& source, const RowSet& destination, int64_t first_k) {
  const auto quantize = [&]<typename Element>(Element) {
    const RowQuantizer<Element> quantizer(source, destination);
    return QuantizedRows{quantizer.quantize_as_keys(first_k), quantizer.get_squared_norms()};
  };
  if (source.dtype == DType::kBFloat16) return dispatch_pair_access(source, quantize);
  return source.has_full_vectors(2 * kLanes) ? quantize(Unchecked<float>{}) : quantize(float{});
}

void quantize_queries(PackedB& packed, float* scales) {
  quantize_lanes(packed, scales, get_dither(0), [](const Magnitudes& magnitudes, int64_t /*lane*/) {
    return magnitudes.get_dot_product_scales();
  });
}

void quantize_gemm_operand(PackedB& packed, float* scales, float* squares, int64_t first_k) {
  quantize_lanes(packed, scales, get_dither(first_k), [squares](const Magnitudes& magnitudes, int64_t lane) {
    store(squares + lane, magnitudes.squares);
    return square(magnitudes.max_abs) > kMaxSingleElementEnergy * magnitudes.squares
               ? splat(kInfinity)
               : magnitudes.get_dot_product_scales();
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
