// The microkernel interface of x @ transpose(weight). The activations x are packed once, in panels of a few
// tokens, and shared by all threads. The weights are read in place and never transposed: a GEMV decodes them
// in registers, and a GEMM decodes one tile at a time and broadcasts it, with the tokens in the vector lanes.
#pragma once

#include "cpu/gemm/compute_traits.h"
#include "cpu/weights/weight_rows.h"

namespace treadle::cpu::TREADLE_ISA {

// Weight rows per decoded tile and per error check: a multiple of every register tile's height, and of
// kLanes.
constexpr int64_t kWeightTileRows = 48;
constexpr int64_t kGemvPanelTokens = 4;
constexpr int64_t kGemmPanelTokens = kRegisters / 8 * kLanes;  // the width of the register tile

// results = x @ transpose(weight[rows]), for `token_count` tokens.
struct WeightBlock {
  const WeightMatrix& weight;
  Interval rows;
  const float* panels;
  int64_t token_count;
  float* results;        // [token][get_result_stride()], with room for a full vector of tokens
  float* row_variances;  // get_result_stride() floats, written by a kernel that rounds; see RoundedOperands
  float* workspace;      // count_workspace_floats

  int64_t get_result_stride() const { return round_up(rows.size(), kWeightTileRows); }
};

constexpr int64_t count_workspace_floats(int64_t row_count, int64_t token_count, int64_t k) {
  return round_up(row_count, kWeightTileRows) * round_up(token_count, kGemmPanelTokens) +
         kGemvPanelTokens * (ceil_div(k, kGroupColumns) + 2 * kLanes);
}

// The operands that a kernel rounds to int16. It then writes the variance factors of
// compute/int16_error_estimate.h.
enum class RoundedOperands : uint8_t { kNone, kActivations, kBoth };

struct WeightKernel {
  int64_t panel_tokens;
  int64_t (*count_panel_floats)(int64_t k);
  // Packs up to panel_tokens rows of `x`, of any float dtype. Writes up to panel_tokens `variances`.
  void (*pack)(const RowSet& x, float* panel, float* variances);
  void (*multiply)(const WeightBlock& block);
  RoundedOperands rounded = RoundedOperands::kNone;
};

// The GEMVs require has_contiguous_groups, as does the int8 GEMM.
const WeightKernel& get_fp32_gemv(DType weight_dtype);
const WeightKernel& get_fp32_gemm();

// These return null if the processor has no such kernel for `weight`. The int16 kernels take bf16 or fp32
// activations, and the int8 kernels round theirs to ActivationFormat::kInt8.
const WeightKernel* find_int16_gemv(const WeightMatrix& weight);
const WeightKernel* find_int16_gemm();
const WeightKernel* find_int8_gemv(const WeightMatrix& weight);
const WeightKernel* find_int8_gemm(const WeightMatrix& weight);

}  // namespace treadle::cpu::TREADLE_ISA
