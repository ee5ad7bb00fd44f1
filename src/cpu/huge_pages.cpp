#include "cpu/huge_pages.h"

#include <sys/mman.h>

#include <cstddef>

#include "core/integers.h"

namespace treadle::cpu {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<int64_t>(data);
  const Interval pages{round_up(address, kHugePage), round_down(address + bytes, kHugePage)};
  if (!pages.empty())
    madvise(static_cast<std::byte*>(data) + (pages.begin - address), pages.size(), MADV_HUGEPAGE);
#endif
}

}  // namespace treadle::cpu
