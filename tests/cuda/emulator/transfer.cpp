#include "../transfer.h"

#include <algorithm>
#include <new>

namespace treadle::test {

void* to_device(const void* host, size_t bytes) {
  void* device = ::operator new(bytes);
  to_host(device, host, bytes);
  return device;
}

void to_host(void* host, const void* device, size_t bytes) {
  std::copy_n(static_cast<const std::byte*>(device), bytes, static_cast<std::byte*>(host));
}

void free_device(void* device) { ::operator delete(device); }

}  // namespace treadle::test
