// GCC vector types, at the width that the including ISA header has set. Everything compiled for an ISA is in
// that ISA's namespace, so that the linker never substitutes one ISA's copy of an inline function for
// another's.
#pragma once

#include <cstdint>

#include "core/elements.h"

namespace treadle::cpu::TREADLE_ISA {

constexpr int kLanes = TREADLE_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Int8s = int8_t __attribute__((vector_size(kLanes)));
// Full-width vectors of narrower integers.
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Halfwords = int16_t __attribute__((vector_size(4 * kLanes)));
using HalfBytes = int8_t __attribute__((vector_size(2 * kLanes)));  // one per lane of Halfwords

#define TREADLE_INLINE inline __attribute__((always_inline))

// Separate from read and write in core/elements.h, because a function that passes vectors is specific to an
// ISA.
template <typename Vector>
TREADLE_INLINE Vector load_as(const void* address) {
  Vector vector;
  __builtin_memcpy(&vector, address, sizeof(Vector));
  return vector;
}

template <typename Vector>
TREADLE_INLINE void store_as(void* address, Vector vector) {
  __builtin_memcpy(address, &vector, sizeof(Vector));
}

template <typename To, typename From>
TREADLE_INLINE To bit_cast_vector(From vector) {
  return __builtin_bit_cast(To, vector);
}

TREADLE_INLINE Floats splat(float value) { return value - Floats{}; }

}  // namespace treadle::cpu::TREADLE_ISA
