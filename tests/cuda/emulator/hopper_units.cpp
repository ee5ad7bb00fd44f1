#include "hopper_units.h"

#include <deque>
#include <map>
#include <utility>

#include "simt.h"

namespace treadle::cuda::emulator {
namespace {

constexpr int kRowBytes = 128;
constexpr int kRowElements = 64;
constexpr int kStepK = 16;

// As the hardware does it: on the bits of the address.
template <typename Byte>
Byte* apply_swizzle(Byte* address) {
  const auto offset = address - get_context().shared;
  Byte* moved = address + ((offset ^ (offset >> 3 & 0x70)) - offset);
  check_shared_chunk(moved - offset % 16);
  return moved;
}

// Calls visit(shared, global) on each element of a box; `global` is null out of bounds.
template <typename Byte, typename Visit>
void visit_box(Byte* tile, const TensorMap& map, const TmaBox& box, Visit visit) {
  if ((tile - get_context().shared) % (8 * kRowBytes) != 0) fail("a box is misaligned");
  if (box.tokens != map.tokens || box.valid_tokens < 0 || box.valid_tokens > box.tokens ||
      (box.valid_tokens > 0 && box.first_token + box.valid_tokens > map.view.shape[1]))
    fail("a box has a wrong token count");
  for (int row = 0; row < map.heads * map.tokens; ++row) {
    const int head = box.head + row % map.heads;
    const bool is_inside =
        row / map.heads < box.valid_tokens && head < map.view.shape[2] && box.batch < map.view.shape[0];
    for (int column = 0; column < kRowElements; ++column) {
      const int channel = box.channel + column;
      visit(apply_swizzle(tile + row * kRowBytes + 2 * column),
            is_inside && channel < map.view.get_width()
                ? map.view.get_row(box.batch, box.first_token + row / map.heads, head).offset_by(channel).data
                : nullptr);
    }
  }
}

struct BarrierState {
  int arrivals = 0;
  int missing = 0;
  uint32_t parity = 0;
  int bytes = 0;  // expected, less those queued
  std::vector<std::function<void()>> copies;

  void try_complete_phase() {
    if (missing != 0 || bytes != 0) return;
    for (const auto& copy : copies) copy();
    *this = {arrivals, arrivals, parity ^ 1};
  }
};

struct NamedBarrier {
  int threads = 0;
  int phase = 0;
};

struct ThreadQueues {
  std::vector<Wgmma> open;
  std::deque<std::vector<Wgmma>> committed;
  std::deque<std::function<void()>> bulk_groups;
};

// A block leaves the named barriers and the queues empty, and initializes its mbarriers.
thread_local std::map<const void*, BarrierState> barriers;
thread_local std::array<NamedBarrier, 16> named_barriers;
thread_local std::array<ThreadQueues, 1024> queues;

// `index` is along M or N.
float read_operand(const SmemOperand& operand, DType dtype, int index, int k) {
  const int offset = operand.is_transposed ? index / kRowElements * operand.slab_bytes + k * kRowBytes +
                                                 index % kRowElements * 2
                                           : index * kRowBytes + 2 * k;
  return read_float(apply_swizzle(operand.data + offset), dtype);
}

float read_a(const std::array<const Wgmma*, kLanes>& lanes, int row, int k) {
  const Wgmma& any = *lanes[0];
  if (any.a_registers == nullptr)
    return read_operand(any.a, any.dtype, get_context().thread / kLanes % 4 * 16 + row, k);
  const uint32_t& word = (*lanes[row % 8 * 4 + k % 8 / 2]->a_registers)[row / 8 + k / 8 * 2];
  return read_float(reinterpret_cast<const std::byte*>(&word) + k % 2 * 2, any.dtype);
}

// One warp's 16 rows.
void multiply(const std::array<const Wgmma*, kLanes>& lanes) {
  std::array<std::array<float, 16>, kStepK> a;
  for (int i = 0; i < 16 * kStepK; ++i) a[i / 16][i % 16] = read_a(lanes, i % 16, i / 16);
  for (int column = 0; column < lanes[0]->columns; ++column) {
    std::array<float, 16> dots{};
    for (int k = 0; k < kStepK; ++k) {
      const float b = read_operand(lanes[0]->b, lanes[0]->dtype, column, k);
      for (int row = 0; row < 16; ++row) dots[row] += a[k][row] * b;
    }
    for (int row = 0; row < 16; ++row) {
      float& sum = lanes[row % 8 * 4 + column % 8 / 2]->c[column / 8][row / 8 * 2 + column % 2];
      sum = dots[row] + (lanes[0]->accumulates ? sum : 0);
    }
  }
}

void queue_load(const void* barrier, std::byte* to, int bytes, std::function<void()> copy) {
  std::fill_n(to, bytes, kPoison);
  BarrierState& state = barriers.at(barrier);
  state.bytes -= bytes;
  state.copies.push_back(std::move(copy));
}

}  // namespace

void init_barrier(const void* barrier, int arrivals) { barriers[barrier] = {arrivals, arrivals}; }

void arrive(const void* barrier, int bytes) {
  BarrierState& state = barriers.at(barrier);
  if (--state.missing < 0) fail("a barrier has too many arrivals");
  state.bytes += bytes;
  if (state.copies.empty()) state.try_complete_phase();
}

void queue_box_load(const void* barrier, std::byte* tile, const TensorMap& map, const TmaBox& box) {
  queue_load(barrier, tile, map.heads * map.tokens * kRowBytes, [=] {
    visit_box(tile, map, box, [](std::byte* shared, const std::byte* global) {
      write<uint16_t>(shared, global != nullptr ? read<uint16_t>(global) : 0);
    });
  });
}

void queue_bulk_load(const void* barrier, std::byte* to, const void* from, int bytes) {
  check_shared_chunk(to);
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16 != 0) fail("a bulk copy is misaligned");
  queue_load(barrier, to, bytes, [=] { std::memcpy(to, from, bytes); });
}

