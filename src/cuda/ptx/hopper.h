// The primitives that only sm_90a has: mbarriers, TMA and wgmma.
#pragma once

#include "cuda/ptx/device.h"
#include "cuda/ptx/runtime.h"

namespace treadle::cuda {

TREADLE_DEVICE int get_shared_offset(const void* data) {
  return static_cast<int>(get_shared_address(data) - get_shared_address(get_shared_memory()));
}

// Every thread of a warpgroup releases or claims registers, so that each has `Count`.
template <int Count>
TREADLE_DEVICE void deallocate_registers() {
  ptx::setmaxnreg_dec(ptx::n32_t<Count>{});
}
template <int Count>
TREADLE_DEVICE void allocate_registers() {
  ptx::setmaxnreg_inc(ptx::n32_t<Count>{});
}

// Named barriers 1 to 15, for whole warps. One completes when `threads` have synchronized or arrived.
TREADLE_DEVICE void sync_named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
TREADLE_DEVICE void arrive_named_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier. A phase completes once all its arrivals have come, and all the bytes that they expect.
struct Barrier {
  uint64_t state;

  TREADLE_DEVICE void init(int arrivals) { ptx::mbarrier_init(&state, arrivals); }
  TREADLE_DEVICE void arrive() { ptx::mbarrier_arrive(&state); }
  TREADLE_DEVICE void arrive_expect_tx(int bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &state, bytes);
  }
  // Blocks the whole warp until the phase with this parity has completed. The first phase has parity 0.
  TREADLE_DEVICE void wait_parity(uint32_t parity) {
    // A C++ loop around ptx::mbarrier_try_wait_parity makes the backward kernels spill registers.
    asm volatile(
        "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra retry; }" ::"r"(get_shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Orders this thread's writes to shared memory before later accesses by TMA and wgmma.
TREADLE_DEVICE void fence_proxy_async() { ptx::fence_proxy_async(ptx::space_shared); }

// The inverse of load_matrices<false>().
TREADLE_DEVICE void store_matrices(std::byte* row, const Fragment& f) {
  ptx::stmatrix_m8n8(reinterpret_cast<uint16_t*>(row), {f[0], f[1], f[2], f[3]});
}

// Atomic additions to global memory that is aligned to 16 bytes.
TREADLE_DEVICE void atomic_add_quad(float* address, const std::array<float, 4>& values) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

// The coordinates of `box` in the five dimensions of a TmaDescriptor, as the braced list that cuda::ptx
// takes.
#define TREADLE_TMA_COORDINATES(box)                                                                     \
  {(box).channel, (box).head, (box).tokens - (box).valid_tokens, (box).first_token + (box).valid_tokens, \
   (box).batch}

// Elements outside the tensor or past box.valid_tokens are not read, and become zero.
TREADLE_DEVICE void load_tma(std::byte* tile, const TmaDescriptor& descriptor, const TmaBox& box,
                             Barrier& barrier) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &descriptor,
                            TREADLE_TMA_COORDINATES(box), &barrier.state);
}

// Elements outside the tensor or past box.valid_tokens are not written. No coordinate may be negative. Each
// store is one bulk group.
TREADLE_DEVICE void store_tma(const std::byte* tile, const TmaDescriptor& descriptor, const TmaBox& box) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &descriptor, TREADLE_TMA_COORDINATES(box),
                            tile);
  ptx::cp_async_bulk_commit_group();
}
#undef TREADLE_TMA_COORDINATES

// Both addresses and `bytes` are multiples of 16.
TREADLE_DEVICE void load_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, from, bytes, &barrier.state);
}

// Atomically adds floats in shared memory to global memory, as one bulk group.
TREADLE_DEVICE void reduce_bulk(float* to, const void* from, int bytes) {
  ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, to,
                            static_cast<const float*>(from), bytes);
  ptx::cp_async_bulk_commit_group();
}

// Waits until all but this thread's last `Pending` bulk groups have read their shared memory.
template <int Pending>
TREADLE_DEVICE void wait_bulk_reads() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<Pending>{});
}
// Waits until all of this thread's bulk groups have written global memory.
TREADLE_DEVICE void wait_bulk_writes() { ptx::cp_async_bulk_wait_group(ptx::n32_t<0>{}); }

// A wgmma operand in shared memory: slabs of 128-byte rows with the 128-byte swizzle, `slab_bytes` apart.
class SmemDescriptor {
 public:
  TREADLE_DEVICE SmemDescriptor(const std::byte* data, int slab_bytes)
      : low_word_(get_shared_address(data) >> 4 | slab_bytes >> 4 << 16) {}

