#include "treadle/runtime.h"

#include "cpu/isa_dispatch.h"
#include "cpu/threads.h"
#include "ops/backend.h"

namespace treadle {

std::string_view version() { return TREADLE_VERSION; }
std::vector<std::string_view> get_backends() {
  if (has_backend(Device::kCuda)) return {"cpu", "cuda"};
  return {"cpu"};
}
int thread_count() { return cpu::get_max_threads(); }

std::string get_cpu_identity() { return cpu::format_identity(cpu::detect_processor()); }

std::vector<std::string_view> cpu_paths() {
  std::vector<std::string_view> names;
  for (const cpu::IsaEntry& isa : cpu::list_available_isas()) names.push_back(isa.name);
  return names;
}

std::string_view cpu_path() { return cpu::get_current_isa().name; }
void set_cpu_path(std::string_view name) { cpu::select_isa(name); }

CpuComputeTypes get_cpu_compute_types() {
  const auto get_name = [](cpu::ComputeType type) { return cpu::get_compute_type_info(type).name; };
  const cpu::ComputeTypes types = cpu::get_current_isa().get_compute_types();
  return {get_name(types.prefill), get_name(types.decoding), get_name(types.backward),
          get_name(types.matmul)};
}

}  // namespace treadle
