// Adds each group's bias to its rows, and sums each group's rows.

#include "cuda/kernels/groups.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/token_kernel.h"

namespace treadle::cuda {
namespace {

struct AddBias {
  GroupedProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t row = coordinate.extent.start + coordinate.token;
    const int64_t width = problem.bias.get_width();
    Pack sum = load_pack(problem.x.get_row(0, row), coordinate.first, width);
    add_pack(sum, load_pack(problem.bias.get_row(coordinate.batch), coordinate.first, width));
    store_pack(problem.y.get_row(0, row), coordinate.first, width, sum);
  }
};

// A group is summed in chunks, so that one large group still fills the GPU, in a fixed order.
//
// The call takes only a few memory latencies, so there is no separate kernel to schedule the chunks. The
// first chunk of each group has the group's number. Any other begins in a window of kRows rows, one at most
// in each, and has the window's number after those.
struct Chunks {
  static constexpr int64_t kRows = 64;

  GroupedProblem problem;
  View<1> ends;      // absent if each batch entry is a group
  View<4> partials;  // (1, window, 2, column): its chunk's sum, and if that is a group's second, the first's
  int64_t* reduced_groups;  // for each window: the group whose second chunk it holds, or -1
  int panels;               // of columns, each a block wide

  // Among all rows.
  TREADLE_DEVICE Interval get_group_rows(int64_t group) const {
    const int64_t rows = problem.y.shape[1];
    if (!ends) return {group * rows, (group + 1) * rows};
    const Interval own{group > 0 ? ends.get_row().get_integer(group - 1) : 0,
                       ends.get_row().get_integer(group)};
    require(0 <= own.begin && own.begin <= own.end && own.end <= rows,
            "ends must not decrease, nor sizes be negative");
    require(group + 1 < problem.groups.count || own.end == rows, "ends or sizes must cover all rows");
    return own;
  }

  // With one warp, as a 32-way search.
  TREADLE_DEVICE int64_t find_group(int64_t row) const {
    if (!ends) return row / problem.y.shape[1];
    const int64_t last = problem.groups.count - 1;
    int64_t low = 0;
    for (int64_t size = last + 1; size > 1;) {
      size = ceil_div(size, kWarpLanes);
      const int64_t candidate = low + (get_lane_index() + 1) * size - 1;
      low += size * count_ones(ballot(candidate < last && ends.get_row().get_integer(candidate) <= row));
    }
    return low;
  }
};

template <typename Element>
struct SumChunks : Chunks {
  static constexpr int kMaxThreads = 128;
  static constexpr int kLoadsInFlight = std::is_same_v<Element, AnyElement> ? 1 : 8;

  TREADLE_DEVICE void operator()() const {
    const int64_t window = get_block_index() / panels - problem.groups.count;
    const int64_t group = window < 0 ? get_block_index() / panels : find_group(window * kRows);
    const Interval rows = get_group_rows(group);
    const int64_t ordinal = window < 0 ? 0 : ceil_div(window * kRows - rows.begin, kRows);
    const Interval chunk = rows.get_tile(ordinal, kRows);
    const bool is_later_chunk = ordinal > 0 && !chunk.empty();
    if (window >= 0 && get_thread_index() == 0)
      reduced_groups[window] = is_later_chunk && ordinal == 1 ? group : -1;
    const int64_t first =
        (int64_t{get_block_index() % panels} * kMaxThreads + get_thread_index()) * kPackFloats;
    if (first >= problem.bias.get_width() || (window >= 0 && !is_later_chunk)) return;
    const Row to = rows.size() <= kRows ? problem.bias.get_row(group)
                   : is_later_chunk     ? partials.get_row(0, window, 0)
                                        : partials.get_row(0, rows.begin / kRows + 1, 1);
    const Row from = problem.y.get_row(group, ends ? chunk.begin : chunk.begin - rows.begin);
    store_pack(to, first, problem.bias.get_width(), sum(from, static_cast<int>(chunk.size()), first));
  }

