// The warp-specialized persistent kernel that every Hopper operator instantiates.
//
// A block stays on its multiprocessor and takes one work tile after another. Its first warpgroups are the
// consumers, which issue wgmma. The last one has a scheduler warp, which describes work tiles in shared
// memory, and up to three loader warps. All run ahead as far as buffers are free.
#pragma once

#include "cuda/hopper/transfers.h"
#include "cuda/ptx/launch.h"

namespace treadle::cuda::hopper {

// Producer-consumer pipeline over `Stages` shared-memory buffers, with a full and an empty mbarrier per
// stage. `state` increases monotonically: the stage is `state % Stages`, the phase `state / Stages & 1`.
template <int Stages>
class Pipeline {
 public:
  TREADLE_DEVICE void init(int consumer_warps, int producer_arrivals = 1) {
    for (Barrier& barrier : full_) barrier.init(producer_arrivals);
    for (Barrier& barrier : empty_) barrier.init(consumer_warps);
  }

  // Waits until a stage is empty, and returns the barrier at which its producers arrive.
  TREADLE_DEVICE Barrier& acquire(uint32_t state) {
    empty_[state % Stages].wait_parity((state / Stages & 1) ^ 1);
    return full_[state % Stages];
  }
  TREADLE_DEVICE void wait_full(uint32_t state) { full_[state % Stages].wait_parity(state / Stages & 1); }
  TREADLE_DEVICE void release(uint32_t state) { arrive_warp(empty_[state % Stages]); }

 private:
  std::array<Barrier, Stages> full_, empty_;
};

template <typename T, int Stages>
struct Staged {
  std::array<T, Stages> stages;

  TREADLE_DEVICE T& operator[](uint32_t state) { return stages[state % Stages]; }
};

// Makes the consumer warpgroups issue their GEMMs in rotation, so that one's run during the others' softmax.
template <int Warpgroups>
struct PingPongBarrier {
  static TREADLE_DEVICE void start(int warpgroup) {
    if (Warpgroups > 1 && warpgroup == Warpgroups - 1) arrive(warpgroup);
  }
  static TREADLE_DEVICE void sync(int warpgroup) { sync_named_barrier(1 + warpgroup, 2 * kWarpgroupThreads); }
  static TREADLE_DEVICE void arrive(int warpgroup) {
    arrive_named_barrier(warpgroup == Warpgroups - 1 ? 1 : 2 + warpgroup, 2 * kWarpgroupThreads);
  }
  // Consumes the last arrival.
  static TREADLE_DEVICE void finish(int warpgroup) {
    if (Warpgroups > 1 && warpgroup == 0) sync(warpgroup);
  }
};

// Where a warp is in the sequence of work tiles, as pipeline states.
struct WorkState {
  uint32_t work;
  uint32_t step;  // of the work tile's first mainloop step
};

// How work tiles are assigned to blocks. A static assignment needs no counter in global memory.
enum class Assignment : uint8_t { kStatic, kDynamic };

// An Operator has:
//   kWarpgroups, kRegisters      the consumer warpgroups, and the registers of each of their threads
//   kLoaders, kWorkStages
//   WorkTile                     with a `step_count`
//   Buffers                      its shared memory, with an init() for one thread
//   describe(item, work)         with the scheduler warp; false skips the item
//   load<Loader>(work, buffers, state), consume(work, buffers, state, warpgroup)
template <typename Operator>
struct PersistentKernel {
  static constexpr int kConsumerWarps = Operator::kWarpgroups * kWarpgroupWarps;
  static constexpr int kMaxThreads = (Operator::kWarpgroups + 1) * kWarpgroupThreads;
  static constexpr int kInitialRegisters = 65536 / kMaxThreads / 8 * 8;
  static constexpr int kProducerRegisters =
      kInitialRegisters - Operator::kWarpgroups * (Operator::kRegisters - kInitialRegisters);
  static constexpr bool kMovesRegisters = Operator::kWarpgroups > 1;

