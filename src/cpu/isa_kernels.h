// The entry point of each compilation of the kernels. A build defines only those of its architecture.
#pragma once

#include "cpu/isa_dispatch.h"

namespace treadle::cpu {

// `preferred` is IsaSpec::preferred.
namespace portable {
const IsaKernels* get_kernels(ComputeType preferred);
}
namespace avx2 {
const IsaKernels* get_kernels(ComputeType preferred);
}
namespace avx512 {
const IsaKernels* get_kernels(ComputeType preferred);
}
namespace neon {
const IsaKernels* get_kernels(ComputeType preferred);
}

}  // namespace treadle::cpu
