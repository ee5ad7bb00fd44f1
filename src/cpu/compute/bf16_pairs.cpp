// The bf16-pairs compute type: two bf16 elements per word, multiplied by vdpbf16ps or bfdot into fp32 sums.
// bf16 inputs are exact. Attention's P and dS are rounded, and the error of P is estimated.

#include <cfloat>

#include "cpu/compute/compute_tables.h"
#include "cpu/compute/pair_packing.h"
#include "cpu/gemm/gemm_microkernel.h"
#include "cpu/gemm/gemv_microkernel.h"
#include "cpu/gemm/probabilities.h"

#ifdef TREADLE_HAS_BF16_PAIRS

namespace treadle::cpu::TREADLE_ISA {
namespace {

struct Microkernel : VectorMicrokernel {
  static TREADLE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return dot_bf16_pairs(sum, a, b);
  }

  template <int Rows, int Vectors>
  static TREADLE_INLINE void finish_tile(RegisterTile<Rows, Vectors>& sums, const GemmArguments& gemm,
                                         int64_t row, int64_t column) {
    if constexpr (Vectors == kMaxVectors) {
      if (gemm.c.fused_epilogue != nullptr && column < gemm.c.fused_epilogue->out.width)
        return store_tile_as_bf16<Rows, Vectors>(sums, *gemm.c.fused_epilogue, row, column);
    }
    store_tile<Rows, Vectors>(sums, gemm.c, row, column);
  }
};

bool can_fuse_epilogue(const BatchedGemm& gemm) {
  const auto is_contiguous_bf16 = [](const Matrix& matrix) {
    return matrix.dtype == DType::kBFloat16 && RowSet::from_matrix(matrix).is_contiguous();
  };
  return is_contiguous_bf16(gemm.out) && (gemm.beta == 0 || is_contiguous_bf16(gemm.addend));
}

void pack_rows_with_norms(const RowSet& rows, const PackedB& layout, float* buffer, float* squared_norms) {
  std::array<Floats, kTileKeys> squares;
  dispatch_pair_access(rows, [&]<typename Element>(Element) {
    interleave_rows<Element, Microkernel>(rows, layout, buffer, squares.data());
  });
  std::fill(squares.begin() + rows.count, squares.begin() + pad_to_vectors(rows.count), Floats{});
  for (int64_t first = 0; first < rows.count; first += kLanes) {
    const Floats sums = reduce_vectors([&](int row) { return squares[first + row]; });
    // Finite, so that a masked value, whose probability is 0, adds 0 to the error estimate.
    store(squared_norms + first, sums < FLT_MAX ? sums : splat(FLT_MAX));
  }
}

// For GEMV dot products: a word holds two adjacent channels, as stored.
struct ChannelPairLoader : Microkernel {
  using Type = BFloat16;
  using Vectors = std::array<Floats, 1>;
  static constexpr int kElements = 2 * kLanes;