void queue_box_store(const std::byte* tile, const TensorMap& map, const TmaBox& box) {
  if (std::min({box.batch, box.first_token, box.head, box.channel}) < 0)
    fail("a store has a negative coordinate");
  queue_bulk_group([=] {
    visit_box(tile, map, box, [](const std::byte* shared, std::byte* global) {
      if (global != nullptr) write(global, read<uint16_t>(shared));
    });
  });
}

void queue_bulk_group(std::function<void()> transfer) {
  queues[get_context().thread].bulk_groups.push_back(std::move(transfer));
}

void run_bulk_groups(size_t pending) {
  for (auto& groups = queues[get_context().thread].bulk_groups; groups.size() > pending; groups.pop_front())
    groups.front()();
}

void wait_for_phase(const void* barrier, uint32_t parity) {
  BarrierState& state = barriers.at(barrier);
  wait_until([&] {
    if (state.parity == parity) state.try_complete_phase();
    return state.parity != parity;
  });
}

void arrive_named_barrier(int id, int threads, bool waits) {
  NamedBarrier& barrier = named_barriers.at(id);
  const int phase = barrier.phase;
  if (++barrier.threads == threads) barrier = {0, phase + 1};
  if (waits) wait_until([&] { return barrier.phase != phase; });
}

void queue_wgmma(const Wgmma& wgmma) { queues[get_context().thread].open.push_back(wgmma); }

void commit_wgmma() {
  ThreadQueues& own = queues[get_context().thread];
  own.committed.push_back(std::exchange(own.open, {}));
}

void wait_wgmma(size_t running) {
  const Instruction run_oldest = [](const std::array<void*, kLanes>& commits) {
    const auto commit = [&](int lane) { return static_cast<const std::vector<Wgmma>*>(commits[lane]); };
    for (size_t index = 0; index < commit(0)->size(); ++index) {
      std::array<const Wgmma*, kLanes> lanes{};
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = &commit(lane)->at(index);
      multiply(lanes);
    }
  };
  for (auto& commits = queues[get_context().thread].committed; commits.size() > running; commits.pop_front())
    run_collective(run_oldest, &commits.front());
}

}  // namespace treadle::cuda::emulator
