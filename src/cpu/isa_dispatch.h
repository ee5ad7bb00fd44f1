// Run-time dispatch to the kernels of an ISA. The public API calls an ISA a "CPU path".
#pragma once

#include <span>
#include <string_view>

#include "core/kernels.h"
#include "cpu/isa_selection.h"

namespace treadle::cpu {

struct IsaKernels : Kernels {
  double (*measure_fma_peak)();
  double (*measure_read_bandwidth)(std::span<const float>);
};

struct IsaEntry : IsaSpec {
  const IsaKernels* kernels;
};

// The last is the default.
std::span<const IsaEntry> list_available_isas();
const IsaEntry& get_current_isa();
void select_isa(std::string_view name);

}  // namespace treadle::cpu
