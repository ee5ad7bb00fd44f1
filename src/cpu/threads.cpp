#include "cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/fork_safety.h"

namespace treadle::cpu {

int get_max_threads() { return omp_get_max_threads(); }

void parallel_for(int64_t count, int64_t bytes, const std::function<void(int64_t)>& task) {
  const int team_size = get_max_threads();
  const int64_t useful_threads = std::min({int64_t{team_size}, count, bytes / kBytesPerThread});
  if (useful_threads <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  const auto run_team = [&] {
  // Always the whole team: OpenMP destroys and recreates threads when the team size changes.
#pragma omp parallel num_threads(team_size)
    if (omp_get_thread_num() < useful_threads) {
      for (int64_t index = next++; index < count; index = next++) {
        try {
          task(index);
        } catch (...) {
#pragma omp critical(treadle_failure)
          if (!failure) failure = std::current_exception();
        }
      }
    }
  };
  if (is_forked_thread() && omp_get_level() == 0) {
    run_on_proxy_thread(std::cref(run_team));
  } else {
    run_team();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace treadle::cpu