  // The operator's tiles come first, for their alignment, and the rest fills its tail padding.
  struct Memory : Operator::Buffers {
    Staged<typename Operator::WorkTile, Operator::kWorkStages> work;
    Pipeline<Operator::kWorkStages> work_pipeline;
  };
  static_assert(sizeof(Memory) <= 227 << 10);

  Operator op;
  uint32_t item_count;
  uint32_t* next_item;  // null for a static assignment

  TREADLE_DEVICE void operator()() const {
    if (get_thread_index() == 0) {
      get_memory().init();
      get_memory().work_pipeline.init(kConsumerWarps + Operator::kLoaders);
      fence_proxy_async();
    }
    sync_block();
    if (const int warpgroup = make_uniform(get_warp_index() / kWarpgroupWarps);
        warpgroup < Operator::kWarpgroups) {
      if constexpr (kMovesRegisters) allocate_registers<Operator::kRegisters>();
      consume(warpgroup);
    } else {
      if constexpr (kMovesRegisters) deallocate_registers<kProducerRegisters>();
      produce(make_uniform(get_warp_index() - kConsumerWarps));
    }
  }

 private:
  static constexpr int kStop = -1;  // as a step_count

  static TREADLE_DEVICE Memory& get_memory() { return *reinterpret_cast<Memory*>(get_shared_memory()); }

  TREADLE_DEVICE void consume(int warpgroup) const {
    using Order = PingPongBarrier<Operator::kWarpgroups>;
    Order::start(warpgroup);
    for_each_work(
        [&](const auto& work, WorkState state) { op.consume(work, get_memory(), state, warpgroup); });
    Order::finish(warpgroup);
    wait_bulk_writes();
  }

  TREADLE_DEVICE void produce(int warp) const {
    if (warp == 3) return schedule();
    if (warp == 0) return run_loader<0>();
    warp == 1 ? run_loader<1>() : run_loader<2>();
  }

  template <int Loader>
  TREADLE_DEVICE void run_loader() const {
    if constexpr (Loader < Operator::kLoaders)
      for_each_work(
          [&](const auto& work, WorkState state) { op.template load<Loader>(work, get_memory(), state); });
  }

  TREADLE_DEVICE void schedule() const {
    for (uint32_t state = 0, round = 0; true; ++state) {
      Barrier& full = get_memory().work_pipeline.acquire(state);
      auto& work = get_memory().work[state];
      uint32_t item = claim_item(round++);
      while (item < item_count && !op.describe(item, work)) item = claim_item(round++);
      if (item >= item_count && get_lane_index() == 0) work.step_count = kStop;
      arrive_warp(full);
      if (item >= item_count) return;
    }
  }

  // Items come longest first, so a static assignment goes back and forth over the blocks.
  TREADLE_DEVICE uint32_t claim_item(uint32_t round) const {
    if (next_item != nullptr) return warp_or(get_lane_index() == 0 ? atomic_add(next_item, 1U) : 0);
    return round * get_block_count() +
           (round % 2 == 0 ? get_block_index() : get_block_count() - 1 - get_block_index());
  }

  template <typename Function>
  static TREADLE_DEVICE void for_each_work(Function function) {
    for (WorkState state{}; true; ++state.work) {
      get_memory().work_pipeline.wait_full(state.work);
      const auto& work = get_memory().work[state.work];
      if (make_uniform(work.step_count) == kStop) return;
      function(work, state);
      state.step += make_uniform(work.step_count);
      get_memory().work_pipeline.release(state.work);
    }
  }
};

template <typename Operator>
void launch_persistent(const Operator& op, int64_t item_count, Assignment assignment) {
  using Kernel = PersistentKernel<Operator>;
  const Buffer<uint32_t> next_item = allocate_zeros<uint32_t>(assignment == Assignment::kDynamic ? 1 : 0);
  launch(Kernel{op, static_cast<uint32_t>(item_count), next_item.get()},
         std::min<int64_t>(item_count, get_device_limits().multiprocessors), Kernel::kMaxThreads,
         sizeof(typename Kernel::Memory));
}

}  // namespace treadle::cuda::hopper
