#include "cpu/kernels/gated_activation.h"

#include "cpu/simd/math.h"
#include "cpu/storage/rows.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kChunkColumns = 512;
using Chunk = std::array<float, kChunkColumns>;

// Specific to this ISA, as every function that passes vectors must be.
struct Sigmoid {
  TREADLE_INLINE Floats operator()(Floats x) const { return sigmoid(x); }
};

// Calls visit(first, count, gate, up) for each chunk of `inputs`, as fp32.
template <typename Visit>
void for_each_chunk(GateAndUp inputs, int64_t width, Visit visit) {
  const bool is_interleaved_fp32 =
      inputs.gate.dtype == DType::kFloat32 && inputs.gate.stride == 2 * sizeof(float) &&
      inputs.up.stride == inputs.gate.stride && inputs.up.data == inputs.gate.data + sizeof(float);
  for (int64_t first = 0; first < width; first += kChunkColumns) {
    const int64_t count = std::min(kChunkColumns, width - first);
    alignas(kCacheLine) Chunk gate;
    alignas(kCacheLine) Chunk up;
    const int64_t vector_count = is_interleaved_fp32 ? round_down(count, kLanes) : 0;
    for (int64_t i = 0; i < vector_count; i += kLanes) {
      const auto pair = deinterleave(load_as<std::array<Floats, 2>>(inputs.gate.offset_by(first + i).data));
      store(&gate[i], pair[0]);
      store(&up[i], pair[1]);
    }
    load_row(inputs.gate.offset_by(first + vector_count), count - vector_count, gate.data() + vector_count);
    load_row(inputs.up.offset_by(first + vector_count), count - vector_count, up.data() + vector_count);
    visit(first, count, gate, up);
  }
}

}  // namespace

void apply_gated_activation(const GatedActivation& activation, GateAndUp inputs, int64_t width, Row out) {
  for_each_chunk(inputs, width,
                 [activation, out](int64_t first, int64_t count, Chunk& gate, const Chunk& up) {
                   for (int64_t i = 0; i < count; i += kLanes)
                     store(&gate[i], activation.apply(load(&gate[i]), load(&up[i]), Sigmoid{}));
                   store_row(gate.data(), count, 1, out.offset_by(first));
                 });
}

void compute_gated_activation_gradients(const GatedActivation& activation, GateAndUp inputs, int64_t width,
                                        Row dout, float scale, GateAndUp gradients) {
  for_each_chunk(inputs, width, [=](int64_t first, int64_t count, Chunk& gate, Chunk& up) {
    alignas(kCacheLine) Chunk factors;
    load_row(dout.offset_by(first), count, factors.data());
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto [dgate, dup] = activation.compute_derivatives(load(&gate[i]), load(&up[i]), Sigmoid{});
      store(&gate[i], dgate * load(&factors[i]));
      store(&up[i], dup * load(&factors[i]));
    }
    store_row(gate.data(), count, scale, gradients.gate.offset_by(first));
    store_row(up.data(), count, scale, gradients.up.offset_by(first));
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
