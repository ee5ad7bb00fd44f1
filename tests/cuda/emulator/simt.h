// A GPU on the host, for tests: it runs one cluster at a time, with a fiber for each thread.
//
// It takes the worst case of what a GPU leaves undefined. Memory starts as NaN; a copy poisons its target at
// once and completes only at its wait; and a warp runs as far as it can before the next one starts, in
// opposite orders in even and odd blocks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

namespace treadle::cuda::emulator {

constexpr int kLanes = 32;
constexpr auto kPoison = std::byte{0xff};

struct ThreadContext {
  int thread, threads, block, blocks;
  std::byte* shared;
  int shared_bytes;
};
// Of the running thread.
const ThreadContext& get_context();

// Throws std::runtime_error for a failed assertion, or for what a GPU leaves undefined.
void run_grid(int blocks, int threads, int shared_bytes, int cluster_blocks,
              const std::function<void()>& kernel);
[[noreturn]] void fail(const char* what);

// Returns whether any thread brought true.
bool sync_threads(bool value);
void sync_cluster();
// Of block `rank` of the running cluster, which must not have exited.
std::byte* get_shared_memory(int rank);

// Each lane brings its `operands`. Once all have, one of them calls instruction() on all.
using Instruction = void (*)(const std::array<void*, kLanes>&);
void run_collective(Instruction instruction, void* operands);

// With a whole warp: lets the others run until `is_ready`.
void wait_until(const std::function<bool()>& is_ready);

// Fills `size` bytes with `bytes` of `from` and then zeros.
void queue_copy(std::byte* to, const std::byte* from, int bytes, int size);
void commit_copies();
// All but the last `pending` committed groups; with -1, also those not committed.
void complete_copies(int pending);

// Fails unless the 16 bytes are aligned and in shared memory.
void check_shared_chunk(const std::byte* address);

}  // namespace treadle::cuda::emulator
