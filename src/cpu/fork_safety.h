// OpenMP in a forked child. libgomp keeps a pool of workers for each thread that starts teams. A fork copies
// the calling thread's pool but not its workers, so that thread's next team waits for them forever.
// A thread created in the child starts with no pool, and can start the team instead.
#pragma once

#include <functional>

namespace treadle::cpu {

// Whether the calling thread was created by fork(), before or after this library was loaded.
bool is_forked_thread();

// Runs `function`, which must not throw, on a thread created in this process, and waits for it.
// Only the forked thread may call this.
void run_on_proxy_thread(const std::function<void()>& function);

}  // namespace treadle::cpu
