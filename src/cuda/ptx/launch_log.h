// Records the kernels that a call launches, for tests.
#pragma once

#include <algorithm>
#include <string_view>
#include <typeinfo>
#include <vector>

namespace treadle::cuda {

// Records this thread's launches for as long as it exists.
class LaunchLog {
 public:
  LaunchLog() { active = this; }
  ~LaunchLog() { active = nullptr; }
  LaunchLog(const LaunchLog&) = delete;
  LaunchLog& operator=(const LaunchLog&) = delete;

  static void record(const std::type_info& kernel) {
    if (active != nullptr) active->names_.emplace_back(kernel.name());
  }

  // How many of the launched kernels have `name` in their type's mangled name.
  int count_launches(std::string_view name = "") const {
    return static_cast<int>(
        std::ranges::count_if(names_, [&](auto launched) { return launched.contains(name); }));
  }

 private:
  static inline thread_local LaunchLog* active = nullptr;

  std::vector<std::string_view> names_;
};

}  // namespace treadle::cuda
