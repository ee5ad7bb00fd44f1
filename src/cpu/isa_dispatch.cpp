#include "cpu/isa_dispatch.h"

#include <atomic>
#include <cstdlib>
#include <format>
#include <string>
#include <vector>

#include "cpu/isa_kernels.h"

namespace treadle::cpu {
namespace {

const IsaKernels* get_kernels(const IsaSpec& spec) {
#ifdef __x86_64__
  if (spec.family == IsaFamily::kAvx2) return avx2::get_kernels(spec.preferred);
  if (spec.family == IsaFamily::kAvx512) return avx512::get_kernels(spec.preferred);
#elifdef __aarch64__
  if (spec.family == IsaFamily::kNeon) return neon::get_kernels(spec.preferred);
#endif
  return portable::get_kernels(spec.preferred);
}

std::vector<IsaEntry> detect_isas() {
  std::vector<IsaEntry> isas;
  for (const IsaSpec& spec : list_supported_isas(detect_processor()))
    isas.push_back({spec, get_kernels(spec)});
  return isas;
}

const IsaEntry& find_isa(std::string_view name, std::string_view argument) {
  std::string names;
  for (const IsaEntry& isa : list_available_isas()) {
    if (isa.name == name) return isa;
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  throw std::invalid_argument(std::format("{} is '{}', but this processor runs {}", argument, name, names));
}

const IsaEntry& get_default_isa() {
  const char* forced = std::getenv("TREADLE_CPU_PATH");
  return forced != nullptr && *forced != '\0' ? find_isa(forced, "TREADLE_CPU_PATH")
                                              : list_available_isas().back();
}

std::atomic<const IsaEntry*> selected_isa = nullptr;

}  // namespace

std::span<const IsaEntry> list_available_isas() {
  static const std::vector<IsaEntry> isas = detect_isas();
  return isas;
}

const IsaEntry& get_current_isa() {
  if (const IsaEntry* isa = selected_isa) return *isa;
  static const IsaEntry& isa = get_default_isa();
  return isa;
}

void select_isa(std::string_view name) { selected_isa = &find_isa(name, "set_cpu_path: name"); }

}  // namespace treadle::cpu
