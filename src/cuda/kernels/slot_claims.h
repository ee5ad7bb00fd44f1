// Detects two writes of one call to the same slot of a page pool, of which one would be lost.
#pragma once

#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {

// A bit for each slot; null unless the cache is paged.
struct SlotClaims {
  uint32_t* bits;
  int64_t page_size;

  static Buffer<uint32_t> allocate(const Sequences& cache) {
    return allocate_zeros<uint32_t>(cache.block_table ? ceil_div(cache.pool_pages * cache.page_size, 32) : 0);
  }

  // Every thread that writes to `slot` calls this, and the one with a token's first pack claims it.
  TREADLE_DEVICE void claim(const Slot& slot, const PackCoordinate& coordinate) const {
    if (bits == nullptr || coordinate.head != 0 || coordinate.first != 0) return;
    const int64_t index = slot.page * page_size + slot.index;
    const uint32_t bit = 1U << index % 32;
    require((atomic_add(bits + index / 32, bit) & bit) == 0,
            "block_table and block_table_cmp must not send two writes to one slot");
  }
};

}  // namespace treadle::cuda
