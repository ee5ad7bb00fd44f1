#include "cpu/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <format>
#include <utility>

namespace treadle::cpu {
namespace {

const char* get_vendor_name(Vendor vendor) {
  switch (vendor) {
    case Vendor::kIntel:
      return "Intel";
    case Vendor::kAmd:
      return "AMD";
    case Vendor::kArm:
      return "Arm";
    case Vendor::kApple:
      return "Apple";
    case Vendor::kOther:
      return "unknown vendor";
  }
  std::unreachable();
}

}  // namespace

Processor detect_processor() {
  Processor processor;
  [[maybe_unused]] const auto add_extension = [&](Extension extension, bool is_supported) {
    if (is_supported) processor.extensions |= extension;
  };
#ifdef __x86_64__
  __builtin_cpu_init();  // this function may run before libgcc's constructor
  if (__builtin_cpu_is("intel")) processor.vendor = Vendor::kIntel;
  if (__builtin_cpu_is("amd")) processor.vendor = Vendor::kAmd;
  uint32_t signature = 0;
  uint32_t unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const uint32_t base_family = signature >> 8 & 0xf;
  processor.family = base_family + (base_family == 0xf ? signature >> 20 & 0xff : 0);
  processor.model = (signature >> 4 & 0xf) | (base_family >= 6 ? signature >> 12 & 0xf0 : 0);
  add_extension(kAvx2, __builtin_cpu_supports("avx2"));
  add_extension(kFma, __builtin_cpu_supports("fma"));
  add_extension(kF16c, __builtin_cpu_supports("f16c"));
  add_extension(kAvx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
  add_extension(kAvx512Vnni, __builtin_cpu_supports("avx512vnni"));
  add_extension(kAvx512Bf16, __builtin_cpu_supports("avx512bf16"));
#elifdef __aarch64__
  add_extension(kNeon, true);
#ifdef __linux__
  add_extension(kNeonBf16, (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0);
  add_extension(kNeonDotProduct, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0);
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) {  // the kernel emulates this read
    uint64_t main_id = 0;
    asm volatile("mrs %0, midr_el1" : "=r"(main_id));
    const uint64_t implementer = main_id >> 24 & 0xff;
    if (implementer == 0x41) processor.vendor = Vendor::kArm;
    if (implementer == 0x61) processor.vendor = Vendor::kApple;
  }
#endif
#endif
  return processor;
}

bool has_int8_dot_product() {
  static const bool is_supported = (detect_processor().extensions & (kAvx512Vnni | kNeonDotProduct)) != 0;
  return is_supported;
}

std::string format_identity(const Processor& processor) {
  const char* vendor = get_vendor_name(processor.vendor);
  if (processor.family == 0) return vendor;
  return std::format("{}, family {}, model {}", vendor, processor.family, processor.model);
}

}  // namespace treadle::cpu
