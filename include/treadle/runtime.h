// The library's version, backends and thread count, and the selection of CPU kernels. A CPU path is an ISA
// together with the compute types that it uses, such as "avx2" or "neon_bf16".
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "treadle/tensor.h"

namespace treadle {

// Returns the version as "major.minor.patch".
TREADLE_API std::string_view version();

// Returns the backends in this build: "cpu", followed by "cuda" if it was enabled.
TREADLE_API std::vector<std::string_view> get_backends();

// Returns the maximum number of threads that a CPU operator uses when this thread calls it. They are OpenMP
// threads: omp_set_num_threads and OMP_NUM_THREADS set the count.
TREADLE_API int thread_count();

// Returns the processor's vendor, and on x86 its family and model.
TREADLE_API std::string get_cpu_identity();

// Returns the names of the CPU paths that this processor supports. The last is the fastest for its identity,
// and is the default unless the environment variable TREADLE_CPU_PATH names another.
TREADLE_API std::vector<std::string_view> cpu_paths();

// Returns the name of the current CPU path. Throws std::invalid_argument, as the CPU operators do, if the
// default is in effect and TREADLE_CPU_PATH names an unsupported path.
TREADLE_API std::string_view cpu_path();

// Selects the CPU path for the whole process. Throws std::invalid_argument unless `name` is in cpu_paths().
//
// Example:
//   const std::string_view previous = cpu_path();
//   set_cpu_path("portable");
//   assert(cpu_path() == "portable" && get_cpu_compute_types().matmul == "fp32");
//   set_cpu_path(previous);
TREADLE_API void set_cpu_path(std::string_view name);

// The compute type in which each kernel multiplies bf16 inputs: "fp32", "int16 pairs" or "bf16 pairs".
struct CpuComputeTypes {
  std::string_view prefill;   // attention's forward pass with many query rows for each KV head
  std::string_view decoding;  // attention's forward pass with few
  std::string_view backward;  // attention's backward pass
  std::string_view matmul;    // batched and grouped GEMM
};

// Returns the compute types of the current CPU path.
TREADLE_API CpuComputeTypes get_cpu_compute_types();

}  // namespace treadle
