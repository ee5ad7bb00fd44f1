#include "cpu/isa_selection.h"

#include <algorithm>
#include <array>
#include <utility>

namespace treadle::cpu {
namespace {

constexpr uint32_t kAvx2Baseline = kAvx2 | kFma | kF16c;
constexpr uint32_t kAvx512Baseline = kAvx2Baseline | kAvx512;

// Ordered by vector width, and then by preference: int16 pairs also pay for quantization, and support fewer
// operators than bf16 pairs.
constexpr auto kIsas = std::to_array<IsaSpec>({
    {"portable", IsaFamily::kPortable, ComputeType::kFp32, 0},
    {"neon", IsaFamily::kNeon, ComputeType::kFp32, kNeon},
    {"neon_bf16", IsaFamily::kNeon, ComputeType::kBFloat16Pairs, kNeon | kNeonBf16},
    {"avx2_fp32", IsaFamily::kAvx2, ComputeType::kFp32, kAvx2Baseline},
    {"avx2", IsaFamily::kAvx2, ComputeType::kInt16Pairs, kAvx2Baseline},
    {"avx512", IsaFamily::kAvx512, ComputeType::kFp32, kAvx512Baseline},
    {"avx512_vnni", IsaFamily::kAvx512, ComputeType::kInt16Pairs, kAvx512Baseline | kAvx512Vnni},
    {"avx512_bf16", IsaFamily::kAvx512, ComputeType::kBFloat16Pairs, kAvx512Baseline | kAvx512Bf16},
});

// These cores issue vpmaddwd at half the rate of FMA, so int16 pairs do no more multiply-adds than fp32.
bool has_slow_int16_pairs(const Processor& processor) {
  constexpr uint32_t kZen3Family = 25;
  constexpr auto kHaswellAndBroadwellModels = std::to_array<uint32_t>({60, 63, 69, 70, 61, 71, 79, 86});
  if (processor.vendor == Vendor::kAmd) return processor.family < kZen3Family;
  return processor.vendor == Vendor::kIntel && processor.family == 6 &&
         std::ranges::contains(kHaswellAndBroadwellModels, processor.model);
}

// Intel's vdpbf16ps and Apple's bfdot do half the multiply-adds of fp32 FMA in the same time.
bool has_slow_bf16_pairs(const Processor& processor) {
  return processor.vendor == Vendor::kIntel || processor.vendor == Vendor::kApple;
}

bool is_at_least_as_fast_as_fp32(ComputeType type, const Processor& processor) {
  switch (type) {
    case ComputeType::kFp32:
      return true;
    case ComputeType::kInt16Pairs:
      return !has_slow_int16_pairs(processor);
    case ComputeType::kBFloat16Pairs:
      return !has_slow_bf16_pairs(processor);
  }
  std::unreachable();
}

}  // namespace

std::vector<IsaSpec> list_supported_isas(const Processor& processor) {
  std::vector<IsaSpec> isas;
  size_t default_index = 0;
  for (const IsaSpec& isa : kIsas) {
    if ((isa.extensions & ~processor.extensions) != 0) continue;
    if (is_at_least_as_fast_as_fp32(isa.preferred, processor)) default_index = isas.size();
    isas.push_back(isa);
  }
  const auto default_isa = isas.begin() + static_cast<ptrdiff_t>(default_index);
  std::rotate(default_isa, default_isa + 1, isas.end());
  return isas;
}

}  // namespace treadle::cpu
