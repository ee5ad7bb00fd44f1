// The default ISA and its compute types, for processors described by vendor, model and extensions.

#include "cpu/isa_selection.h"

#include <gtest/gtest.h>

#include <array>

#include "treadle/runtime.h"

namespace treadle::cpu {
namespace {

using Names = std::vector<std::string_view>;

constexpr uint32_t kHaswell = kAvx2 | kFma | kF16c;
constexpr uint32_t kSkylakeServer = kHaswell | kAvx512;
constexpr uint32_t kCascadeLake = kSkylakeServer | kAvx512Vnni;
constexpr uint32_t kCooperLake = kCascadeLake | kAvx512Bf16;

constexpr ComputeTypes kAllFp32{ComputeType::kFp32, ComputeType::kFp32, ComputeType::kFp32,
                                ComputeType::kFp32};
constexpr ComputeTypes kAllBFloat16{ComputeType::kBFloat16Pairs, ComputeType::kBFloat16Pairs,
                                    ComputeType::kBFloat16Pairs, ComputeType::kBFloat16Pairs};
constexpr ComputeTypes kInt16AndFp32{.prefill = ComputeType::kInt16Pairs,
                                     .decoding = ComputeType::kFp32,
                                     .backward = ComputeType::kFp32,
                                     .matmul = ComputeType::kInt16Pairs};

struct DefaultCase {
  std::string_view processor_name;
  Processor processor;
  std::string_view expected_isa;
  ComputeTypes expected_types;
};

constexpr auto kDefaultCases = std::to_array<DefaultCase>({
    {"Ivy Bridge", {Vendor::kIntel, 6, 62, kF16c}, "portable", kAllFp32},
    {"Haswell", {Vendor::kIntel, 6, 63, kHaswell}, "avx2_fp32", kAllFp32},
    {"Broadwell", {Vendor::kIntel, 6, 79, kHaswell}, "avx2_fp32", kAllFp32},
    {"Alder Lake", {Vendor::kIntel, 6, 151, kHaswell}, "avx2", kInt16AndFp32},
    {"Skylake-SP", {Vendor::kIntel, 6, 85, kSkylakeServer}, "avx512", kAllFp32},
    {"Cascade Lake", {Vendor::kIntel, 6, 85, kCascadeLake}, "avx512_vnni", kInt16AndFp32},
    {"Cooper Lake", {Vendor::kIntel, 6, 85, kCooperLake}, "avx512_vnni", kInt16AndFp32},
    {"Sapphire Rapids", {Vendor::kIntel, 6, 143, kCooperLake}, "avx512_vnni", kInt16AndFp32},
    {"Emerald Rapids", {Vendor::kIntel, 6, 207, kCooperLake}, "avx512_vnni", kInt16AndFp32},
    {"Emerald Rapids, VNNI hidden",
     {Vendor::kIntel, 6, 207, kSkylakeServer | kAvx512Bf16},
     "avx512",
     kAllFp32},
    {"Granite Rapids", {Vendor::kIntel, 6, 173, kCooperLake}, "avx512_vnni", kInt16AndFp32},
    {"Zen 1", {Vendor::kAmd, 23, 1, kHaswell}, "avx2_fp32", kAllFp32},
    {"Zen 2", {Vendor::kAmd, 23, 49, kHaswell}, "avx2_fp32", kAllFp32},
    {"Zen 3", {Vendor::kAmd, 25, 1, kHaswell}, "avx2", kInt16AndFp32},
    {"Zen 4", {Vendor::kAmd, 25, 17, kCooperLake}, "avx512_bf16", kAllBFloat16},
    {"Zen 5", {Vendor::kAmd, 26, 2, kCooperLake}, "avx512_bf16", kAllBFloat16},
    {"Zen 5, BF16 hidden", {Vendor::kAmd, 26, 2, kCascadeLake}, "avx512_vnni", kInt16AndFp32},
    {"Neoverse N1", {Vendor::kArm, 0, 0, kNeon}, "neon", kAllFp32},
    {"Neoverse V1", {Vendor::kArm, 0, 0, kNeon | kNeonBf16}, "neon_bf16", kAllBFloat16},
    {"Apple M2", {Vendor::kApple, 0, 0, kNeon | kNeonBf16}, "neon", kAllFp32},
    {"unknown", {}, "portable", kAllFp32},
});

Names list_isa_names(const Processor& processor) {
  Names names;
  for (const IsaSpec& isa : list_supported_isas(processor)) names.push_back(isa.name);
  return names;
}

TEST(IsaSelection, DefaultDependsOnVendorModelAndExtensions) {
  for (const DefaultCase& test_case : kDefaultCases) {
    SCOPED_TRACE(test_case.processor_name);
    const IsaSpec isa = list_supported_isas(test_case.processor).back();
    EXPECT_EQ(isa.name, test_case.expected_isa);
    EXPECT_EQ(isa.get_compute_types(), test_case.expected_types);
  }
}

TEST(IsaSelection, SlowerIsasStayAvailable) {
  EXPECT_EQ(list_isa_names({Vendor::kIntel, 6, 207, kCooperLake}),
            (Names{"portable", "avx2_fp32", "avx2", "avx512", "avx512_bf16", "avx512_vnni"}));
  EXPECT_EQ(list_isa_names({Vendor::kApple, 0, 0, kNeon | kNeonBf16}),
            (Names{"portable", "neon_bf16", "neon"}));
}

TEST(IsaSelection, VectorIsasRequireAvx2FmaAndF16c) {
  for (const uint32_t missing : {kAvx2, kFma, kF16c})
    EXPECT_EQ(list_isa_names({Vendor::kAmd, 26, 2, kCooperLake & ~missing}), Names{"portable"}) << missing;
}

TEST(IsaSelection, ComputeTypesMatchTheCurrentIsa) {
  for (const std::string_view name : cpu_paths()) {
    set_cpu_path(name);
    const CpuComputeTypes types = get_cpu_compute_types();
    const std::string_view exact = name.ends_with("bf16") ? "bf16 pairs" : "fp32";
    const std::string_view fastest = name == "avx2" || name == "avx512_vnni" ? "int16 pairs" : exact;
    EXPECT_EQ((Names{types.prefill, types.decoding, types.backward, types.matmul}),
              (Names{fastest, exact, exact, fastest}))
        << name;
  }
}

}  // namespace
}  // namespace treadle::cpu
