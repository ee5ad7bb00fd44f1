#include "cpu/fork_safety.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace treadle::cpu {
namespace {

// Runs one function at a time. It lasts until the process ends, so that its OpenMP workers are reused.
class ProxyThread {
 public:
  ProxyThread() { std::thread(&ProxyThread::process_requests, this).detach(); }

  void run_function(const std::function<void()>& function) {
    std::unique_lock lock(mutex_);
    request_ = &function;
    changed_.notify_one();
    changed_.wait(lock, [&] { return request_ == nullptr; });
  }

 private:
  [[noreturn]] void process_requests() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return request_ != nullptr; });
      (*request_)();
      request_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* request_ = nullptr;
};

ProxyThread* proxy_thread = nullptr;
thread_local bool has_forked_since_load = false;

[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] {
  has_forked_since_load = true;
  proxy_thread = nullptr;  // the parent's does not exist in the child
});

// A fork before this library was loaded ran no handler. Linux records it in the flags of the process, which
// are the ninth field of /proc/self/stat, and gives the forked thread the id of the process.
bool has_forked_without_exec() {
#ifdef __linux__
  constexpr uint64_t kForkedWithoutExec = 0x40;  // PF_FORKNOEXEC
  if (gettid() != getpid()) return false;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // the second field may contain spaces
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  uint64_t flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
#else
  return false;
#endif
}

}  // namespace

bool is_forked_thread() {
  if (has_forked_since_load) return true;
  thread_local const bool has_forked_before_load = has_forked_without_exec();
  return has_forked_before_load;
}

void run_on_proxy_thread(const std::function<void()>& function) {
  if (proxy_thread == nullptr) proxy_thread = new ProxyThread;
  proxy_thread->run_function(function);
}

}  // namespace treadle::cpu
