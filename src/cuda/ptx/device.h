// Every hardware primitive that kernels use, for sm_80 and later. Kernels touch the GPU through this
// directory alone, so that tests/cuda/emulator can stand in for it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cassert>
#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "core/elements.h"

#define TREADLE_DEVICE __device__ __forceinline__
// For code outside a mainloop that all instantiations of a kernel can share, which saves compile time.
#define TREADLE_DEVICE_NOINLINE __device__ __noinline__
// Loops over registers must unroll completely, or their arrays live in local memory.
#define TREADLE_UNROLL _Pragma("unroll")
#define TREADLE_PRAGMA(text) _Pragma(#text)
#define TREADLE_UNROLL_BY(count) TREADLE_PRAGMA(unroll(count))
#define TREADLE_NO_UNROLL TREADLE_UNROLL_BY(1)

namespace treadle::cuda {

// Inline PTX remains for the instructions and qualifiers that this library lacks.
namespace ptx = ::cuda::ptx;

constexpr unsigned kFullMask = 0xffffffff;

// Grids and blocks have one axis, and blocks hold whole warps.
TREADLE_DEVICE int get_thread_index() { return static_cast<int>(threadIdx.x); }
TREADLE_DEVICE int get_thread_count() { return static_cast<int>(blockDim.x); }
TREADLE_DEVICE int get_block_index() { return static_cast<int>(blockIdx.x); }
TREADLE_DEVICE int get_block_count() { return static_cast<int>(gridDim.x); }

TREADLE_DEVICE std::byte* get_shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];  // NOLINT(modernize-avoid-c-arrays)
  return memory;
}

// A device-side assertion. Kernels are always built without NDEBUG.
TREADLE_DEVICE void require(bool holds, [[maybe_unused]] const char* what) {
#ifdef TREADLE_HOPPER
  // A call anywhere in a kernel serializes its wgmma. check_indices() has run before, to name the cause.
  if (!holds) __trap();
#else
  if (!holds) __assert_fail(what, "treadle", 0, "index check");
#endif
}

TREADLE_DEVICE void sync_block() { __syncthreads(); }
TREADLE_DEVICE bool sync_block_any(bool value) { return __syncthreads_or(value) != 0; }
TREADLE_DEVICE void sync_warp() { __syncwarp(); }

// All lanes of a warp call these together.
template <typename T>
TREADLE_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(kFullMask, value, from_lane);
}
TREADLE_DEVICE uint32_t ballot(bool value) { return __ballot_sync(kFullMask, value); }
TREADLE_DEVICE int warp_sum(int value) { return __reduce_add_sync(kFullMask, value); }
TREADLE_DEVICE int warp_min(int value) { return __reduce_min_sync(kFullMask, value); }
TREADLE_DEVICE int warp_max(int value) { return __reduce_max_sync(kFullMask, value); }
TREADLE_DEVICE uint32_t warp_or(uint32_t bits) { return __reduce_or_sync(kFullMask, bits); }

TREADLE_DEVICE int count_ones(uint32_t bits) { return __popc(bits); }

// A word with its lowest `count` bits set, or all of them if `count` exceeds 32.
TREADLE_DEVICE uint32_t make_low_bits(uint32_t count) { return __funnelshift_lc(~0U, 0, count); }

// Returns the previous value.
template <typename T>
TREADLE_DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}
TREADLE_DEVICE void atomic_or(uint32_t* address, uint32_t bits) { atomicOr(address, bits); }
// To global memory, aligned to the pair.
TREADLE_DEVICE void atomic_add_pair(float* address, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(address), make_float2(first, second));
#else
  atomicAdd(address, first);
  atomicAdd(address + 1, second);
#endif
}
// Orders this thread's accesses at device scope.
TREADLE_DEVICE void fence() { __threadfence(); }

// A flag in global memory, by which a block publishes its earlier writes to other blocks.
// NOLINTNEXTLINE(readability-non-const-parameter): the PTX writes *flag
TREADLE_DEVICE void store_release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
// With the whole warp: spins until is_ready(*flag), and returns that value.
template <typename Predicate>
TREADLE_DEVICE int wait_for_flag(const int* flag, Predicate is_ready) {
  while (true) {
    int value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    value = warp_min(value);
    if (is_ready(value)) return value;
  }
}

