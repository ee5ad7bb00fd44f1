// Stands in for src/cuda/ptx/device.h, which says what each primitive does. The fragment layouts are those of
// the PTX manual's sections on mma.m16n8k16, mma.m16n8k8 and ldmatrix.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <utility>

#include "core/quantized_elements.h"
#include "cuda/ptx/runtime.h"
#include "simt.h"

#define TREADLE_DEVICE inline
#define TREADLE_DEVICE_NOINLINE
#define TREADLE_UNROLL
#define TREADLE_UNROLL_BY(count)
#define TREADLE_NO_UNROLL

namespace treadle::cuda {

namespace emulator {

// Runs Execute on the operands of all lanes, and returns this lane's as it leaves them.
template <auto Execute, typename Operands>
Operands run_with_warp(Operands operands) {
  const Instruction instruction = [](const std::array<void*, kLanes>& lanes) {
    Execute([&](int lane) -> Operands& { return *static_cast<Operands*>(lanes[lane]); });
  };
  run_collective(instruction, &operands);
  return operands;
}

template <typename Combine, typename T>
T reduce(T value) {
  return run_with_warp<[](auto lane) {
    for (int i = 1; i < kLanes; ++i) lane(0) = Combine{}(lane(0), lane(i));
    for (int i = 1; i < kLanes; ++i) lane(i) = lane(0);
  }>(value);
}

}  // namespace emulator

inline int get_thread_index() { return emulator::get_context().thread; }
inline int get_thread_count() { return emulator::get_context().threads; }
inline int get_block_index() { return emulator::get_context().block; }
inline int get_block_count() { return emulator::get_context().blocks; }
inline std::byte* get_shared_memory() { return emulator::get_context().shared; }

inline void require(bool holds, const char* what) {
  if (!holds) emulator::fail(what);
}

inline void sync_block() { emulator::sync_threads(false); }
inline bool sync_block_any(bool value) { return emulator::sync_threads(value); }
inline void sync_warp() {
  emulator::run_with_warp<[](auto /*lane*/) {}>(0);
}

template <typename T>
T shuffle(T value, int from_lane) {
  struct Operands {
    T value;
    int from_lane;
    T result;
  };
  const auto execute = [](auto lane) {
    for (int i = 0; i < emulator::kLanes; ++i)
      lane(i).result = lane(lane(i).from_lane & (emulator::kLanes - 1)).value;
  };
  return emulator::run_with_warp<decltype(execute){}>(Operands{value, from_lane, T{}}).result;
}

inline uint32_t ballot(bool value) {
  return emulator::reduce<std::bit_or<>>(value ? 1U << get_thread_index() % emulator::kLanes : 0);
}
inline int warp_sum(int value) { return emulator::reduce<std::plus<>>(value); }
inline int warp_min(int value) { return emulator::reduce<decltype(std::ranges::min)>(value); }
inline int warp_max(int value) { return emulator::reduce<decltype(std::ranges::max)>(value); }
inline uint32_t warp_or(uint32_t bits) { return emulator::reduce<std::bit_or<>>(bits); }

inline int count_ones(uint32_t bits) { return std::popcount(bits); }
inline uint32_t make_low_bits(uint32_t count) { return count >= 32 ? ~0U : (1U << count) - 1; }

template <typename T>
T atomic_add(T* address, T value) {
  return std::exchange(*address, *address + value);
}
inline void atomic_or(uint32_t* address, uint32_t bits) { *address |= bits; }
inline void atomic_add_pair(float* address, float first, float second) {
  require(reinterpret_cast<uintptr_t>(address) % (2 * sizeof(float)) == 0, "a pair is misaligned");
  address[0] += first;
  address[1] += second;
}
inline void fence() {}

inline void store_release(int* flag, int value) { *flag = value; }
// Clusters run one after another, so a flag that is not ready never will be.
template <typename Predicate>
int wait_for_flag(const int* flag, Predicate is_ready) {
  require(is_ready(*flag), "a block waits for one that may not have started");
  return *flag;
}

using emulator::sync_cluster;
template <typename T>
T* map_to_block(T* shared, int rank) {
  const auto offset = reinterpret_cast<const std::byte*>(shared) - get_shared_memory();
  return reinterpret_cast<T*>(emulator::get_shared_memory(rank) + offset);
}

inline void copy_async(std::byte* to, const std::byte* from, int bytes) {
  emulator::queue_copy(to, from, bytes, 16);
}
inline void copy_word_async(std::byte* to, const std::byte* from, int bytes) {
  emulator::queue_copy(to, from, bytes, 4);
}
inline void wait_copies() { emulator::complete_copies(-1); }
using emulator::commit_copies;
inline void wait_older_copies(int pending = 1) { emulator::complete_copies(pending); }

template <typename Element>
uint32_t round_pair(float first, float second) {
  return Element::round(first).bits | uint32_t{Element::round(second).bits} << 16;
}

template <typename Element>
std::array<float, 2> widen_pair(uint32_t word) {
  return {static_cast<float>(Element{static_cast<uint16_t>(word)}),
          static_cast<float>(Element{static_cast<uint16_t>(word >> 16)})};
}

template <typename Element>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto compute_half = [&](int i) {
    return std::fma(widen_pair<Element>(a)[i], widen_pair<Element>(b)[i], widen_pair<Element>(c)[i]);
  };
  return round_pair<Element>(compute_half(0), compute_half(1));
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<int8_t>((uint64_t{high} << 32 | low) >> 8 * (selector & 7));
    word |= uint32_t{static_cast<uint8_t>((selector & 8) != 0 ? byte >> 7 : byte)} << 8 * i;
  }
  return word;
}

