#include "cpu/gemm_counts.h"

#include <atomic>

namespace treadle::cpu {

GemmCounts add_gemm_counts(GemmCounts counts) {
  static std::atomic<int64_t> paired = 0;
  static std::atomic<int64_t> fp32 = 0;
  return {paired += counts.paired, fp32 += counts.fp32};
}

}  // namespace treadle::cpu