// A cluster is consecutive blocks. Before sm_90 it is always one block.
TREADLE_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  ptx::barrier_cluster_arrive();
  ptx::barrier_cluster_wait();
#else
  sync_block();
#endif
}
// The same shared variable in block `rank` of the cluster.
template <typename T>
TREADLE_DEVICE T* map_to_block(T* shared, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

TREADLE_DEVICE uint32_t get_shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Fills 16 bytes of shared memory with `bytes` of global memory and then zeros. Both are aligned to 16.
// For 0 bytes, `from` is not read.
TREADLE_DEVICE void copy_async(std::byte* to, const std::byte* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(get_shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}
// The same for 4 bytes that are aligned to 4.
TREADLE_DEVICE void copy_word_async(std::byte* to, const std::byte* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(get_shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}
// Until this thread's copies have completed.
TREADLE_DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Ends a group of this thread's copies.
TREADLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Until all but the last `pending` groups have completed, from 1 to 3.
TREADLE_DEVICE void wait_older_copies(int pending = 1) {
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
}

using Fragment = std::array<uint32_t, 4>;

// Four 8x8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m. Register m of lane 4r + c gets
// elements (r, 2c) and (r, 2c + 1) of matrix m, or of its transpose.
template <bool Transposed>
TREADLE_DEVICE Fragment load_matrices(const std::byte* row) {
  uint32_t registers[4];  // NOLINT(modernize-avoid-c-arrays): cuda::ptx takes a C array
  const auto* elements = reinterpret_cast<const uint16_t*>(row);
  if constexpr (Transposed) {
    ptx::ldmatrix_m8n8_trans(ptx::space_shared, registers, elements);
  } else {
    ptx::ldmatrix_m8n8(ptx::space_shared, registers, elements);
  }
  return {registers[0], registers[1], registers[2], registers[3]};
}

// c (16x8) += a (16 x 8 words) @ b (8 words x 8). A word is two 16-bit elements, or one float truncated to
// tf32. In lane 4g + t: a[i] is word (g + 8 (i % 2), t + 4 (i / 2)); b0 and b1 are words (t, g) and (t + 4,
// g); c[i] is element (g + 8 (i / 2), 2t + i % 2).
template <typename Element>
TREADLE_DEVICE void mma(std::array<float, 4>& c, const Fragment& a, uint32_t b0, uint32_t b1) {
#define TREADLE_MMA(shape, type)                                                      \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, BFloat16>) {
    TREADLE_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<Element, Float16>) {
    TREADLE_MMA("m16n8k16", "f16");
  } else {
    TREADLE_MMA("m16n8k8", "tf32");
  }
#undef TREADLE_MMA
}

// Rounds to nearest even. The first element takes the low half.
template <typename Element>
TREADLE_DEVICE uint32_t round_pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

template <typename Element>
TREADLE_DEVICE std::array<float, 2> widen_pair(uint32_t word) {
  if constexpr (std::is_same_v<Element, BFloat16>) {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
  } else {
    return {__half2float(__ushort_as_half(word & 0xffff)), __half2float(__ushort_as_half(word >> 16))};
  }
}

// a * b + c on both halves, rounded once. Subnormals count.
template <typename Element>
TREADLE_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  }
  return word;
}

// Byte i of the result is byte (nibble i of `selector`) % 8 of high:low, or from 8 up its replicated sign.
TREADLE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(selector));
  return word;
}

// Two E4M3 codes as a pair of fp16, only if has_float8_conversion().
#if __CUDA_ARCH__ >= 890
TREADLE_DEVICE bool has_float8_conversion() { return true; }
TREADLE_DEVICE uint32_t widen_float8_pair(uint16_t codes) {
  uint32_t word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(codes));
  return word;
}
#else
TREADLE_DEVICE bool has_float8_conversion() { return false; }
TREADLE_DEVICE uint32_t widen_float8_pair(uint16_t /*codes*/) { __builtin_unreachable(); }
#endif

// Within 2 units in the last place; subnormal results become 0.
TREADLE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Within 1 unit in the last place.
TREADLE_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A multiplication that is never contracted into an FMA.
TREADLE_DEVICE float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }

}  // namespace treadle::cuda
