// The ComputeTraits of each compute type. Only the kernel table, in kernels/kernels.cpp, refers to them by
// name.
#pragma once

#include "cpu/gemm/compute_traits.h"

namespace treadle::cpu::TREADLE_ISA {

extern const ComputeTraits kFp32Compute;
#ifdef TREADLE_HAS_BF16_PAIRS
extern const ComputeTraits kBFloat16PairsCompute;
#endif
#ifdef TREADLE_HAS_INT16_PAIRS
extern const ComputeTraits kInt16PairsCompute;
extern const struct Int8GemvKernels kInt16GemvKernels;
#endif

}  // namespace treadle::cpu::TREADLE_ISA
