// The GEMV decoders of the fp32 compute type, one for each storage format.

#include "cpu/storage/quantized_formats.h"
#include "cpu/weights/gemv_loop.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Returns the products of `weights` and `packed`, summed across the vectors.
template <size_t Count>
TREADLE_INLINE Floats multiply_step(const std::array<Floats, Count>& weights, const float* packed) {
  Floats product = weights[0] * load(packed);
  TREADLE_UNROLL
  for (size_t i = 1; i < Count; ++i)
    product = fused_multiply_add(product, weights[i], load(packed + i * kLanes));
  return product;
}

// Calls pack_step(values, packed) for each step of `x`, as fp32 and padded with zeros.
template <int64_t Step, typename PackStep>
float pack_steps(Row x, int64_t width, float* packed, int64_t step_stride, PackStep pack_step) {
  for (int64_t first = 0; first < width; first += kBlockK) {
    const int64_t count = std::min(kBlockK, width - first);
    alignas(kCacheLine) std::array<float, kBlockK> values;
    if (count % Step != 0) values.fill(0);
    load_row(x.offset_by(first), count, values.data());
    for (int64_t i = 0; i < count; i += Step, packed += step_stride) pack_step(&values[i], packed);
  }
  return 0;
}

struct NoScales {
  static void seek(const WeightMatrix& /*weight*/, int64_t /*row*/, float* /*buffer*/) {}
  static TREADLE_INLINE Floats read(int64_t /*group*/) { return Floats{}; }
};

// For any block shape: expands the scales of a row into a buffer, once for all rows of a block. A single
// scale per row is not expanded.
struct BufferedScales {
  const float* scales = nullptr;
  int64_t end_row = 0;  // the buffer is valid for the rows below this
  int64_t group_mask = -1;

  TREADLE_INLINE void seek(const WeightMatrix& weight, int64_t row, float* buffer) {
    scales = buffer;
    if (weight.block_rows == 1 && weight.scales.columns == 1) {
      *buffer = read_scale(weight.scales.get_row(row).data, weight.scales.dtype);
      group_mask = 0;
    } else if (row >= end_row) {
      end_row = load_group_scales(weight, row, {0, weight.data.columns}, buffer);
    }
  }
  TREADLE_INLINE Floats read(int64_t group) const { return splat(scales[group & group_mask]); }
};

// A step is one group of columns.
template <typename Element>
struct ElementDecoder : GemvDecoder {
  static constexpr bool kIsQuantized = sizeof(Element) == 1;
  using Scales = std::conditional_t<kIsQuantized, BufferedScales, NoScales>;
  static constexpr int64_t kStep = kGroupColumns;
  static constexpr int64_t kStepBytes = kStep * sizeof(Element);
  static constexpr int kPackedVectors = kStep / kLanes;
  using Decoded = std::array<Floats, kPackedVectors>;

  // One shift or mask converts the even or the odd bf16 columns, so their activations are deinterleaved.
  static float pack_token(Row x, int64_t width, float* packed, int64_t step_stride) {
    return pack_steps<kStep>(x, width, packed, step_stride, [](const float* values, float* step) {
      for (int64_t i = 0; i < kStep; i += 2 * kLanes) {
        std::array pair = {load(values + i), load(values + i + kLanes)};
        if constexpr (std::is_same_v<Element, BFloat16>) pair = deinterleave(pair);
        store(step + i, pair[0]);
        store(step + i + kLanes, pair[1]);
      }
    });
  }

  static TREADLE_INLINE Decoded decode(const std::byte* address) {
    using Format = StorageFormat<Element>;
    Decoded decoded;
    TREADLE_UNROLL
    for (int i = 0; i < kPackedVectors; i += 2, address += 2 * sizeof(typename Format::Raw)) {
      if constexpr (std::is_same_v<Element, BFloat16>) {
        decoded[i] = unpack_even_bf16(load_as<Words>(address));
        decoded[i + 1] = unpack_odd_bf16(load_as<Words>(address));
      } else if constexpr (std::is_same_v<Element, Float8>) {
        const auto pair = Format::to_reduced_floats(load_as<HalfBytes>(address));
        decoded[i] = pair[0];
        decoded[i + 1] = pair[1];
      } else {
        decoded[i] = Format::to_floats(load_as<typename Format::Raw>(address));
        decoded[i + 1] =
            Format::to_floats(load_as<typename Format::Raw>(address + sizeof(typename Format::Raw)));
      }
    }
    return decoded;
  }

  static TREADLE_INLINE Floats accumulate(Floats sum, const Decoded& weights, Floats scales,
                                          const float* packed) {
    if constexpr (kIsQuantized) return fused_multiply_add(sum, multiply_step(weights, packed), scales);
    return sum + multiply_step(weights, packed);
  }
};

struct Float8Decoder : ElementDecoder<Float8> {
  static constexpr float kResultFactor = StorageFormat<Float8>::kFloat16Factor;
};

// A step is one vector of bytes, so lane i holds columns 8 i to 8 i + 7, and each 128-bit lane is a group.
struct Mxfp4Decoder : GemvDecoder {
  static constexpr int kLaneColumns = 8;
  static constexpr int kMaxStreams = 2;
  static constexpr float kResultFactor = kMxfp4CodeValue;
  static constexpr int64_t kStep = kLaneColumns * kLanes;
  static constexpr int64_t kStepBytes = kVectorBytes;
  static constexpr int kPackedVectors = kLaneColumns;
  using Decoded = std::array<Floats, kLaneColumns>;

  struct Scales : Mxfp4ScaleRow {
    TREADLE_INLINE Floats read(int64_t group) const {
      Floats scales = splat(look_up_e8m0(bytes[group]));
      TREADLE_UNROLL
      for (int i = 1; i < kLanes / 4; ++i)
        scales =
            get_lane_indices() >= 4 * i ? splat(look_up_e8m0(bytes[std::min(group + i, count - 1)])) : scales;
      return scales;
    }
  };

  static float pack_token(Row x, int64_t width, float* packed, int64_t step_stride) {
    return pack_steps<kStep>(x, width, packed, step_stride, [](const float* values, float* step) {
      store_as(step, deinterleave(load_as<Decoded>(values)));
    });
  }

  static TREADLE_INLINE Decoded decode(const std::byte* address) {
    const auto codes = split_mxfp4(load_as<Bytes>(address));
    Decoded decoded;
    TREADLE_UNROLL
    for (int column = 0; column < kLaneColumns; ++column) {
      const Words in_high_byte = bit_cast_vector<Words>(codes[column % 2]) << (24 - column / 2 * 8);
      decoded[column] = __builtin_convertvector(bit_cast_vector<Ints>(in_high_byte) >> 24, Floats);
    }
    return decoded;
  }

  static TREADLE_INLINE Floats accumulate(Floats sum, const Decoded& weights, Floats scales,
                                          const float* packed) {
    return fused_multiply_add(sum, multiply_step(weights, packed), scales);
  }
};

}  // namespace

const WeightKernel& get_fp32_gemv(DType weight_dtype) {
  if (weight_dtype == DType::kUInt8) return kGemvKernel<Mxfp4Decoder>;
  if (weight_dtype == DType::kFloat8E4M3) return kGemvKernel<Float8Decoder>;
  const WeightKernel* kernel = nullptr;
  dispatch_format<WritableFormats::Append<Int8>>(
      weight_dtype, [&]<typename Element>(Element) { kernel = &kGemvKernel<ElementDecoder<Element>>; });
  return *kernel;
}

}  // namespace treadle::cpu::TREADLE_ISA
