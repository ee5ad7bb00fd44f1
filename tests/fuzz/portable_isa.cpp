// Replaces cpu/isa_dispatch.cpp, so that the fuzzer builds only the portable ISA.

#include "cpu/kernels/kernels.h"

namespace treadle::cpu {

const IsaEntry& get_current_isa() {
  static const IsaEntry isa{{"portable", IsaFamily::kPortable, ComputeType::kFp32, 0},
                            portable::get_kernels(ComputeType::kFp32)};
  return isa;
}

}  // namespace treadle::cpu
