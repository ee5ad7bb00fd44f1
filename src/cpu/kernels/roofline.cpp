// Measures the FMA peak and the read bandwidth, the roofline of the benchmarks.

#include <chrono>

#include "cpu/kernels/kernels.h"
#include "cpu/storage/rows.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Times task(thread) on all threads, and keeps its result from being optimized away.
template <typename Task>
double measure_seconds(Task task) {
  const auto start = std::chrono::steady_clock::now();
  parallel_for(get_max_threads(), std::numeric_limits<int64_t>::max(), [&](int64_t thread) {
    [[maybe_unused]] volatile const float result = reduce_sum(task(thread))[0];
  });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_fma_peak() {
  constexpr int kChains = kRegisters * 3 / 4;  // independent, and enough to hide the latency
  constexpr int64_t kIterations = 1 << 22;
  const double seconds = measure_seconds([](int64_t thread) {
    const Floats factor = splat(1 / static_cast<float>(thread + 2));
    std::array<Floats, kChains> chains;
    for (int i = 0; i < kChains; ++i) chains[i] = splat(static_cast<float>(i));
    for (int64_t iteration = 0; iteration < kIterations; ++iteration) {
      TREADLE_UNROLL
      for (Floats& chain : chains) chain = chain * factor + factor;
    }
    Floats sum{};
    TREADLE_UNROLL
    for (const Floats chain : chains) sum += chain;
    return sum;
  });
  return 2.0 * kLanes * kChains * kIterations * get_max_threads() / seconds;
}

double measure_read_bandwidth(std::span<const float> buffer) {
  constexpr int kStreams = 4;  // a single stream does not saturate the hardware prefetchers
  const int64_t length = round_down(std::ssize(buffer) / (int64_t{get_max_threads()} * kStreams), kLanes);
  const double seconds = measure_seconds([&](int64_t thread) {
    const float* slice = buffer.data() + thread * kStreams * length;
    std::array<Floats, kStreams> sums{};
    for (int64_t i = 0; i < length; i += kLanes) {
      TREADLE_UNROLL
      for (int stream = 0; stream < kStreams; ++stream) sums[stream] += load(slice + stream * length + i);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  });
  return static_cast<double>(length * kStreams * get_max_threads() * sizeof(float)) / seconds;
}

}  // namespace treadle::cpu::TREADLE_ISA
