// The GEMVs of the int16-pairs compute type, for an int8 operand B, which is sign-extended in registers.

#include "cpu/compute/compute_tables.h"
#include "cpu/compute/int16_quantization.h"
#include "cpu/compute/pair_packing.h"
#include "cpu/gemm/gemv_microkernel.h"
#include "cpu/gemm/int8_gemv.h"
#include "cpu/storage/quantized_formats.h"

#ifdef TREADLE_HAS_INT16_PAIRS

namespace treadle::cpu::TREADLE_ISA {
namespace {

static_assert(kMaxGemvRows <= kLanes);

constexpr float kMaxElement = 128;  // of B, in magnitude
constexpr float kMaxWeight = 32000;
static_assert((kMaxWeight + kStreams) * kMaxElement * kMaxGemvTileRows < 0x1p31F);

TREADLE_INLINE Floats convert_sums(Floats bits) {
  return __builtin_convertvector(bit_cast_vector<Ints>(bits), Floats);
}

// `read` gives words of two adjacent channels.
struct WideningLoader : StreamPairing {
  using Type = Int8;
  static constexpr int kElements = 2 * kLanes;

  template <typename Accessed>
  static TREADLE_INLINE std::array<Floats, 1> read(Row row, int64_t first, int64_t width) {
    return {bit_cast_vector<Floats>(widen_half_bytes(load_raw<HalfBytes, Accessed>(row, first, width)))};
  }
  static TREADLE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return dot_int16_pairs(sum, a, b);
  }
};

// For dot products. A lane sums at most 1024 / kFold products, and an element of A is at most 255 * 128.
struct DotLoader : WideningLoader {
  static_assert(1024.0 / kFold * (255 * 128) * kMaxElement < 0x1p31);
  using Vectors = std::array<Floats, 1>;

  static TREADLE_INLINE Floats to_floats(Floats sums) { return convert_sums(sums); }
};

// With a full vector of rows, reducing one accumulator per row costs almost as much as the multiplications.
// So A is folded (see kFold) into two vectors, of its first and its last rows: [word / kFold][row][word %
// kFold].
bool is_folded(int64_t lanes) { return lanes == kLanes; }

void store_a_words(float* buffer, int64_t lanes, int64_t row, int64_t word, int64_t width, Words words) {
  if (is_folded(lanes)) {
    const auto pairs = bit_cast_vector<std::array<uint64_t, kLanes / kFold>>(words);
    TREADLE_UNROLL
    for (int i = 0; i < kLanes / kFold; ++i)
      store_as(buffer + (word + i * kFold) * lanes + row * kFold, pairs[i]);
    return;
  }
  const int64_t block_row = row % kDotRows<DotLoader>;
  float* block = buffer + count_gemv_floats(row - block_row, width) / 2;
  store_as(block + word * std::min<int64_t>(lanes, kDotRows<DotLoader>) + block_row * kLanes, words);
}

// Returns the power of two that brings the largest magnitude in `row` into [2^14, 2^15). A bf16 element of at
// least 2^-7 times that is then exact.
float select_row_scale(Row row, int64_t width) {
  constexpr float kMinMagnitude = 0x1p-60F;
  Floats max_abs = splat(kMinMagnitude);
  for (int64_t first = 0; first < width; first += WideningLoader::kElements) {
    const Words magnitudes = load_raw<Words, BFloat16>(row, first, width) & 0x7fff7fff;
    max_abs = max(max_abs, max(unpack_even_bf16(magnitudes), unpack_odd_bf16(magnitudes)));
  }
  const auto bits = std::bit_cast<uint32_t>(reduce_max(max_abs)[0]);
  return std::bit_cast<float>(bits & StorageFormat<float>::kExponentBits) * 0x1p-14F;
}

QuantizedGemvA quantize_a(const RowSet& a, float* buffer) {
  const int64_t lanes = count_lanes(a.count);
  Floats scales{};
  Floats max_error{};
  for (int64_t row = 0; row < lanes; ++row) {
    const Row source = a[std::min(row, a.count - 1)];
    const float scale = select_row_scale(source, a.width);
    scales = (get_lane_indices() & static_cast<int32_t>(lanes - 1)) == static_cast<int32_t>(row)
                 ? splat(scale)
                 : scales;
    Floats residuals{};  // the magnitudes of the rounding errors, in integer units
    const auto round_to_integers = [&, inverse_scale = 1 / scale](Floats values) {
      const Floats biased = values * inverse_scale + kRoundingBias;
      residuals += abs(biased - kRoundingBias - values * inverse_scale);
      return biased;
    };
    for (int64_t word = 0; 2 * word < a.width; word += kLanes) {
      const auto pairs = load_raw<Words, BFloat16>(source, 2 * word, a.width);
      const Floats even = round_to_integers(unpack_even_bf16(pairs));
      store_a_words(buffer, lanes, row, word, a.width,
                    pack_integer_pairs(even, round_to_integers(unpack_odd_bf16(pairs))));
    }
    const Floats error = reduce_sum(residuals) * (scale * kMaxElement);
    max_error = max(max_error, error < kInfinity ? error : splat(kInfinity));
  }
  return {scales, max_error[0]};
}

// `b_words` has the widened rows of all streams, as [word / kLanes][stream][word % kLanes].
TREADLE_INLINE void dot_folded_streams(std::span<const float> b_words, const float* a, float scale,
                                       float* out, int64_t stream_stride) {
  PerStream<std::array<Floats, kFold>> sums{};
  for (size_t first = 0; first < b_words.size(); first += size_t{kStreams} * kLanes) {
    TREADLE_UNROLL
    for (int word = 0; word < kLanes; word += kFold, a += kFold * kLanes) {
      TREADLE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) {
        const Floats pair =
            broadcast_word_pair(reinterpret_cast<const std::byte*>(&b_words[first + stream * kLanes + word]));
        TREADLE_UNROLL
        for (int i = 0; i < kFold; ++i)
          sums[stream][i] = dot_int16_pairs(sums[stream][i], load(a + i * kLanes), pair);
      }
    }
  }
  TREADLE_UNROLL
  for (int stream = 0; stream < kStreams; ++stream) {
    // Each 128-bit lane of `totals` has two rows of the first vector, and then two of the second.
    const Floats totals = merge_partial_sums<2>(convert_sums(sums[stream][0]), convert_sums(sums[stream][1]));
    constexpr auto kGetLane = [](int row) {
      return row % (kLanes / 2) / 2 * 4 + row / (kLanes / 2) * 2 + row % 2;
    };
    store(out + stream * stream_stride, scale * shuffle<kGetLane>(totals, totals));
  }
}

