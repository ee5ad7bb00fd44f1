// Storage formats: how the elements of a dtype are decoded to fp32 vectors, and encoded from them.
#pragma once

#include "cpu/dtype_error.h"
#include "cpu/storage/row_access.h"

namespace treadle::cpu::TREADLE_ISA {

// One specialization per format, keyed by a tag type. Every format defines:
//
//   kDType                               the dtype that selects it
//   kBits                                bits per element, without any block scales
//   decode<Accessed>(row, first, width)  elements [first, first + kLanes) as fp32, with 0 at or past `width`.
//                                        `Accessed` is the tag, or Unchecked<tag>.
//
// Packing and GEMV pass multiples of kLanes as `first`, so a vector never straddles the 32-element blocks of
// a block-scaled format, and one scale applies to all of it.
template <typename Element>
struct StorageFormat;

// The base of the formats whose elements are independent floats. These can also be written, and define:
//
//   Raw                       the vector of kLanes stored elements
//   to_floats, from_floats    conversions of a Raw vector, rounding to nearest even
//   kExponentBits             the exponent fields within a 32-bit word
template <typename Element>
struct ElementwiseFormat {
  static constexpr int64_t kBits = 8 * sizeof(Element);

  template <typename Accessed>
  static TREADLE_INLINE Floats decode(Row row, int64_t first, int64_t width) {
    using Format = StorageFormat<typename Access<Accessed>::Type>;
    return Format::to_floats(load_raw<typename Format::Raw, Accessed>(row, first, width));
  }
};

template <>
struct StorageFormat<float> : ElementwiseFormat<float> {
  using Raw = Floats;
  static constexpr DType kDType = DType::kFloat32;
  static constexpr uint32_t kExponentBits = 0x7f800000;

  static TREADLE_INLINE Floats to_floats(Raw raw) { return raw; }
  static TREADLE_INLINE Raw from_floats(Floats value) { return value; }
};

template <>
struct StorageFormat<BFloat16> : ElementwiseFormat<BFloat16> {
  using Raw = Shorts;
  static constexpr DType kDType = DType::kBFloat16;
  static constexpr uint32_t kExponentBits = 0x7f807f80;

  static TREADLE_INLINE Floats to_floats(Raw raw) { return bit_cast_vector<Floats>(widen_shorts(raw) << 16); }
  static TREADLE_INLINE Raw from_floats(Floats value) {
    const auto wide = bit_cast_vector<Words>(value);
    const Words nearest_even = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    const Ints is_nan = value != value;  // NOLINT(misc-redundant-expression)
    return narrow_words(is_nan ? Words{} + 0x7fc0 : nearest_even);
  }
};

template <>
struct StorageFormat<Float16> : ElementwiseFormat<Float16> {
  using Raw = Shorts;
  static constexpr DType kDType = DType::kFloat16;
  static constexpr uint32_t kExponentBits = 0x7c007c00;

  static TREADLE_INLINE Floats to_floats(Raw raw) { return convert_from_fp16(raw); }
  static TREADLE_INLINE Raw from_floats(Floats value) { return convert_to_fp16(value); }
};

template <typename... Elements>
struct FormatList {
  template <typename... More>
  using Append = FormatList<Elements..., More...>;
};

// The formats of outputs, and of the inputs of elementwise operators.
using WritableFormats = FormatList<BFloat16, Float16, float>;
// The formats of GEMM and GEMV operands. A decode-only format is appended here.
using OperandFormats = WritableFormats::Append<>;

template <typename Function, typename Element, typename... Rest>
TREADLE_INLINE void dispatch_in_list(FormatList<Element, Rest...> /*formats*/, DType dtype,
                                     Function&& function) {
  if (dtype == StorageFormat<Element>::kDType) return function(Element{});
  if constexpr (sizeof...(Rest) == 0) {
    throw_unsupported_dtype(dtype);
  } else {
    dispatch_in_list(FormatList<Rest...>{}, dtype, function);
  }
}

// Calls `function` with the tag of the format of `dtype`, and throws if `Formats` has none.
template <typename Formats = WritableFormats, typename Function>
TREADLE_INLINE void dispatch_format(DType dtype, Function&& function) {
  dispatch_in_list(Formats{}, dtype, function);
}

// The same, with Unchecked<tag> if `is_unchecked`.
template <typename Formats = WritableFormats, typename Function>
TREADLE_INLINE void dispatch_format(DType dtype, bool is_unchecked, Function&& function) {
  dispatch_format<Formats>(dtype, [&]<typename Element>(Element element) {
    is_unchecked ? function(Unchecked<Element>{}) : function(element);
  });
}

// Returns elements [first, first + kLanes) of `row` as fp32, with 0 at or past `width`.
template <typename Element>
TREADLE_INLINE Floats load(Row row, int64_t first, int64_t width) {
  return StorageFormat<typename Access<Element>::Type>::template decode<Element>(row, first, width);
}

// Rounds `value` and stores it at index `first`. Lanes at or past `width` are not written.
template <typename Element>
TREADLE_INLINE void store(Row row, int64_t first, int64_t width, Floats value) {
  store_raw<Element>(row, first, width, StorageFormat<typename Access<Element>::Type>::from_floats(value));
}

}  // namespace treadle::cpu::TREADLE_ISA