inline bool has_float8_conversion() { return get_device_limits().is_hopper; }
inline uint32_t widen_float8_pair(uint16_t codes) {
  return round_pair<Float16>(static_cast<float>(Float8{static_cast<uint8_t>(codes)}),
                             static_cast<float>(Float8{static_cast<uint8_t>(codes >> 8)}));
}

inline float fast_reciprocal(float x) { return 1 / x; }
inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float multiply_rounded(float a, float b) { return a * b; }

using Fragment = std::array<uint32_t, 4>;

namespace emulator {

struct LoadOperands {
  const std::byte* row;
  Fragment result;
};

template <bool Transposed>
constexpr auto kLoadMatrices = [](auto lane) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int row, int column) -> uint32_t {
      if (Transposed) std::swap(row, column);
      return read<uint16_t>(lane(8 * matrix + row).row + 2 * column);
    };
    for (int i = 0; i < kLanes; ++i)
      lane(i).result[matrix] = element(i / 4, i % 4 * 2) | element(i / 4, i % 4 * 2 + 1) << 16;
  }
};

struct MmaOperands {
  std::array<float, 4> c;
  Fragment a;
  std::array<uint32_t, 2> b;
};

// Element `index` of an operand's word.
template <typename Element>
float get_word_element(uint32_t word, int index) {
  if constexpr (sizeof(Element) == 2) {
    return widen_pair<Element>(word)[index];
  } else {
    return std::bit_cast<float>(word & 0xffffe000);
  }
}

template <typename Element>
constexpr auto kMma = [](auto lane) {
  constexpr int kPerWord = 4 / sizeof(Element);
  std::array<std::array<float, 16>, 8 * kPerWord> a;  // [k][row]
  std::array<std::array<float, 8>, 8 * kPerWord> b;   // [k][column]
  for (int i = 0; i < kLanes; ++i) {
    const int group = i / 4;
    for (int part = 0; part < kPerWord; ++part) {
      const auto get_k = [&](int half) { return (i % 4 + 4 * half) * kPerWord + part; };
      for (int word = 0; word < 4; ++word)
        a[get_k(word / 2)][group + 8 * (word % 2)] = get_word_element<Element>(lane(i).a[word], part);
      for (int word = 0; word < 2; ++word)
        b[get_k(word)][group] = get_word_element<Element>(lane(i).b[word], part);
    }
  }
  std::array<std::array<float, 8>, 16> result{};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 8 * kPerWord; ++k) {
      for (int column = 0; column < 8; ++column) result[row][column] += a[k][row] * b[k][column];
    }
  }
  for (int i = 0; i < kLanes; ++i) {
    for (int word = 0; word < 4; ++word)
      lane(i).c[word] += result[i / 4 + 8 * (word / 2)][i % 4 * 2 + word % 2];
  }
};

}  // namespace emulator

template <bool Transposed>
Fragment load_matrices(const std::byte* row) {
  emulator::check_shared_chunk(row);
  return emulator::run_with_warp<emulator::kLoadMatrices<Transposed>>(emulator::LoadOperands{row, {}}).result;
}

template <typename Element>
void mma(std::array<float, 4>& c, const Fragment& a, uint32_t b0, uint32_t b1) {
  c = emulator::run_with_warp<emulator::kMma<Element>>(emulator::MmaOperands{c, a, {b0, b1}}).c;
}

}  // namespace treadle::cuda
