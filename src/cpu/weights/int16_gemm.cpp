// The GEMM tile of the int16-pairs compute type. Each token and each weight row has one scale per K block.

#include "cpu/compute/compute_tables.h"
#include "cpu/compute/int16_error_estimate.h"
#include "cpu/storage/mxfp4.h"
#include "cpu/weights/gemm_loop.h"

namespace treadle::cpu::TREADLE_ISA {

#ifdef TREADLE_HAS_INT16_PAIRS
namespace {

constexpr int64_t kBlockWords = kBlockK / 2;

// The largest scale of an MXFP4 row's K block shifts its codes left by this much, which keeps the row's norm
// within kMaxNorm. The row is exact if its smallest scale needs no right shift.
constexpr int kMaxShift = 7;
constexpr Interval kExactExponents{127 - 36, 127 + 36};  // within the range of int16_quantization.cpp

// 2^i in both halves of a word, for a broadcast load.
constexpr auto kMultiplierPairs = [] {
  std::array<uint32_t, kMaxShift + 1> pairs{};
  for (size_t shift = 0; shift < pairs.size(); ++shift) pairs[shift] = 0x10001U << shift;
  return pairs;
}();

// Writes up to kLanes rows as exact integers, or returns nothing if one of them has no such form. `Groups` is
// the number of their groups, or 0 to read it from `scales`.
template <int64_t Groups>
std::optional<QuantizedRows> shift_mxfp4_rows(const Matrix data, const Matrix scales, float* words) {
  const int64_t group_count = Groups > 0 ? Groups : std::min(scales.columns, kBlockGroups);
  std::array<float, kLanes> units{};
  SquareTile squares{};
  for (int64_t row = 0; row < data.rows; ++row, words += kBlockWords) {
    const auto* exponents = reinterpret_cast<const uint8_t*>(scales.get_row(row).data);
    const auto [min_exponent, max_exponent] = std::ranges::fold_left(
        std::span(exponents, group_count), std::pair(255, 0), [](auto range, int exponent) {
          return std::pair(std::min(range.first, exponent), std::max(range.second, exponent));
        });
    const int unit_exponent = max_exponent - kMaxShift;
    if (min_exponent < unit_exponent || !kExactExponents.contains(max_exponent)) return std::nullopt;
    units[row] = kMxfp4CodeValue * kE8M0Values[unit_exponent];
    alignas(kCacheLine) std::array<int8_t, kBlockK> codes;
    unpack_mxfp4_row({data.get_row(row).data, data.dtype, 1}, group_count * kGroupColumns, codes.data());
    asm("" : "+m"(codes));  // widening from memory takes no shuffle
    Ints row_squares{};
    TREADLE_UNROLL
    for (int64_t group = 0; group < group_count; ++group) {
      const auto multipliers =
          bit_cast_vector<Halfwords>(kMultiplierPairs[exponents[group] - unit_exponent] + Words{});
      TREADLE_UNROLL
      for (int64_t i = 0; i < kGroupColumns; i += 2 * kLanes) {
        const int64_t column = group * kGroupColumns + i;
        const Halfwords integers = widen_half_bytes(load_as<HalfBytes>(&codes[column])) * multipliers;
        store_as(words + column / 2, integers);
        row_squares += multiply_int16_pairs(integers, integers);
      }
    }
    squares[row] = __builtin_convertvector(row_squares, Floats);
  }
  const Floats unit = load(units.data());
  return QuantizedRows{unit, reduce_vectors([&](int row) { return squares[row]; }) * unit * unit};
}

std::optional<QuantizedRows> find_exact_rows(const WeightMatrix& weight, Interval rows, Interval k_range,
                                             float* words) {
  if (!weight.is_mxfp4() || !has_contiguous_groups(weight)) return std::nullopt;
  const Matrix scales =
      weight.scales.get_block(rows, {k_range.begin / kGroupColumns, k_range.end / kGroupColumns});
  return (scales.columns == kBlockGroups
              ? shift_mxfp4_rows<kBlockGroups>
              : shift_mxfp4_rows<0>)(get_stored_block(weight, rows, k_range), scales, words);
}

RowSet view_words(float* words, int64_t count, int64_t k) {
  return RowSet::from_floats(words, count, ceil_div(k, 2), kBlockWords);
}

class Int16Tile {
 public:
  // The scales, and then the words.
  static constexpr int64_t kPackedFloats = (1 + kBlockWords) * kGemmPanelTokens;

