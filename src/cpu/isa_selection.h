// Which ISAs a processor supports, and which is fastest. Both depend on its identity alone: timing at run
// time could select a different ISA in each process, and so different result bits.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/compute_type.h"
#include "cpu/processor.h"

namespace treadle::cpu {

enum class IsaFamily : uint8_t { kPortable, kAvx2, kAvx512, kNeon };

// The compute type of each operator for bf16 inputs.
struct ComputeTypes {
  ComputeType prefill;
  ComputeType decoding;
  ComputeType backward;
  ComputeType matmul;

  bool operator==(const ComputeTypes&) const = default;
};

// An ISA as the user selects it: one compilation of the kernels, with one preferred compute type.
struct IsaSpec {
  std::string_view name;
  IsaFamily family;
  ComputeType preferred;  // used wherever it supports the inputs
  uint32_t extensions;    // required

  // Decoding and the backward pass need an exact compute type.
  ComputeTypes get_compute_types() const {
    const ComputeType exact = get_compute_type_info(preferred).is_quantized ? ComputeType::kFp32 : preferred;
    return {.prefill = preferred, .decoding = exact, .backward = exact, .matmul = preferred};
  }
};

// The last is the default: the widest ISA, with the fastest compute type that each operator has.
std::vector<IsaSpec> list_supported_isas(const Processor& processor);

}  // namespace treadle::cpu
