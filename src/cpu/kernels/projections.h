// The schedule of linear layers and of the experts' GEMMs.
#pragma once

#include "core/linear_problems.h"
#include "cpu/gemm/compute_traits.h"

namespace treadle::cpu::TREADLE_ISA {

struct ProjectionOptions {
  const ComputeTraits& preferred;
  ActivationFormat activation_format = ActivationFormat::kExact;
  // The relative error that the compute type may add. It is 0 unless the final result is rounded to bf16.
  float max_relative_error = 0;
};

// Computes all `projections` in one parallel loop. Their x and y may have any float dtype.
void run_projections(std::span<const Projection> projections, const ProjectionOptions& options);

}  // namespace treadle::cpu::TREADLE_ISA
