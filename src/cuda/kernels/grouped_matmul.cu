// The grouped GEMMs for every GPU and dtype, on mma.sync, with the groups' sizes read on the device.

#include "cuda/kernels/groups.h"
#include "cuda/kernels/hopper.h"
#include "cuda/kernels/kernels.h"
#include "cuda/ptx/launch.h"
#include "cuda/tile/indices.h"
#include "cuda/tile/mma.h"

namespace treadle::cuda {
namespace {

// One block's out = a @ transpose(b) + bias. Both operands have K as their columns.
struct BlockGemm {
  Matrix a, b, out;
  Row bias;  // may be null
};

// Two stages of an operand's tile.
template <typename Element, Major How, int Indices>
struct Operand {
  static constexpr int kStepK = 128 / sizeof(Element);
  static constexpr int kTileRows = How == Major::kK ? Indices : kStepK;
  static constexpr int kTileWidth = How == Major::kK ? kStepK : Indices;
  static constexpr int kStageBytes = kTileRows * SharedTile<Element>{0, kTileWidth}.get_stride();

  int offset;

  constexpr SharedTile<Element> get_stage(int64_t step) const {
    return {offset + static_cast<int>(step & 1) * kStageBytes, kTileWidth};
  }

  TREADLE_DEVICE void load(const Matrix& matrix, int64_t step) const {
    const Matrix part =
        matrix.get_block({0, matrix.rows}, Interval{0, matrix.columns}.get_tile(step, kStepK));
    const Matrix stored = How == Major::kK ? part : part.transposed();
    const bool is_chunked = cuda::is_chunked(stored.get_row(0)) && stored.row_stride % kChunkBytes == 0;
    get_stage(step).fill(kTileRows, {static_cast<int>(stored.columns), stored.column_stride, is_chunked},
                         [&](int row) { return row < stored.rows ? stored.get_row(row).data : nullptr; });
  }
};

// Only the weight's gradient has an M-major operand A. Four warps take 32 rows each.
template <typename Element, Major MajorA, Major MajorB>
struct GeneralGroupedGemm {
  static constexpr int kMaxThreads = 128;
  static constexpr int kWarpRows = 32;
  static constexpr int kRows = 128;
  static constexpr int kColumns = sizeof(Element) == 2 ? 128 : 64;
  static constexpr bool kIsWeightGradient = MajorA == Major::kMn;
  using OperandA = Operand<Element, MajorA, kRows>;
  using OperandB = Operand<Element, MajorB, kColumns>;
  static constexpr int kSharedBytes = 2 * (OperandA::kStageBytes + OperandB::kStageBytes);

  GroupedProblem problem;
  VarlenTileIndex tile_index;  // of the result's rows: of y's groups, or of each weight
  Sequences groups;
  int column_blocks;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile varlen_tile = tile_index[get_block_index() / column_blocks];
    if (varlen_tile.rows.empty()) return;
    const BlockGemm gemm = get_block_gemm(varlen_tile, Interval{0, problem.weight.get_width()}.get_tile(
                                                           get_block_index() % column_blocks, kColumns));
    Accumulator<kWarpRows, kColumns> sums;
    accumulate(gemm, sums);
    finish(gemm, sums);
  }

  TREADLE_DEVICE BlockGemm get_block_gemm(const VarlenTile& varlen_tile, Interval columns) const {
    const Extent group = groups[varlen_tile.batch];
    const Matrix x = Matrix::from_view(problem.x, 0).get_block({group.start, group.start + group.length});
    const Matrix y =
        Matrix::from_view(problem.y, 0).get_block({group.start, group.start + group.length}, columns);
    const Matrix weight =
        Matrix::from_view(problem.weight, varlen_tile.batch).get_block({0, x.columns}, columns);
    if (kIsWeightGradient)
      return {
          x.transposed().get_block(varlen_tile.rows), y.transposed(), weight.get_block(varlen_tile.rows), {}};
    return {x.get_block(varlen_tile.rows), weight.transposed(), y.get_block(varlen_tile.rows),
            problem.bias ? problem.bias.get_row(varlen_tile.batch).offset_by(columns.begin) : Row{}};
  }