// Each iteration widens its rows, and multiplies those of the previous one, whose stores have completed by
// then.
void run_folded_dot(const StreamedRows& b, const StreamTable& table, const float* a, const GemvMatrix dots,
                    float scale) {
  constexpr int64_t kMaxWords = kStreams * 1024 / 2;
  alignas(kCacheLine) std::array<float, 2 * kMaxWords> buffer;
  const size_t word_count = kStreams * pad_to_vectors(ceil_div(b.rows.width, 2));
  const int64_t head_floats = count_gemv_floats(kLanes, b.rows.width);
  const StreamReader<DotLoader, false> reader(b.rows);
  float* words = buffer.data();
  float* previous_words = words + word_count;
  const float* previous_a = nullptr;
  float* out = nullptr;
  int64_t stream_stride = 0;
  const auto multiply_previous = [&]() __attribute__((always_inline)) {
    if (out != nullptr)
      dot_folded_streams({previous_words, word_count}, previous_a, scale, out, stream_stride);
  };
  table.for_each_row_group(
      b.heads, b.head_stride, [&](const RowPointers& pointers) __attribute__((always_inline)) {
        float* to = words;
        reader.read(pointers, 0, [&](const auto& vectors) __attribute__((always_inline)) {
          TREADLE_UNROLL
          for (int stream = 0; stream < kStreams; ++stream, to += kLanes) store(to, vectors[stream][0]);
        });
        multiply_previous();
        std::swap(words, previous_words);
        previous_a = a + pointers.head * head_floats;
        out = dots.get_address(pointers.head, pointers.first_row);
        stream_stride = pointers.stream_spacing * kLanes;
      });
  multiply_previous();
}

void run_dot(const StreamedRows& b, const StreamedRows& next, const float* a, const GemvMatrix& dots,
             float scale) {
  const StreamTable table(b, next);
  if (is_folded(dots.lanes)) return run_folded_dot(b, table, a, dots, scale);
  compute_dots<DotLoader>(b, table, a, dots, scale);
}

// The word of a row of an even stream also holds the next stream's weight. Each loop may write past its rows,
// to words that are unused or that a later loop writes.
QuantizedGemvWeights quantize_weights(const RowSet& b, const GemvMatrix& weights, Floats max_abs,
                                      float* words) {
  constexpr float kMinScale = 0x1p-125F;
  const Floats scales = max(max_abs * (1 / kMaxWeight), splat(kMinScale));
  const auto pack_range = [&](Interval rows, int64_t distance, Floats factors) {
    const float* data = weights.data;
    const auto round_to_integers = [=](int64_t index) {
      return load(data + index) * factors + load(get_dither(static_cast<uint64_t>(index) % kDitherPeriod)) +
             kRoundingBias;
    };
    for (int64_t index = rows.begin * weights.lanes; index < rows.end * weights.lanes; index += kLanes)
      store_as(words + index,
               pack_integer_pairs(round_to_integers(index), round_to_integers(index + distance)));
  };
  const int64_t stream_rows = b.count / kStreams;
  const Interval remainder{kStreams * stream_rows, b.count};
  for (int stream = 0; stream < kStreams; stream += 2)
    pack_range({stream * stream_rows, (stream + 1) * stream_rows}, stream_rows * weights.lanes, 1 / scales);
  pack_range(remainder, 0, (1.0F / kStreams) / scales);  // every stream adds these rows, and their errors
  const int64_t error_count = (remainder.begin + remainder.size() * kStreams * kStreams) * b.width;
  const Floats deviation =
      scales * (std::sqrt(kDitherVariance * static_cast<float>(error_count)) * kMaxElement / kBFloat16Error);
  return {scales, deviation * deviation};
}

void run_axpy(const StreamedRows& b, const StreamedRows& next, const GemvMatrix& words, const Floats* scales,
              const GemvAccumulator& sums, float* buffer) {
  const int64_t head_floats = count_gemv_floats(sums.count, b.rows.width);
  fill(buffer, b.heads * head_floats, 0);
  compute_axpy<WideningLoader>(b, StreamTable(b, next), words, sums.count, buffer);
  for (int64_t head = 0; head < b.heads; ++head) {
    add_head_sums<WideningLoader>(buffer + head * head_floats, sums.count, b.rows.width,
                                  sums.data + head * sums.head_stride,
                                  [row_scales = scales[head]](int64_t row, Floats bits) {
                                    return convert_sums(bits) * row_scales[row];
                                  });
  }
}

}  // namespace

constinit const Int8GemvKernels kInt16GemvKernels = {
    .quantize_a = quantize_a, .dot = run_dot, .quantize_weights = quantize_weights, .axpy = run_axpy};

}  // namespace treadle::cpu::TREADLE_ISA

#endif
