#include "cpu/compute/fp32_gemv.h"

#include "cpu/gemm/gemv_microkernel.h"
#include "cpu/storage/quantized_formats.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The loader for any storage format, which reads `Count` vectors in channel order.
template <typename Element, int Count>
struct DecodingLoader {
  using Type = Element;
  using Vectors = std::array<Floats, Count>;
  static constexpr int kElements = Count * kLanes;
  static constexpr int kStreamsPerWord = 1;

  template <typename Accessed>
  static TREADLE_INLINE Vectors read(Row row, int64_t first, int64_t width) {
    Vectors vectors;
    TREADLE_UNROLL
    for (int i = 0; i < Count; ++i) vectors[i] = load<Accessed>(row, first + i * kLanes, width);
    return vectors;
  }
  static TREADLE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return fused_multiply_add(sum, a, b);
  }
  static TREADLE_INLINE Vectors restore_order(Vectors vectors) { return vectors; }
};

// The loader of each format of B.
template <typename Element>
struct FormatLoader : DecodingLoader<Element, sizeof(Element) == 1 ? 2 : 1> {};

// One shift or mask converts the even or the odd channels, with no shuffle.
template <>
struct FormatLoader<BFloat16> : DecodingLoader<BFloat16, 2> {
  template <typename Accessed>
  static TREADLE_INLINE Vectors read(Row row, int64_t first, int64_t width) {
    const auto pairs = load_raw<Words, Accessed>(row, first, width);
    return {unpack_even_bf16(pairs), unpack_odd_bf16(pairs)};
  }
  static TREADLE_INLINE Vectors restore_order(Vectors halves) {
    return {shuffle<[](int i) { return i / 2 + i % 2 * kLanes; }>(halves[0], halves[1]),
            shuffle<[](int i) { return (kLanes + i) / 2 + i % 2 * kLanes; }>(halves[0], halves[1])};
  }
};

template <>
struct FormatLoader<Float8> : DecodingLoader<Float8, 2> {
  template <typename Accessed>
  static TREADLE_INLINE Vectors read(Row row, int64_t first, int64_t width) {
    return StorageFormat<Float8>::to_reduced_floats(load_raw<HalfBytes, Accessed>(row, first, width));
  }
};

}  // namespace

template <>
constexpr float kResultFactor<FormatLoader<Float8>> = StorageFormat<Float8>::kFloat16Factor;

// A takes the channel order and the blocks of B's loader.
void pack_fp32_gemv_a(const RowSet& a, DType b_dtype, float* buffer) {
  if (b_dtype == DType::kBFloat16) return pack_gemv_rows<FormatLoader<BFloat16>>(a, buffer);
  dispatch_format(a.dtype, [&]<typename Element>(Element) {
    size_of(b_dtype) == 1 ? pack_gemv_rows<DecodingLoader<Element, 2>>(a, buffer)
                          : pack_gemv_rows<DecodingLoader<Element, 1>>(a, buffer);
  });
}

void compute_fp32_dots(const StreamedRows& b, const StreamTable& table, const float* a,
                       const GemvMatrix& dots, float scale) {
  dispatch_format<CacheFormats>(b.rows.dtype, [&]<typename Element>(Element) {
    compute_dots<FormatLoader<Element>>(b, table, a, dots, scale);
  });
}

void compute_fp32_axpy(const StreamedRows& b, const StreamTable& table, const GemvMatrix& weights,
                       int64_t count, float* partial_sums) {
  dispatch_format<CacheFormats>(b.rows.dtype, [&]<typename Element>(Element) {
    compute_axpy<FormatLoader<Element>>(b, table, weights, count, partial_sums);
  });
}

void add_fp32_partial_sums(const StreamedRows& b, float* partial_sums, const GemvAccumulator& sums) {
  dispatch_format<CacheFormats>(b.rows.dtype, [&]<typename Element>(Element) {
    add_partial_sums<FormatLoader<Element>>(b, partial_sums, sums);
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