  TREADLE_DEVICE SmemDescriptor operator+(int bytes) const {
    SmemDescriptor moved = *this;
    moved.low_word_ += bytes >> 4;
    return moved;
  }
  TREADLE_DEVICE uint64_t bits() const {
    constexpr uint64_t kEightRowsApart = 1024 >> 4;
    constexpr uint64_t kSwizzleOf128 = 1;
    return kSwizzleOf128 << 62 | kEightRowsApart << 32 | low_word_;
  }

 private:
  uint32_t low_word_;
};

// The rest is for a whole warpgroup. A wgmma runs asynchronously from fence_wgmma() to the wait_wgmma() that
// covers it, and its registers may not be accessed in between.
TREADLE_DEVICE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
TREADLE_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Until only the last `Pending` commits are left.
template <int Pending>
TREADLE_DEVICE void wait_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Keeps the compiler from moving a register's uses across the calls above.
TREADLE_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TREADLE_DEVICE void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// One specialization for each N. TREADLE_C_n lists the accumulators as operands, TREADLE_NAMES_n as text.
template <int N>
struct Wgmma;

// clang-format off
#define TREADLE_C_8(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TREADLE_C_16(i) TREADLE_C_8(i), TREADLE_C_8((i) + 1)
#define TREADLE_C_32(i) TREADLE_C_16(i), TREADLE_C_16((i) + 2)
#define TREADLE_C_48(i) TREADLE_C_32(i), TREADLE_C_16((i) + 4)
#define TREADLE_C_64(i) TREADLE_C_32(i), TREADLE_C_32((i) + 4)
#define TREADLE_C_80(i) TREADLE_C_64(i), TREADLE_C_16((i) + 8)
#define TREADLE_C_96(i) TREADLE_C_64(i), TREADLE_C_32((i) + 8)
#define TREADLE_C_128(i) TREADLE_C_64(i), TREADLE_C_64((i) + 8)
#define TREADLE_C_160(i) TREADLE_C_128(i), TREADLE_C_32((i) + 16)
#define TREADLE_C_192(i) TREADLE_C_128(i), TREADLE_C_64((i) + 16)
#define TREADLE_C_256(i) TREADLE_C_128(i), TREADLE_C_128((i) + 16)
#define TREADLE_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TREADLE_NAMES_48 TREADLE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TREADLE_NAMES_64 TREADLE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TREADLE_NAMES_80 TREADLE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TREADLE_NAMES_96 TREADLE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TREADLE_NAMES_128 TREADLE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TREADLE_NAMES_160 TREADLE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define TREADLE_NAMES_192 TREADLE_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define TREADLE_NAMES_256 TREADLE_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, " \
  "%109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define TREADLE_WGMMA_OF(type, n, inputs, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" TREADLE_NAMES_##n     \
               "}, " inputs ";" : TREADLE_C_##n(0) : __VA_ARGS__)
#define TREADLE_WGMMA(...)                                                                                \
  if constexpr (std::is_same_v<Element, BFloat16>) { TREADLE_WGMMA_OF("bf16", __VA_ARGS__); }             \
  else { TREADLE_WGMMA_OF("f16", __VA_ARGS__); }
// i0 to i6 are the numbers of the operands that follow the accumulators.
#define TREADLE_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                               \
  template <> struct Wgmma<n> {                                                                           \
    template <typename Element, int TransposeA, int TransposeB, int Accumulates>                          \
    static TREADLE_DEVICE void issue(std::array<float, 4>* c, SmemDescriptor a, SmemDescriptor b) {       \
      TREADLE_WGMMA(n, "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, %" #i3 ", %" #i4,                             \
                    "l"(a.bits()), "l"(b.bits()), "n"(Accumulates), "n"(TransposeA), "n"(TransposeB))     \
    }                                                                                                     \
    template <typename Element, int TransposeA, int TransposeB, int Accumulates>                          \
    static TREADLE_DEVICE void issue(std::array<float, 4>* c, const Fragment& a, SmemDescriptor b) {      \
      TREADLE_WGMMA(n, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1, %" #i6,       \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "n"(Accumulates),          \
                    "n"(TransposeB))                                                                      \
    }                                                                                                     \
  };
TREADLE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TREADLE_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TREADLE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TREADLE_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TREADLE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TREADLE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TREADLE_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TREADLE_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TREADLE_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// c (64 x N) = a (64 x 16) @ b (16 x N), plus c if `Accumulates`. Each warp has 16 rows of c, as tiles of
// mma(). `a` is a SmemDescriptor, or the warp's rows as a Fragment. A row of an operand in shared memory
// holds consecutive K, or if it is transposed consecutive M or N.
template <typename Element, int N, bool TransposeA, bool TransposeB, bool Accumulates, typename OperandA>
TREADLE_DEVICE void issue_wgmma(std::array<float, 4>* c, const OperandA& a, SmemDescriptor b) {
  Wgmma<N>::template issue<Element, TransposeA, TransposeB, Accumulates>(c, a, b);
}

}  // namespace treadle::cuda
