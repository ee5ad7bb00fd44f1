#include "simt.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace treadle::cuda::emulator {
namespace {

constexpr int kChunkBytes = 16;
constexpr size_t kStackBytes = (32 << 10) + 320;  // odd, so that stacks do not share cache sets

struct Copy {
  std::byte* to;
  const std::byte* from;
  int bytes;
  int size;
  int batch;
};

enum class State : uint8_t { kRunnable, kAtCollective, kAtBlock, kAtCluster, kWaiting, kDone };

struct Thread {
  State state = State::kRunnable;
  Instruction instruction = nullptr;
  void* operands = nullptr;
  const std::function<bool()>* is_ready = nullptr;
  std::vector<Copy> copies;
  int batches = 0;
  boost::context::fiber fiber;
};

class Block {
 public:
  Block(ThreadContext initial, const std::function<void()>& kernel)
      : context(initial), shared_(initial.shared_bytes / sizeof(Line) + 1), threads_(initial.threads) {
    thread_local boost::context::pooled_fixedsize_stack stacks(kStackBytes);
    context.shared = shared_.front().bytes.data();
    std::fill_n(context.shared, initial.shared_bytes, kPoison);
    for (Thread& thread : threads_) {
      thread.fiber = {std::allocator_arg, stacks, [&](boost::context::fiber&& scheduler) {
                        scheduler_ = std::move(scheduler);
                        run_thread(thread, kernel);
                        return std::move(scheduler_);
                      }};
    }
  }

  // Until all threads have exited or reached a cluster barrier.
  void run() {
    has_started = true;
    State state = State::kAtBlock;
    while (state == State::kAtBlock) {
      run_warps();
      block_result = std::exchange(block_votes, false);
      state = threads_.front().state;
      for (Thread& thread : threads_) {
        if (thread.state != state) fail("some threads of a block skipped a barrier");
        thread.state = State::kRunnable;
      }
    }
    has_exited = state == State::kDone;
  }

  Thread& get_running_thread() { return threads_[context.thread]; }

  void wait(State state) {
    get_running_thread().state = state;
    scheduler_ = std::move(scheduler_).resume();
  }

  ThreadContext context;
  bool has_started = false;
  bool has_exited = false;
  bool block_votes = false;
  bool block_result = false;

 private:
  struct alignas(1024) Line {
    std::array<std::byte, 1024> bytes;
  };

  int get_run_order(int index, int count) const { return context.block % 2 == 0 ? index : count - 1 - index; }

  void run_thread(Thread& thread, const std::function<void()>& kernel) {
    try {
      kernel();
      if (!thread.copies.empty()) fail("a thread ended with copies in flight");
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    thread.state = State::kDone;
  }

  // Until all have ended, or wait for the block.
  void run_warps() {
    const int warps = context.threads / kLanes;
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int warp = 0; warp < warps; ++warp) {
        Thread* lanes = &threads_[get_run_order(warp, warps) * kLanes];
        const bool wakes = lanes->state == State::kWaiting && (*lanes->is_ready)();
        if (lanes->state != State::kRunnable && !wakes) continue;
        run_warp(lanes);
        has_moved = true;
      }
    }
    if (std::ranges::count(threads_, State::kWaiting, &Thread::state) != 0) fail("a warp is deadlocked");
  }

  // Until its lanes have ended, or wait for other warps.
  void run_warp(Thread* lanes) {
    while (true) {
      std::array<void*, kLanes> operands{};
      for (int index = 0; index < kLanes; ++index) {
        Thread& thread = lanes[get_run_order(index, kLanes)];
        context.thread = static_cast<int>(&thread - threads_.data());
        thread.instruction = nullptr;
        thread.fiber = std::move(thread.fiber).resume();
        if (failure_) std::rethrow_exception(failure_);
        operands[&thread - lanes] = thread.operands;
      }
      if (std::any_of(lanes, lanes + kLanes, [&](const Thread& lane) {
            return lane.instruction != lanes->instruction || lane.state != lanes->state;
          }))
        fail("the lanes of a warp reached different instructions");
      if (lanes->instruction == nullptr) return;
      lanes->instruction(operands);
    }
  }

  std::vector<Line> shared_;
  boost::context::fiber scheduler_;
  std::exception_ptr failure_;
  std::vector<Thread> threads_;
};

thread_local Block* current = nullptr;
thread_local std::deque<Block>* current_cluster = nullptr;

}  // namespace

const ThreadContext& get_context() { return current->context; }

void fail(const char* what) { throw std::runtime_error(std::string("device-side assertion: ") + what); }

void run_grid(int blocks, int threads, int shared_bytes, int cluster_blocks,
              const std::function<void()>& kernel) {
  const int clusters = blocks / cluster_blocks;
  for (int index = 0; index < clusters; ++index) {
    const int scattered = index % 2 == 0 ? index / 2 : clusters - 1 - index / 2;
    std::deque<Block> cluster;
    current_cluster = &cluster;
    for (int rank = 0; rank < cluster_blocks; ++rank)
      cluster.emplace_back(
          ThreadContext{0, threads, scattered * cluster_blocks + rank, blocks, nullptr, shared_bytes},
          kernel);
    while (!cluster.front().has_exited) {
      for (int rank = 0; rank < cluster_blocks; ++rank) {
        current = &cluster[index % 2 == 0 ? rank : cluster_blocks - 1 - rank];
        current->run();
      }
      if (std::ranges::count(cluster, true, &Block::has_exited) % cluster_blocks != 0)
        fail("some blocks of a cluster skipped a barrier");
    }
  }
}

void sync_cluster() { current->wait(State::kAtCluster); }

std::byte* get_shared_memory(int rank) {
  const Block& block = current_cluster->at(rank);
  if (!block.has_started || block.has_exited)
    fail("a block accesses the shared memory of one that is not running");
  return block.context.shared;
}

bool sync_threads(bool value) {
  current->block_votes |= value;
  current->wait(State::kAtBlock);
  return current->block_result;
}

void run_collective(Instruction instruction, void* operands) {
  Thread& thread = current->get_running_thread();
  thread.instruction = instruction;
  thread.operands = operands;
  current->wait(State::kAtCollective);
}

void wait_until(const std::function<bool()>& is_ready) {
  current->get_running_thread().is_ready = &is_ready;
  current->wait(State::kWaiting);
}

void check_shared_chunk(const std::byte* address) {
  const auto offset = address - get_context().shared;
  if (offset < 0 || offset + kChunkBytes > get_context().shared_bytes || offset % kChunkBytes != 0)
    fail("a shared address is misaligned or out of bounds");
}

void queue_copy(std::byte* to, const std::byte* from, int bytes, int size) {
  check_shared_chunk(to - reinterpret_cast<uintptr_t>(to) % kChunkBytes / size * size);
  if (reinterpret_cast<uintptr_t>(from) % size != 0 || bytes < 0 || bytes > size)
    fail("a copy is misaligned");
  std::fill_n(to, size, kPoison);
  Thread& thread = current->get_running_thread();
  thread.copies.push_back({to, from, bytes, size, thread.batches});
}

void commit_copies() { ++current->get_running_thread().batches; }

void complete_copies(int pending) {
  Thread& thread = current->get_running_thread();
  std::erase_if(thread.copies, [&](const Copy& copy) {
    if (copy.batch >= thread.batches - pending) return false;
    std::fill(std::copy_n(copy.from, copy.bytes, copy.to), copy.to + copy.size, std::byte{0});
    return true;
  });
}

}  // namespace treadle::cuda::emulator
