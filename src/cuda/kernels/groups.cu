#include "cuda/kernels/groups.h"

#include "cuda/ptx/launch.h"
#include "cuda/tile/indices.h"

namespace treadle::cuda {
namespace {

struct FindGroupOffsets {
  static constexpr int kMaxThreads = kOffsetThreads;

  RowGroups groups;
  int64_t rows;
  View<1> offsets;

  TREADLE_DEVICE void operator()() const {
    const Row values = (groups.ends ? groups.ends : groups.sizes).get_row();
    const int64_t total = write_offsets(offsets.get_row(), groups.count, [&](int64_t group) {
      const int64_t before = groups.ends && group > 0 ? values.get_integer(group - 1) : 0;
      const int64_t value = values.get_integer(group);
      require(before >= 0 && value >= before && value <= rows,
              "ends must not decrease, nor sizes be negative");
      return value - before;
    });
    require(total == rows, "ends or sizes must cover all rows");
  }
};

}  // namespace

GroupSequences::GroupSequences(const RowGroups& groups, int64_t rows)
    : sequences{.count = groups.count, .tokens = rows} {
  if (!groups.ends && !groups.sizes) return;
  offsets = ScratchOffsets(groups.count);
  sequences.offsets = offsets.view;
  launch(FindGroupOffsets{groups, rows, offsets.view}, 1, kOffsetThreads, kOffsetSharedBytes);
}

}  // namespace treadle::cuda
