// The compute types by name, for ISA selection and reporting. Their kernels are in cpu/compute.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace treadle::cpu {

// The contents of one 32-bit word of a microkernel's operands.
enum class ComputeType : uint8_t { kFp32, kInt16Pairs, kBFloat16Pairs };

struct ComputeTypeInfo {
  std::string_view name;
  bool is_quantized;  // whether its ComputeTraits have a quantizer
};

constexpr ComputeTypeInfo get_compute_type_info(ComputeType type) {
  switch (type) {
    case ComputeType::kFp32:
      return {.name = "fp32", .is_quantized = false};
    case ComputeType::kInt16Pairs:
      return {.name = "int16 pairs", .is_quantized = true};
    case ComputeType::kBFloat16Pairs:
      return {.name = "bf16 pairs", .is_quantized = false};
  }
  std::unreachable();
}

}  // namespace treadle::cpu
