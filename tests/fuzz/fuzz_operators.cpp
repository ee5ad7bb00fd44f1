// The libFuzzer target. Each call must either succeed without modifying its inputs, or throw
// std::invalid_argument without modifying any buffer. The sanitizers detect undefined behaviour.

#include <omp.h>

#include <format>
#include <iostream>

#include "calls.h"

namespace treadle::fuzz {
namespace {

constexpr std::array kCalls = {call_attention,       call_sparse_attention, call_compressed_attention,
                               call_append_kv,       call_compress,         call_append_compressed,
                               call_merge_attention, call_gated_sum,        call_rotary,
                               call_position_tables, call_baddbmm,          call_grouped_matmul,
                               call_grouped_bias,    call_quantization,     call_linear,
                               call_apply_moe};

// Printed at the end, to show that the calls reach the kernels.
struct CallCounts {
  int64_t success_count = 0;
  int64_t rejection_count = 0;

  // Not std::println, which may throw.
  ~CallCounts() {
    std::cerr << success_count << " calls succeeded and " << rejection_count << " were rejected\n";
  }
} call_counts;

void abort_unless(bool condition, std::string_view error_message) {
  if (condition) return;
  std::cerr << error_message << '\n';
  std::abort();
}

void run_random_call(ArgumentGenerator& generator) {
  try {
    kCalls[generator.draw_integer(0, std::ssize(kCalls) - 1)](generator);
    ++call_counts.success_count;
    abort_unless(generator.is_memory_unmodified(false), "an input was written");
  } catch (const std::invalid_argument& error) {
    ++call_counts.rejection_count;
    abort_unless(generator.is_memory_unmodified(true),
                 std::format("memory was written before the error {}", error.what()));
  }
}

}  // namespace
}  // namespace treadle::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t count) {
  omp_set_num_threads(1);  // so that an input always covers the same code
  treadle::fuzz::ArgumentGenerator generator(bytes, count);
  treadle::fuzz::run_random_call(generator);
  return 0;
}
