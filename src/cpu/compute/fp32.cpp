// The fp32 compute type: one element per word, multiplied by FMA. It decodes every storage format, and is the
// fallback of the other compute types.

#include "cpu/compute/compute_tables.h"
#include "cpu/compute/fp32_gemv.h"
#include "cpu/gemm/gemm_microkernel.h"
#include "cpu/gemm/pack_loops.h"
#include "cpu/gemm/probabilities.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

struct Microkernel : VectorMicrokernel {
  // Not `sum + a * b`, which GCC leaves unfused in a loop with one accumulator: the bits of a sum would then
  // depend on the size of its register tile.
  static TREADLE_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
    return fused_multiply_add(sum, a, b);
  }
};

struct WordReader {
  template <typename Function>
  static TREADLE_INLINE void dispatch(const RowSet& rows, Function function) {
    const int64_t width = rows.width;
    dispatch_format<OperandFormats>(rows.dtype, rows.has_full_vectors(), [&]<typename Element>(Element) {
      function([width](Row row, int64_t word) { return load<Element>(row, word, width); });
    });
  }
};

template <typename Element>
void decode_rows(const RowSet rows, const PackedB layout, float* buffer) {
  for (int64_t index = 0; index < rows.count; ++index) {
    const Row row = rows[index];
    for (uint64_t column = 0; column < static_cast<uint64_t>(layout.columns); column += kLanes) {
      store(buffer + column / kPanelColumns * layout.panel_stride + index * layout.k_stride +
                column % kPanelColumns,
            load<Element>(row, column, rows.width));
    }
  }
}

void pack_rows(const RowSet& rows, const PackedB& layout, float* buffer) {
  dispatch_format<OperandFormats>(rows.dtype, rows.has_full_vectors(), [&]<typename Element>(Element) {
    decode_rows<Element>(rows, layout, buffer);
  });
}

struct ProbabilityWriter {
  template <typename Drop>
  static ProbabilitySums write(ScoreColumn column, Floats shift, const ProbabilityOutput& /*output*/,
                               Drop drop) {
    const Floats sum = exponentiate<false>(column, shift, [&](int64_t line, Floats first, Floats second) {
      store(column.data + line * column.stride, drop(line, first));
      store(column.data + (line + 1) * column.stride, drop(line + 1, second));
    });
    return {sum, sum};
  }
};

GradientOperands view_gradients(const GradientTile& tile) {
  return {{RowSet::from_floats(tile.probabilities, tile.key_count, 0, tile.lanes)},
          {RowSet::from_floats(tile.dscores, tile.key_count, 0, tile.lanes)},
          view_transposed_a(tile.dscores, tile.row_count, tile.lanes)};
}

}  // namespace

constinit const ComputeTraits kFp32Compute = {
    .elements_per_word = 1,
    .native_dtype = DType::kFloat32,
    .supports_dtype = [](DType /*dtype*/) { return true; },
    .pack = {.a_copy = pack_copied_words<WordReader>,
             .b_rows = pack_rows,
             .b_transposed = pack_transposed_words<WordReader>,
             .b_folded = Microkernel::kSupportsFolding ? &pack_folded_words<WordReader> : nullptr},
    .gemm = {.multiply = multiply_tile<Microkernel>},
    .gemv = {.max_axpy_rows = kMaxGemvRows,
             .pack_a = pack_fp32_gemv_a,
             .dot = compute_fp32_dots,
             .axpy = compute_fp32_axpy,
             .add_partial_sums = add_fp32_partial_sums},
    .attention = {.compute_probabilities = compute_probabilities<ProbabilityWriter>,
                  .pack_gradients = view_gradients},
};

const ComputeTraits& get_fallback_compute() { return kFp32Compute; }

}  // namespace treadle::cpu::TREADLE_ISA
