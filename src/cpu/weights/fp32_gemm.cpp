// The GEMM tile of the fp32 compute type, for weights of any format and strides.

#include "cpu/weights/gemm_loop.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

class Fp32Tile {
 public:
  static constexpr int64_t kPackedFloats = kBlockK * kGemmPanelTokens;

  static void pack(const RowSet& x, int64_t /*first_k*/, float* packed, float* /*variances*/) {
    transpose_rows(x, packed, kGemmPanelTokens);
  }

  void decode(const WeightMatrix& weight, Interval rows, Interval k_range, float* /*variances*/) {
    decode_weight_block(weight, rows, k_range, values_.data());
    rows_ = RowSet::from_floats(values_.data(), rows.size(), k_range.size(), kBlockK);
  }

  void multiply(const float* packed, int64_t lanes, float* sums, PrefetchList prefetch) const {
    run_gemm({rows_}, {&get_fallback_compute(), lanes, rows_.width, packed, kGemmPanelTokens},
             Accumulator::accumulate(sums, kGemmPanelTokens), prefetch);
  }

 private:
  alignas(kCacheLine) std::array<float, kWeightTileRows * kBlockK> values_;
  RowSet rows_;
};

}  // namespace

const WeightKernel& get_fp32_gemm() { return kGemmKernel<Fp32Tile>; }

}  // namespace treadle::cpu::TREADLE_ISA
