// The GEMM tile and microkernel of the int8-quads compute type. Both operands have a scale for each group of
// columns, so the integer sums are scaled and added to the fp32 sums after every group.

#include "cpu/weights/gemm_loop.h"
#include "cpu/weights/int8_quads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kGroupWords = kGroupColumns / kWordBytes;
constexpr int kTileRows = 6;  // of the register tile

template <typename Instruction, bool IsMxfp4>
class Int8Tile {
 public:
  // One group of columns of one vector of tokens. A K block is laid out as [group][vector].
  struct PackedGroup {
    Instruction::Sums initial_sums;
    std::array<Bytes, kGroupWords> words;
    Floats scales;
  };
  static constexpr int kMaxVectors = kGemmPanelTokens / kLanes;
  static constexpr int64_t kPackedFloats = kBlockGroups * kMaxVectors * sizeof(PackedGroup) / sizeof(float);

  static void pack(const RowSet& x, int64_t /*first_k*/, float* packed, float* /*variances*/) {
    for (int64_t index = 0; index < ceil_div(x.width, kGroupColumns); ++index) {
      const RowSet columns = slice_columns(x, Interval{0, x.width}.get_tile(index, kGroupColumns));
      for (int64_t vector = 0; vector < ceil_div(x.count, kLanes); ++vector) {
        const RoundedGroups rounded =
            round_to_int8(transpose_groups(columns.slice(Interval{0, x.count}.get_tile(vector, kLanes))));
        PackedGroup& group = reinterpret_cast<PackedGroup*>(packed)[index * kMaxVectors + vector];
        for (int64_t word = 0; word < kGroupWords; ++word)
          group.words[word] = pack_low_bytes(&rounded.integers[4 * word], 1);
        group.initial_sums = cancel_offset<Instruction>(group.words);
        group.scales = rounded.scales * (IsMxfp4 ? kMxfp4CodeValue : 1);
      }
    }
  }

  // A tile with fewer rows than a register tile repeats its last row.
  void decode(const WeightMatrix& weight, Interval rows, Interval k_range, float* /*variances*/) {
    row_count_ = round_up(rows.size(), kTileRows);
    group_count_ = ceil_div(k_range.size(), kGroupColumns);
    const Matrix data = get_stored_block(weight, rows, k_range);
    for (int64_t index = 0; index < row_count_; ++index) {
      const int64_t row = std::min(index, data.rows - 1);
      if constexpr (IsMxfp4) {
        unpack_mxfp4_row<encode_with_offset<Instruction::kOffset>>(data.get_row(row), k_range.size(),
                                                                   codes_[index].data());
        const std::byte* exponents =
            weight.scales.get_row(rows.begin + row).data + k_range.begin / kGroupColumns;
        for (int64_t group = 0; group < group_count_; ++group)
          scales_[index][group] = look_up_e8m0(exponents[group]);
      } else {
        for (int64_t i = 0; i < group_count_ * kGroupColumns; i += kVectorBytes) {
          const auto codes = load_raw<Bytes, int8_t>(data.get_row(row), i, data.columns);
          store_as(&codes_[index][i], codes ^ static_cast<int8_t>(Instruction::kOffset));
        }
        load_group_scales(weight, rows.begin + row, k_range, scales_[index].data());
      }
    }
  }

  template <int Vectors = kMaxVectors>
  void multiply(const float* packed, int64_t lanes, float* sums, PrefetchList prefetch) const {
    if constexpr (Vectors > 1) {
      if (lanes < Vectors * kLanes) return multiply<Vectors - 1>(packed, lanes, sums, prefetch);
    }
    const auto* groups = reinterpret_cast<const PackedGroup*>(packed);
    Prefetcher prefetcher(prefetch, row_count_ / kTileRows, 2 * group_count_);  // its interval is at least 2
    for (int64_t row = 0; row < row_count_; row += kTileRows, sums += kTileRows * kGemmPanelTokens) {
      for (int64_t group = 0; group < group_count_; ++group) {
        prefetcher.prefetch_next();
        multiply_group<Vectors>(row, group, groups + group * kMaxVectors, sums);
      }
    }
  }

 private:
  template <int Vectors>
  TREADLE_INLINE void multiply_group(int64_t row, int64_t group, const PackedGroup* tokens,
                                     float* sums) const {
    using Sums = Instruction::Sums;
    std::array<std::array<Sums, Vectors>, kTileRows> products;
    TREADLE_UNROLL
    for (auto& line : products) {
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; ++j) line[j] = tokens[j].initial_sums;
    }
    TREADLE_UNROLL
    for (int64_t word = 0; word < kGroupWords; ++word) {
      std::array<Bytes, Vectors> activations;
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; ++j) activations[j] = tokens[j].words[word];
      TREADLE_UNROLL
      for (int i = 0; i < kTileRows; ++i) {
        const auto weights = bit_cast_vector<Bytes>(
            read<uint32_t>(&codes_[row + i][group * kGroupColumns + word * kWordBytes]) + Words{});
        TREADLE_UNROLL
        for (int j = 0; j < Vectors; ++j)
          products[i][j] = Instruction::multiply_add(products[i][j], weights, activations[j]);
      }
    }
    TREADLE_UNROLL
    for (int i = 0; i < kTileRows; ++i) {
      const Floats weight_scale = splat(scales_[row + i][group]);
      TREADLE_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        float* sum = sums + i * kGemmPanelTokens + j * kLanes;
        const Floats unscaled = __builtin_convertvector(Instruction::widen(products[i][j]), Floats);
        store(sum, fused_multiply_add(load(sum), unscaled * tokens[j].scales, weight_scale));
      }
    }
  }

  alignas(kCacheLine) std::array<std::array<int8_t, kBlockK>, kWeightTileRows> codes_;
  std::array<std::array<float, kBlockGroups + kLanes>, kWeightTileRows> scales_;
  int64_t row_count_ = 0;
  int64_t group_count_ = 0;
};

}  // namespace

// Without an instruction for full bytes, int8 weights are as fast in int16 pairs.
const WeightKernel* find_int8_gemm(const WeightMatrix& weight) {
#ifdef TREADLE_HAS_INT8_QUADS
  if (weight.data.dtype == DType::kInt8 && has_int8_dot_product())
    return &kGemmKernel<Int8Tile<QuadInstruction, false>>;
#endif
  if (!weight.is_mxfp4()) return nullptr;
  return dispatch_mxfp4_instruction(
      []<typename Instruction>(Instruction) { return &kGemmKernel<Int8Tile<Instruction, true>>; });
}

}  // namespace treadle::cpu::TREADLE_ISA
