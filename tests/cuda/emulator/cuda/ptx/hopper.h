// Stands in for src/cuda/ptx/hopper.h, which says what each primitive does.
#pragma once

#include "cuda/ptx/device.h"
#include "cuda/ptx/runtime.h"
#include "hopper_units.h"

namespace treadle::cuda {

inline int get_shared_offset(const void* data) {
  return static_cast<int>(static_cast<const std::byte*>(data) - get_shared_memory());
}

template <int Count>
void deallocate_registers() {}
template <int Count>
void allocate_registers() {}

inline void sync_named_barrier(int number, int threads) {
  emulator::arrive_named_barrier(number, threads, true);
}
inline void arrive_named_barrier(int number, int threads) {
  emulator::arrive_named_barrier(number, threads, false);
}

struct Barrier {
  uint64_t state;

  void init(int arrivals) const { emulator::init_barrier(this, arrivals); }
  void arrive() const { emulator::arrive(this, 0); }
  void arrive_expect_tx(int bytes) const { emulator::arrive(this, bytes); }
  void wait_parity(uint32_t parity) const { emulator::wait_for_phase(this, parity); }
};

inline void fence_proxy_async() {}

inline void store_matrices(std::byte* row, const Fragment& fragment) {
  struct Operands {
    std::byte* row;
    Fragment fragment;
  };
  emulator::check_shared_chunk(row);
  emulator::run_with_warp<[](auto lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int i = 0; i < emulator::kLanes; ++i)
        write(lane(8 * matrix + i / 4).row + i % 4 * 4, lane(i).fragment[matrix]);
    }
  }>(Operands{row, fragment});
}

inline void atomic_add_quad(float* address, const std::array<float, 4>& values) {
  require(reinterpret_cast<uintptr_t>(address) % sizeof(values) == 0, "a quad is misaligned");
  for (const float value : values) *address++ += value;
}

inline void load_tma(std::byte* tile, const TmaDescriptor& descriptor, const TmaBox& box, Barrier& barrier) {
  emulator::queue_box_load(&barrier, tile, read<emulator::TensorMap>(descriptor.opaque.data()), box);
}
inline void store_tma(const std::byte* tile, const TmaDescriptor& descriptor, const TmaBox& box) {
  emulator::queue_box_store(tile, read<emulator::TensorMap>(descriptor.opaque.data()), box);
}
inline void load_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  emulator::queue_bulk_load(&barrier, static_cast<std::byte*>(to), from, bytes);
}
inline void reduce_bulk(float* to, const void* from, int bytes) {
  emulator::queue_bulk_group([=] {
    for (size_t i = 0; i < bytes / sizeof(float); ++i) to[i] += static_cast<const float*>(from)[i];
  });
}
template <int Pending>
void wait_bulk_reads() {
  emulator::run_bulk_groups(Pending);
}
inline void wait_bulk_writes() { emulator::run_bulk_groups(0); }

struct SmemDescriptor {
  const std::byte* data;
  int slab_bytes;

  SmemDescriptor operator+(int bytes) const { return {data + bytes, slab_bytes}; }
};

inline void fence_wgmma() {}
using emulator::commit_wgmma;
template <int Running>
void wait_wgmma() {
  emulator::wait_wgmma(Running);
}
inline void fence_operand(float& /*value*/) {}
inline void fence_operand(uint32_t& /*value*/) {}

template <typename Element>
constexpr DType kDTypeOf = std::is_same_v<Element, BFloat16> ? DType::kBFloat16 : DType::kFloat16;

template <typename Element, int N, bool TransposeA, bool TransposeB, bool Accumulates, typename OperandA>
void issue_wgmma(std::array<float, 4>* c, const OperandA& a, SmemDescriptor b) {
  emulator::Wgmma wgmma{
      kDTypeOf<Element>, N, Accumulates, c, nullptr, {}, {b.data, b.slab_bytes, TransposeB}};
  if constexpr (std::is_same_v<OperandA, Fragment>) {
    wgmma.a_registers = &a;
  } else {
    wgmma.a = {a.data, a.slab_bytes, TransposeA};
  }
  emulator::queue_wgmma(wgmma);
}

}  // namespace treadle::cuda
