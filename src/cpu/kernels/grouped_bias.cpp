// Adds each group's bias to its rows, and sums each group's rows.

#include "cpu/gemm/read_streams.h"
#include "cpu/kernels/kernels.h"
#include "cpu/parallel_ranges.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kChunkRows = 256;
constexpr int64_t kMinStreamBytes = 8 << 10;
constexpr int64_t kStreamPrefetchBytes = 2 << 10;

// Adds `Count` rows that lie `spacing` bytes apart.
template <typename Element, int Count>
TREADLE_INLINE void add_rows(Row row, int64_t spacing, int64_t width, int64_t prefetch_offset, float* sums) {
  constexpr int64_t kLine = kCacheLine / sizeof(Element);
  const auto add = [&]<typename Accessed>(Accessed, int64_t first) {
    Floats sum = load(sums + first);
    TREADLE_UNROLL
    for (int i = 0; i < Count; ++i)
      sum += load<Accessed>({row.data + i * spacing, row.dtype, row.stride}, first, width);
    store(sums + first, sum);
  };
  const int64_t full_line_width = row.stride == sizeof(Element) ? round_down(width, kLine) : 0;
  for (int64_t line = 0; line < full_line_width; line += kLine) {
    TREADLE_UNROLL
    for (int i = 0; i < Count; ++i)
      __builtin_prefetch(row.data + i * spacing + line * sizeof(Element) + prefetch_offset);
    TREADLE_UNROLL
    for (int64_t i = 0; i < kLine; i += kLanes) add(Unchecked<Element>{}, line + i);
  }
  for (int64_t first = full_line_width; first < width; first += kLanes) add(Element{}, first);
}

// As in a GEMV, several read streams are fastest, by up to 10%, but only if they are long. Consecutive short
// groups form a single stream.
void sum_rows(const Matrix& matrix, Interval rows, float* sums) {
  const int64_t width = matrix.columns;
  const int64_t stride = matrix.row_stride;
  fill(sums, width, 0);
  dispatch_format(matrix.dtype, [&]<typename Element>(Element) {
    const int64_t bytes = width * sizeof(Element);
    const auto get_prefetch_offset = [&](int64_t distance) {
      return stride == bytes ? distance : ceil_div(distance, bytes) * stride;
    };
    const int64_t stream_rows =
        rows.size() / kStreams * bytes >= kMinStreamBytes ? rows.size() / kStreams : 0;
    for (int64_t row = rows.begin; row < rows.begin + stream_rows; ++row)
      add_rows<Element, kStreams>(matrix.get_row(row), stream_rows * stride, width,
                                  get_prefetch_offset(kStreamPrefetchBytes), sums);
    for (int64_t row = rows.begin + kStreams * stream_rows; row < rows.end; ++row)
      add_rows<Element, 1>(matrix.get_row(row), 0, width, get_prefetch_offset(kPrefetchBytes), sums);
  });
}

// A group is summed in chunks that depend only on its own size, so that one large group runs on all threads
// with the same bits. A group of one chunk needs no partial sums.
class GroupSums {
 public:
  GroupSums(std::span<const Matrix> inputs, const View<2>& results)
      : inputs_(inputs), results_(results), width_(results.get_width()) {
    int64_t partials = 0;
    for (const Matrix& group : inputs) {
      first_partial_.push_back(partials);
      if (group.rows > kChunkRows) partials += ceil_div(group.rows, kChunkRows);
    }
    first_partial_.push_back(partials);
    partials_ = allocate_floats(partials * pad_to_vectors(width_));
  }

  // Sums the chunks that begin in `rows`.
  void sum_chunks(int64_t group, Interval rows) const {
    const Matrix& input = inputs_[group];
    if (input.rows > kChunkRows) {
      for (int64_t chunk = ceil_div(rows.begin, kChunkRows); chunk * kChunkRows < rows.end; ++chunk) {
        sum_rows(input, Interval{0, input.rows}.get_tile(chunk, kChunkRows),
                 partials_.get() + (first_partial_[group] + chunk) * pad_to_vectors(width_));
      }
    } else if (rows.begin == 0) {
      Scratch scratch;
      float* sums = scratch.allocate(pad_to_vectors(width_));
      sum_rows(input, {0, input.rows}, sums);
      store_row(sums, width_, 1, results_.get_row(group));
    }
  }