  TREADLE_DEVICE void accumulate(const BlockGemm& gemm, Accumulator<kWarpRows, kColumns>& sums) const {
    const OperandA left{0};
    const OperandB right{2 * OperandA::kStageBytes};
    const int first_row = get_warp_index() * kWarpRows;
    const int64_t steps = ceil_div(gemm.a.columns, OperandA::kStepK);
    for (int64_t step = -1; step < steps; ++step) {
      wait_copies();
      sync_block();
      if (step + 1 < steps) {
        left.load(gemm.a, step + 1);
        right.load(gemm.b, step + 1);
      }
      if (step < 0 || first_row >= gemm.a.rows) continue;
      const SharedTile<Element> rows = left.get_stage(step);
      multiply<MajorA, MajorB>(
          sums, kIsWeightGradient ? rows.offset_columns(first_row) : rows.offset_rows(first_row),
          right.get_stage(step), OperandA::kStepK);
    }
  }

  TREADLE_DEVICE void finish(const BlockGemm& gemm, Accumulator<kWarpRows, kColumns>& sums) const {
    const auto width = static_cast<int>(gemm.out.columns);
    if (gemm.bias.data != nullptr) {
      const SharedArray<float> bias;
      sync_block();
      if (get_thread_index() < kColumns)
        bias[get_thread_index()] = get_thread_index() < width ? gemm.bias.get(get_thread_index()) : 0;
      sync_block();
      sums.for_each([&](int, int c, float& sum) { sum += bias[get_lane_column(c)]; });
    }
    TREADLE_UNROLL
    for (int r = 0; r < sums.kOwnRows; ++r) {
      const int row = get_warp_index() * kWarpRows + get_lane_row(r);
      if (row < gemm.out.rows) sums.template store_row<Element>(r, gemm.out.get_row(row), width);
    }
  }
};

template <Major MajorA, Major MajorB>
void multiply_groups(const GroupedProblem& problem, const Sequences& groups) {
  dispatch_dtype(problem.x.dtype, [&]<typename Element>(Element) {
    using Kernel = GeneralGroupedGemm<Element, MajorA, MajorB>;
    const Sequences weights{.count = problem.groups.count, .tokens = problem.x.get_width()};
    const VarlenTileIndex tile_index{Kernel::kIsWeightGradient ? weights : groups, Kernel::kRows};
    const auto column_blocks = static_cast<int>(ceil_div(problem.weight.get_width(), Kernel::kColumns));
    launch(Kernel{problem, tile_index, groups, column_blocks}, tile_index.count() * column_blocks,
           Kernel::kMaxThreads, Kernel::kSharedBytes);
  });
}

}  // namespace

void run_grouped_matmul(const GroupedProblem& problem, const Sequences& groups) {
  if (hopper::try_grouped_matmul(problem, groups)) return;
  const bool is_transposed = problem.weight.strides[1] == size_of(problem.weight.dtype);
  is_transposed ? multiply_groups<Major::kK, Major::kK>(problem, groups)
                : multiply_groups<Major::kK, Major::kMn>(problem, groups);
}

void run_grouped_weight_grad(const GroupedProblem& problem, const Sequences& groups) {
  if (!hopper::try_grouped_weight_grad(problem, groups))
    multiply_groups<Major::kMn, Major::kMn>(problem, groups);
}

void grouped_matmul(const GroupedProblem& problem) {
  run_grouped_matmul(problem, GroupSequences(problem.groups, problem.x.shape[1]).sequences);
}

void grouped_matmul_weight_grad(const GroupedProblem& problem) {
  run_grouped_weight_grad(problem, GroupSequences(problem.groups, problem.x.shape[1]).sequences);
}

}  // namespace treadle::cuda
