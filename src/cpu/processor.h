// The processor's identity and instruction-set extensions.
#pragma once

#include <cstdint>
#include <string>

namespace treadle::cpu {

enum class Vendor : uint8_t { kOther, kIntel, kAmd, kArm, kApple };

// An extension is set only if the operating system also enables it.
enum Extension : uint16_t {
  kAvx2 = 1 << 0,
  kFma = 1 << 1,
  kF16c = 1 << 2,
  kAvx512 = 1 << 3,  // F, BW, DQ and VL
  kAvx512Vnni = 1 << 4,
  kAvx512Bf16 = 1 << 5,
  kNeon = 1 << 6,
  kNeonBf16 = 1 << 7,
  kNeonDotProduct = 1 << 8,
};

struct Processor {
  Vendor vendor = Vendor::kOther;
  uint32_t family = 0;  // x86 only, as is `model`: the values that /proc/cpuinfo shows
  uint32_t model = 0;
  uint32_t extensions = 0;
};

Processor detect_processor();

// Whether this processor has an int8 dot product with 32-bit sums: AVX-512 VNNI, or Arm's sdot.
bool has_int8_dot_product();

// For example "Intel, family 6, model 207".
std::string format_identity(const Processor& processor);

}  // namespace treadle::cpu
