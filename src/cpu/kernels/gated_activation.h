// The row loops of a GatedActivation. The rows may have any float dtype and stride.
#pragma once

#include "core/linear_problems.h"

namespace treadle::cpu::TREADLE_ISA {

struct GateAndUp {
  Row gate, up;
};

// Returns the two parts of `h`, which has 2 * width elements.
inline GateAndUp split_gate_up(const GatedActivation& activation, Row h, int64_t width) {
  if (!activation.is_interleaved) return {h, h.offset_by(width)};
  return {{h.data, h.dtype, 2 * h.stride}, {h.offset_by(1).data, h.dtype, 2 * h.stride}};
}

void apply_gated_activation(const GatedActivation& activation, GateAndUp inputs, int64_t width, Row out);

// Writes `scale` times the gradients of `inputs`, given that of the output.
void compute_gated_activation_gradients(const GatedActivation& activation, GateAndUp inputs, int64_t width,
                                        Row dout, float scale, GateAndUp gradients);

}  // namespace treadle::cpu::TREADLE_ISA
