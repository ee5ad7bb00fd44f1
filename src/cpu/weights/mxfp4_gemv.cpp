// The GEMV decoders of MXFP4 in int8 quads.
//
// A step is kLanes groups. Their words are transposed so that each lane holds one group, whose integer sum
// then needs a single conversion and scale. int16 activations are two planes of int8, their high and their
// low bytes. With AVX2, 256 columns take about 55 vector instructions with one plane and 75 with two, against
// 150 in fp32.

#include "cpu/compute/int16_quantization.h"
#include "cpu/gemm/pack.h"
#include "cpu/weights/gemv_loop.h"
#include "cpu/weights/int8_quads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int kStoredWords = 4;  // per group

// Returns the group that transpose_words leaves in `lane`.
constexpr int get_lane_group(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }

// Transposes the 4 x 4 words in each 128-bit lane.
TREADLE_INLINE std::array<Floats, kStoredWords> transpose_words(const std::byte* address) {
  const auto get_vector = [&](int index) { return load_as<Floats>(address + index * kVectorBytes); };
  constexpr auto kLowHalves = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; };
  constexpr auto kHighHalves = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes + 2; };
  constexpr auto kEven = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes; };
  constexpr auto kOdd = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kLanes + 1; };
  const std::array low = {shuffle<kLowHalves>(get_vector(0), get_vector(1)),
                          shuffle<kLowHalves>(get_vector(2), get_vector(3))};
  const std::array high = {shuffle<kHighHalves>(get_vector(0), get_vector(1)),
                           shuffle<kHighHalves>(get_vector(2), get_vector(3))};
  return {shuffle<kEven>(low[0], low[1]), shuffle<kOdd>(low[0], low[1]), shuffle<kEven>(high[0], high[1]),
          shuffle<kOdd>(high[0], high[1])};
}

// Rounds `values` to int16 with a scale that is a power of two, so a bf16 activation is exact unless it is
// 128 times smaller than the largest of its group. Adds the squared errors to `squared_errors`.
RoundedGroups round_to_int16(const GroupValues& values, const float* dither, Floats& squared_errors) {
  // The factor keeps the high byte of the largest integer within int8.
  const Floats max_abs = max(find_max_abs(values), splat(0x1p-60F)) * (1 + 0x1p-7F);
  RoundedGroups rounded;
  rounded.scales = bit_cast_vector<Floats>(bit_cast_vector<Words>(max_abs) & 0x7f800000) * 0x1p-14F;
  const Floats inverse_scales = 1 / rounded.scales;
  Floats sum{};
  Ints is_inexact{};
  for (int64_t i = 0; i < kGroupColumns; ++i) {
    const Floats shifted = values[i] * inverse_scales + load(dither + i * kLanes) + kRoundingBias;
    const Floats error = (shifted - kRoundingBias) * rounded.scales - values[i];
    rounded.integers[i] = bit_cast_vector<Ints>(shifted);
    sum += error * error;
    is_inexact |= error != 0;
  }
  squared_errors += is_inexact ? sum + kGroupColumns * FLT_MIN : Floats{};  // a square may have underflowed
  return rounded;
}

template <typename Instruction, int Planes>
struct Mxfp4Decoder : GemvDecoder {
  static constexpr int kMaxStreams = 2;
  static constexpr float kResultFactor = kMxfp4CodeValue;
  static constexpr float kMaxMagnitude = Planes == 2 ? kMaxMxfp4Code * kMxfp4CodeValue : 0;
  static constexpr bool kOverlapsTail = true;
  static constexpr int64_t kStep = kLanes * kGroupColumns;
  static constexpr int64_t kStepBytes = kStep / 2;
  using Decoded = std::array<Floats, kStoredWords>;

  struct Plane {
    Instruction::Sums initial_sums;
    std::array<Bytes, 2 * kStoredWords> codes;  // vector 2 w + p has the columns of parity p in stored word w
  };
  struct PackedStep {
    std::array<Plane, Planes> planes;  // the low bytes first
    Floats scales;
  };
  static constexpr int kPackedVectors = sizeof(PackedStep) / kVectorBytes;

