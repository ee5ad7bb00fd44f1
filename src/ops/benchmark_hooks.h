// Measurements for the benchmarks and tests, which reach them through the Python binding. Not public.
#pragma once

#include "cpu/gemm_counts.h"
#include "treadle/tensor.h"

namespace treadle {

// Returns the totals since the process started.
cpu::GemmCounts get_gemm_counts();

// Returns the fp32 FLOP/s of the current ISA on all threads.
double measure_fma_peak();

// Returns the bytes/s at which all threads read `buffer`, a contiguous fp32 vector on the CPU.
double measure_read_bandwidth(const Tensor& buffer);

}  // namespace treadle