  // In fp64, because a group may have any number of chunks.
  void merge_chunks(int64_t group, Interval columns) const {
    const Matrix chunks = get_partials(group).get_block({0, get_partials(group).rows}, columns);
    std::vector<double> sums(columns.size(), 0);
    for (int64_t chunk = 0; chunk < chunks.rows; ++chunk) {
      const auto* partial = reinterpret_cast<const float*>(chunks.get_row(chunk).data);
      for (int64_t i = 0; i < chunks.columns; ++i) sums[i] += partial[i];
    }
    std::vector<float> rounded(pad_to_vectors(chunks.columns));
    std::ranges::copy(sums, rounded.begin());
    store_row(rounded.data(), chunks.columns, 1, results_.get_row(group).offset_by(columns.begin));
  }

  bool has_partials() const { return first_partial_.back() > 0; }
  Matrix get_partials(int64_t group) const {
    const int64_t stride = pad_to_vectors(width_);
    return {reinterpret_cast<std::byte*>(partials_.get() + first_partial_[group] * stride),
            DType::kFloat32,
            first_partial_[group + 1] - first_partial_[group],
            width_,
            stride * int64_t{sizeof(float)},
            sizeof(float)};
  }

 private:
  std::span<const Matrix> inputs_;
  const View<2>& results_;
  int64_t width_;
  std::vector<int64_t> first_partial_;
  SharedFloats partials_;
};

}  // namespace

void grouped_bias_add(const GroupedProblem& problem) {
  const std::vector<Matrix> inputs = problem.groups.split(problem.x);
  const std::vector<Matrix> outputs = problem.groups.split(problem.y);
  const int64_t width = problem.bias.get_width();
  const auto rows = [&](int64_t group) { return Interval{0, inputs[group].rows}; };
  parallel_for_ranges(std::ssize(inputs), 2 * width * size_of(problem.bias.dtype), rows,
                      [&](int64_t group, Interval range) {
                        Scratch scratch;
                        float* bias = scratch.allocate(pad_to_vectors(width));
                        load_row(problem.bias.get_row(group), width, bias);
                        dispatch_format(inputs[group].dtype, [&]<typename Element>(Element) {
                          for (int64_t row = range.begin; row < range.end; ++row) {
                            const Row from = inputs[group].get_row(row);
                            const Row to = outputs[group].get_row(row);
                            for (int64_t i = 0; i < width; i += kLanes)
                              store<Element>(to, i, width, load<Element>(from, i, width) + load(bias + i));
                          }
                        });
                      });
}

void grouped_bias_add_grad(const GroupedProblem& problem) {
  const std::vector<Matrix> inputs = problem.groups.split(problem.y);
  const int64_t width = problem.bias.get_width();
  const int64_t groups = std::ssize(inputs);
  if (width == 0 || groups == 0) return;
  const GroupSums sums(inputs, problem.bias);
  // An empty group counts as one row, so that its zeros are written.
  parallel_for_ranges(
      groups, width * size_of(inputs[0].dtype),
      [&](int64_t group) { return Interval{0, std::max<int64_t>(1, inputs[group].rows)}; },
      [&](int64_t group, Interval rows) { sums.sum_chunks(group, rows); });
  if (!sums.has_partials()) return;
  parallel_for_ranges(
      groups, kCacheLine,
      [&](int64_t group) { return Interval{0, sums.get_partials(group).rows > 0 ? width : 0}; },
      [&](int64_t group, Interval columns) { sums.merge_chunks(group, columns); });
}

}  // namespace treadle::cpu::TREADLE_ISA