  struct Scales : Mxfp4ScaleRow {
    TREADLE_INLINE Floats read(int64_t group) const {
      const auto exponents = bit_cast_vector<Floats>(widen_int8s(load_as<Int8s>(bytes + group)));
      return convert_from_e8m0(bit_cast_vector<Words>(shuffle<get_lane_group>(exponents, exponents)));
    }
  };

  static float pack_token(Row x, int64_t width, float* packed, int64_t step_stride) {
    std::array<int64_t, kLanes> offsets;
    Ints columns{};
    for (int lane = 0; lane < kLanes; ++lane) {
      columns[lane] = get_lane_group(lane) * kGroupColumns;
      offsets[lane] = columns[lane] * x.stride;
    }
    Floats squared_errors{};
    for (int64_t first = 0; first < width; first += kStep, packed += step_stride) {
      const int64_t start = std::min(first, width - kStep);
      const GroupValues values = transpose_groups(
          {x.offset_by(start).data, 0, offsets.data(), kLanes, kGroupColumns, x.dtype, x.stride});
      RoundedGroups rounded =
          Planes == 1 ? round_to_int8(values) : round_to_int16(values, get_dither(first), squared_errors);
      rounded.scales = columns >= static_cast<int32_t>(first - start) ? rounded.scales : Floats{};
      split_planes(rounded, *reinterpret_cast<PackedStep*>(packed));
    }
    return reduce_sum(squared_errors)[0] / (estimate_dot_error(1, 1) * estimate_dot_error(1, 1));
  }

  static void split_planes(RoundedGroups& rounded, PackedStep& step) {
    step.scales = rounded.scales;
    for (Plane& plane : step.planes) {
      for (size_t i = 0; i < plane.codes.size(); ++i)
        plane.codes[i] = pack_low_bytes(&rounded.integers[i / 2 * 8 + i % 2], 2);
      plane.initial_sums = cancel_offset<Instruction>(plane.codes);
      if constexpr (Planes == 2) {
        for (Ints& integers : rounded.integers) integers = (integers + 128) >> 8;  // the low byte is signed
      }
    }
  }

  static TREADLE_INLINE Decoded decode(const std::byte* address) { return transpose_words(address); }

  // Decoding is interleaved with the multiplications, which use other ports. Further tokens reuse the codes.
  static TREADLE_INLINE Floats accumulate(Floats sum, const Decoded& words, Floats scales,
                                          const float* packed) {
    const auto& step = *reinterpret_cast<const PackedStep*>(packed);
    std::array<typename Instruction::Sums, Planes> sums;
    TREADLE_UNROLL
    for (int plane = 0; plane < Planes; ++plane) sums[plane] = step.planes[plane].initial_sums;
    TREADLE_UNROLL
    for (int i = 0; i < 2 * kStoredWords; ++i) {
      const Bytes codes =
          split_mxfp4<encode_with_offset<Instruction::kOffset>>(bit_cast_vector<Bytes>(words[i / 2]))[i % 2];
      TREADLE_UNROLL
      for (int plane = 0; plane < Planes; ++plane)
        sums[plane] = Instruction::multiply_add(sums[plane], codes, step.planes[plane].codes[i]);
    }
    Ints total{};
    TREADLE_UNROLL
    for (int plane = 0; plane < Planes; ++plane) total += Instruction::widen(sums[plane]) * (1 << 8 * plane);
    return fused_multiply_add(sum, __builtin_convertvector(total, Floats) * step.scales, scales);
  }
};

template <int Planes>
const WeightKernel* find_gemv(const WeightMatrix& weight) {
  if (!weight.is_mxfp4() || weight.get_column_count() < kLanes * kGroupColumns) return nullptr;
  return dispatch_mxfp4_instruction(
      []<typename Instruction>(Instruction) { return &kGemvKernel<Mxfp4Decoder<Instruction, Planes>>; });
}

}  // namespace

const WeightKernel* find_int16_gemv(const WeightMatrix& weight) { return find_gemv<2>(weight); }
const WeightKernel* find_int8_gemv(const WeightMatrix& weight) { return find_gemv<1>(weight); }

}  // namespace treadle::cpu::TREADLE_ISA
