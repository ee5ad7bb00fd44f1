#include "cpu/parallel_ranges.h"

#include <algorithm>
#include <vector>

#include "cpu/threads.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kTasksPerThread = 8;

}  // namespace

void parallel_for_ranges(int64_t count, int64_t element_bytes,
                         const std::function<Interval(int64_t)>& get_range,
                         const std::function<void(int64_t, Interval)>& visit) {
  std::vector<int64_t> starts(count + 1, 0);  // of each range in their concatenation
  for (int64_t index = 0; index < count; ++index) starts[index + 1] = starts[index] + get_range(index).size();
  const int64_t element_count = starts.back();
  const int64_t bytes = element_count * element_bytes;
  const int64_t tasks =
      std::clamp<int64_t>(bytes / kBytesPerThread, 1, int64_t{get_max_threads()} * kTasksPerThread);
  parallel_for(std::min(tasks, element_count), bytes, [&](int64_t task) {
    const Interval task_range = Interval{0, element_count}.get_tile(task, ceil_div(element_count, tasks));
    if (task_range.empty()) return;
    for (int64_t index = std::ranges::upper_bound(starts, task_range.begin) - starts.begin() - 1;
         starts[index] < task_range.end; ++index) {
      const Interval subrange = task_range.intersect({starts[index], starts[index + 1]});
      if (subrange.empty()) continue;
      const int64_t shift = get_range(index).begin - starts[index];
      visit(index, {subrange.begin + shift, subrange.end + shift});
    }
  });
}

}  // namespace treadle::cpu