  static void pack(const RowSet& x, int64_t first_k, float* packed, float* variances) {
    alignas(kCacheLine) std::array<float, kLanes * kBlockWords> words;
    for (int64_t first = 0; first < x.count; first += kLanes) {
      const RowSet tokens = x.slice(Interval{first, x.count}.get_tile(0, kLanes));
      const RowSet integers =
          view_words(words.data(), tokens.count, pad_to_vectors(ceil_div(x.width, 2)) * 2);
      const auto [scales, squared_norms] = quantize_gemm_rows(tokens, integers, first_k);
      store(packed + first, scales);
      store(variances + first, add_block_variances(load(variances + first), scales, squared_norms));
      transpose_rows(integers, packed + kGemmPanelTokens + first, kGemmPanelTokens);
    }
  }

  void decode(const WeightMatrix& weight, Interval rows, Interval k_range, float* variances) {
    rows_ = view_words(words_.data(), rows.size(), k_range.size());
    for (int64_t first = 0; first < rows.size(); first += kLanes) {
      const Interval part = rows.get_tile(first / kLanes, kLanes);
      const auto exact = find_exact_rows(weight, part, k_range, &words_[first * kBlockWords]);
      const auto [scales, squared_norms] = exact ? *exact : round_rows(weight, part, k_range, first);
      store(&scales_[first], scales);
      // For exact rows, twice the term of the norm alone bounds the error that the tokens contribute.
      store(variances + first, exact
                                   ? add_block_variances(load(variances + first), Floats{}, 2 * squared_norms)
                                   : add_block_variances(load(variances + first), scales, squared_norms));
    }
  }

  void multiply(const float* packed, int64_t lanes, float* sums, PrefetchList prefetch) const {
    run_gemm({.rows = rows_, .quantization_scales = scales_.data()},
             {.compute = &kInt16PairsCompute,
              .columns = lanes,
              .k_words = rows_.width,
              .words = packed + kGemmPanelTokens,
              .k_stride = kGemmPanelTokens,
              .column_scales = packed},
             Accumulator::accumulate(sums, kGemmPanelTokens), prefetch);
  }

 private:
  // The dither is offset from that of the tokens, so that the two errors are independent.
  QuantizedRows round_rows(const WeightMatrix& weight, Interval rows, Interval k_range, int64_t first) const {
    const RowSet integers = rows_.slice({first, first + rows.size()});
    const int64_t dither_index = k_range.begin + kBlockK;
    if (weight.data.dtype == DType::kBFloat16 && has_contiguous_rows(weight.data))
      return quantize_gemm_rows(RowSet::from_matrix(weight.data.get_block(rows, k_range)), integers,
                                dither_index);
    alignas(kCacheLine) std::array<float, kLanes * kBlockK> values;
    decode_weight_block(weight, rows, k_range, values.data());
    return quantize_gemm_rows(RowSet::from_floats(values.data(), rows.size(), k_range.size(), kBlockK),
                              integers, dither_index);
  }

  alignas(kCacheLine) std::array<float, kWeightTileRows * kBlockWords> words_;
  std::array<float, kWeightTileRows> scales_;
  RowSet rows_;
};

}  // namespace

const WeightKernel* find_int16_gemm() { return &kGemmKernel<Int16Tile, true>; }
#else
const WeightKernel* find_int16_gemm() { return nullptr; }
#endif

}  // namespace treadle::cpu::TREADLE_ISA
