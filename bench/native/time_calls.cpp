// Reads call counts from standard input. For each, makes that many calls and prints the seconds per call, so
// that the driver can interleave this program's samples with Python's.

#include <chrono>
#include <exception>
#include <iostream>
#include <ostream>

#include "workloads.h"

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  const bench::Call call = bench::prepare_workload({argc, argv});
  for (int call_count = 0; std::cin >> call_count;) {
    if (call_count > 1) call();  // wakes the thread pool, as `measure_call_seconds` does
    const auto start = Clock::now();
    for (int index = 0; index < call_count; ++index) call();
    std::println(std::cout, "{}", std::chrono::duration<double>(Clock::now() - start).count() / call_count);
    std::cout.flush();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
