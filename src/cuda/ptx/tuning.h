// The tuning parameters that `python -m bench.gpu --sweep` varies.
#pragma once

#include <cstdlib>

namespace treadle::cuda {

// Whether the build also compiles the tile shapes that are not chosen by default.
#ifdef TREADLE_CUDA_SWEEP
constexpr bool kIsSweepBuild = true;
#else
constexpr bool kIsSweepBuild = false;
#endif

// Returns `chosen`, or in a sweep build the value of the environment variable `name` if it is set.
inline int get_tuning(const char* name, int chosen) {
  const char* value = kIsSweepBuild ? std::getenv(name) : nullptr;
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : chosen;
}

}  // namespace treadle::cuda
