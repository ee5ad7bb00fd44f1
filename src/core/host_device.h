// Marks the logic that CUDA kernels share with the CPU. constexpr functions need no mark.
#pragma once

#ifdef __CUDACC__
#define TREADLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TREADLE_HOST_DEVICE inline
#endif
