// The GEMM behind `linear` and `apply_moe`: activations times a float or quantized weight, in groups of rows.
#pragma once

#include "cuda/kernels/matrix_views.h"

namespace treadle::cuda {

// out = x @ transpose(weight) + bias, with one matrix of `weight` and one row of `bias` for each group.
struct WeightGemm {
  Matrix x;
  WeightView weight;
  View<2> bias;  // optional
  Matrix out;    // with several float matrices, in their dtype unless is_gated

  Sequences groups;                     // of the rows of out; rows after the last group are not written
  const int32_t* x_rows = nullptr;      // optional: the row of x for each row of out
  const int32_t* row_groups = nullptr;  // with groups.offsets: each row's group, or groups.count for none

  bool is_backward = false;  // out = x @ weight instead
  bool is_gated = false;     // out receives `activation` of the result, and has half its columns
  GatedActivation activation;
  ActivationFormat activation_format = ActivationFormat::kExact;
  // The precision of the operator's result. Dequantized weights and int8 activations may be rounded to it.
  DType operand_dtype = DType::kFloat32;

  // Before the activation.
  TREADLE_HOST_DEVICE int64_t count_result_columns() const {
    return is_gated ? 2 * out.columns : out.columns;
  }
};

void run_weight_gemm(const WeightGemm& gemm);

// Returns one sequence of the rows that belong to any of `groups`.
Sequences merge_groups(const Sequences& groups);

}  // namespace treadle::cuda