  template <typename Accessed>
  static TREADLE_INLINE Vectors read(Row row, int64_t first, int64_t width) {
    return {load_raw<Floats, Accessed>(row, first, width)};
  }
};

struct StreamPairLoader : ChannelPairLoader, StreamPairing {
  using StreamPairing::kStreamsPerWord;
  using StreamPairing::Vectors;
};

// Replaces each weight of an even stream by the bf16 pair of it and the next stream's weight.
void pack_weight_pairs(const StreamedRows& b, const GemvMatrix& weights) {
  const int64_t stream_rows = b.rows.count / kStreams;
  for (int64_t head = 0; head < b.heads; ++head) {
    const auto pack_range = [&](int64_t begin, int64_t end, int64_t distance) {
      for (float* word = weights.get_address(head, begin); word != weights.get_address(head, end);
           word += kLanes)
        store_as(word,
                 load_as<Words>(word) >> 16 | (load_as<Words>(word + distance * weights.lanes) & 0xffff0000));
    };
    for (int stream = 0; stream < kStreams; stream += 2)
      pack_range(stream * stream_rows, (stream + 1) * stream_rows, stream_rows);
    pack_range(kStreams * stream_rows, b.rows.count, 0);
  }
}

void compute_paired_axpy(const StreamedRows& b, const StreamTable& table, const GemvMatrix& weights,
                         int64_t count, float* partial_sums) {
  pack_weight_pairs(b, weights);
  compute_axpy<StreamPairLoader>(b, table, weights, count, partial_sums);
}

void pack_gemv_operand(const RowSet& a, DType /*b_dtype*/, float* buffer) {
  pack_gemv_rows<ChannelPairLoader>(a, buffer);
}

// Rounding p adds a variance of (kBFloat16Error * p * |v|)^2 to the output row.
struct ProbabilityWriter {
  template <typename Drop>
  static ProbabilitySums write(ScoreColumn column, Floats shift, const ProbabilityOutput& output, Drop drop) {
    const Floats ones = round_to_bf16_pairs(splat(1), splat(1));
    float* words = output.words;
    const float* norms = output.values.k_squared_norms;
    Floats rounded{};
    Floats error_variance{};
    const Floats exact = exponentiate<true>(column, shift, [&](int64_t line, Floats first, Floats second) {
      if (words != column.data) {
        store(column.data + line * column.stride, drop(line, first));
        store(column.data + (line + 1) * column.stride, drop(line + 1, second));
      }
      const Floats pair = round_to_bf16_pairs(drop(line, first), drop(line + 1, second));
      store(words + line / 2 * column.stride, pair);
      rounded = dot_bf16_pairs(rounded, pair, ones);
      error_variance += first * first * norms[line] + second * second * norms[line + 1];
    });
    return {exact, rounded, error_variance};
  }
};

// Each key's row of the buffer receives P and then dS as pairs of query rows. Pairs of keys replace
// `dscores`.
GradientOperands round_gradients(const GradientTile& tile) {
  const auto [probabilities, dscores, buffer, key_count, row_count, lanes] = tile;
  for (int64_t key = 0; key < key_count; key += 2) {
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      for (int64_t line = key; line < key + 2; ++line) {
        const int64_t offset = line * lanes + lane;
        const auto halves = bit_cast_vector<std::array<Shorts, 2>>(
            round_to_bf16(load(probabilities + offset), load(dscores + offset)));
        store_as(buffer + line * lanes + lane / 2, halves[0]);
        store_as(buffer + line * lanes + (lanes + lane) / 2, halves[1]);
      }
      const float* first = dscores + key * lanes + lane;
      store(dscores + key / 2 * lanes + lane, round_to_bf16_pairs(load(first), load(first + lanes)));
    }
  }
  return {{RowSet::from_floats(buffer, key_count, 0, lanes)},
          {RowSet::from_floats(buffer + lanes / 2, key_count, 0, lanes)},
          view_transposed_a(dscores, row_count, lanes)};
}

}  // namespace

constinit const ComputeTraits kBFloat16PairsCompute = {
    .elements_per_word = 2,
    .native_dtype = DType::kBFloat16,
    .supports_dtype = [](DType dtype) { return dtype == DType::kBFloat16; },
    .has_bf16_conversion = true,
    .pack = {.a_copy = pack_copied_words<PairReader>,
             .b_rows = pack_row_pairs,
             .b_transposed = pack_transposed_words<PairReader>,
             .b_folded = Microkernel::kSupportsFolding ? &pack_folded_words<PairReader> : nullptr,
             .b_rows_with_norms = pack_rows_with_norms},
    .gemm = {.multiply = multiply_tile<Microkernel>, .can_fuse_epilogue = can_fuse_epilogue},
    .gemv = {.max_axpy_rows = 2 * kMaxGemvRows,
             .pack_a = pack_gemv_operand,
             .dot = compute_dots<ChannelPairLoader>,
             .axpy = compute_paired_axpy,
             .add_partial_sums = add_partial_sums<StreamPairLoader>},
    .attention = {.compute_probabilities = compute_probabilities<ProbabilityWriter>,
                  .pack_gradients = round_gradients},
};

}  // namespace treadle::cpu::TREADLE_ISA

#endif
