// Hopper's asynchronous units, with the worst timing that the hardware allows: a load poisons its target at
// once and completes only when its barrier is awaited, and a store or a wgmma runs only at its wait.
#pragma once

#include <functional>

#include "cuda/ptx/runtime.h"

namespace treadle::cuda::emulator {

// What a TmaDescriptor holds.
struct TensorMap {
  TokenView view;
  int heads;
  int tokens;
};

void init_barrier(const void* barrier, int arrivals);
void arrive(const void* barrier, int bytes);
void wait_for_phase(const void* barrier, uint32_t parity);

void queue_box_load(const void* barrier, std::byte* tile, const TensorMap& map, const TmaBox& box);
void queue_bulk_load(const void* barrier, std::byte* to, const void* from, int bytes);
void queue_box_store(const std::byte* tile, const TensorMap& map, const TmaBox& box);
void queue_bulk_group(std::function<void()> transfer);
void run_bulk_groups(size_t pending);

void arrive_named_barrier(int id, int threads, bool waits);

struct SmemOperand {
  const std::byte* data;  // before the swizzle
  int slab_bytes;
  bool is_transposed;
};

// One thread's part in a wgmma.
struct Wgmma {
  DType dtype;
  int columns;
  bool accumulates;
  std::array<float, 4>* c;
  const std::array<uint32_t, 4>* a_registers;  // or else `a`
  SmemOperand a, b;
};

void queue_wgmma(const Wgmma& wgmma);
void commit_wgmma();
void wait_wgmma(size_t running);

}  // namespace treadle::cuda::emulator