  TREADLE_DEVICE Pack sum(Row row, int count, int64_t first) const {
    Pack total{};
    for (int done = 0; done < count; done += kLoadsInFlight) {
      std::array<Pack, kLoadsInFlight> packs;
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {  // the last row again, rather than a branch among the loads
        const int64_t offset = std::min(done + i, count - 1) * problem.y.strides[1];
        packs[i] =
            load_pack<Element>({row.data + offset, row.dtype, row.stride}, first, problem.bias.get_width());
      }
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        TREADLE_UNROLL
        for (int j = 0; j < kPackFloats; ++j) total[j] += done + i < count ? packs[i][j] : 0;
      }
    }
    return total;
  }
};

// A thread for each column. In fp64, because a group may have any number of chunks.
struct ReduceChunks : Chunks {
  static constexpr int kMaxThreads = 512;
  static constexpr int kLoadsInFlight = 16;

  TREADLE_DEVICE void operator()() const {
    const int64_t column = int64_t{get_block_index() % panels} * kMaxThreads + get_thread_index();
    const int64_t window = get_block_index() / panels;
    const int64_t group = reduced_groups[window];
    if (column >= problem.bias.get_width() || group < 0) return;
    const auto partial = [&](int64_t index, int which) {
      return read<float>(partials.get_row(0, window + index, which).offset_by(column).data);
    };
    double sum = partial(0, 1);
    const int64_t count = ceil_div(get_group_rows(group).size(), kRows) - 1;
    for (int64_t done = 0; done < count; done += kLoadsInFlight) {
      std::array<float, kLoadsInFlight> parts;
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) parts[i] = done + i < count ? partial(done + i, 0) : 0;
      TREADLE_UNROLL
      for (const float part : parts) sum += part;
    }
    problem.bias.get_row(group).set(column, static_cast<float>(sum));
  }
};

}  // namespace

void grouped_bias_add(const GroupedProblem& problem) {
  const GroupSequences groups(problem.groups, problem.x.shape[1]);
  for_each_pack(groups.sequences, 1, problem.bias.get_width(), AddBias{problem});
}

void grouped_bias_add_grad(const GroupedProblem& problem) {
  const RowGroups& groups = problem.groups;
  const int64_t rows = problem.y.shape[1];
  const int64_t width = problem.bias.get_width();
  // The caller's group ends are checked as they are read, but the kernel reads none for no groups or no
  // columns.
  const bool is_direct = groups.ends && groups.count > 0 && width > 0;
  const GroupSequences summed(is_direct ? RowGroups{} : groups, rows);
  View<1> ends = is_direct ? groups.ends : summed.sequences.offsets;
  if (!is_direct) ends.data += ends.strides[0];
  const int64_t all_rows = groups.count == 0 ? 0 : ends ? rows : groups.count * rows;
  const int64_t windows = rows > Chunks::kRows ? ceil_div(all_rows, Chunks::kRows) : 0;
  const ScratchTensor partials(DType::kFloat32, {1, windows, 2, width});
  const Buffer<int64_t> reduced_groups = allocate<int64_t>(windows);
  Chunks chunks{problem, ends, partials.view, reduced_groups.get()};
  dispatch_dtype(problem.y.dtype, has_whole_packs(problem.y), [&]<typename Element>(Element) {
    constexpr int kThreads = SumChunks<Element>::kMaxThreads;
    chunks.panels = static_cast<int>(ceil_div(width, kThreads * kPackFloats));
    launch(SumChunks<Element>{chunks}, (groups.count + windows) * chunks.panels, kThreads);
  });
  chunks.panels = static_cast<int>(ceil_div(width, ReduceChunks::kMaxThreads));
  launch(ReduceChunks{chunks}, windows * chunks.panels, ReduceChunks::kMaxThreads);
}

}  // namespace treadle::cuda
