// Selects a kernel for each projection, packs its activations, and partitions it into work items.

#include "cpu/kernels/projections.h"

#include "cpu/compute/int16_error_estimate.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/matrix_buffer.h"
#include "cpu/kernels/projection_block.h"
#include "cpu/kernels/quantize.h"
#include "cpu/processor.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The sums and one K block of the tokens of an item share the L2 cache.
constexpr int64_t kMaxBlockTokens = 320;
constexpr int64_t kMaxGemmBlockRows = 4 * kWeightTileRows;
// Long read streams amortize their start.
constexpr int64_t kMaxGemvBlockRows = 16 * kWeightTileRows;

// Processors that prefer bf16 pairs run int16 pairs as fast, if they have them.
bool allows_int16(const ProjectionOptions& options) {
  return options.max_relative_error > 0 &&
         (options.preferred.is_quantized() || (!is_fallback(options.preferred) && has_int8_dot_product()));
}

const WeightKernel* find_int8_kernel(const WeightMatrix& weight, int64_t token_count) {
  if (!has_contiguous_groups(weight)) return nullptr;
  if (token_count > kMaxGemvTokens) return find_int8_gemm(weight);
  return find_int8_gemv(weight);
}

// Writes the values that ActivationFormat::kInt8 gives `x` to the row `to`, for a kernel that is not int8.
void emulate_int8_rounding(Row x, int64_t width, Row to) {
  std::array<std::byte, kBlockK> codes;
  std::array<float, kBlockGroups> scales;
  for (int64_t first = 0; first < width; first += kBlockK) {
    const int64_t count = std::min(kBlockK, width - first);
    const auto view_row = [&](Row row) { return Matrix{row.data, row.dtype, 1, count, 0, row.stride}; };
    const WeightMatrix rounded{view_row({codes.data(), DType::kInt8, 1}),
                               view_row(make_float_row(scales.data())), 1, kActivationBlockColumns};
    quantize_blocks(view_row(x.offset_by(first)), kActivationBlockColumns,
                    ceil_div(count, kActivationBlockColumns), rounded.data, rounded.scales.get_row(0));
    dequantize_block(rounded, {0, 1}, {0, count}, view_row(to.offset_by(first)));
  }
}

// Returns null for a float weight that run_gemms multiplies faster.
const WeightKernel* find_exact_kernel(const WeightMatrix& weight, int64_t token_count,
                                      const ProjectionOptions& options) {
  const bool is_gemv = token_count <= kMaxGemvTokens && has_contiguous_groups(weight);
  if (!weight.is_quantized() && !is_gemv) {
    const bool is_int16 = allows_int16(options) && options.preferred.is_quantized();
    return is_int16 && token_count > kMaxGemvTokens ? find_int16_gemm() : nullptr;
  }
  const WeightKernel* kernel = nullptr;
  if (options.max_relative_error > 0 && is_gemv) kernel = find_int16_gemv(weight);
  if (allows_int16(options) && token_count > kMaxGemvTokens) kernel = find_int16_gemm();
  return kernel != nullptr ? kernel : &select_fp32_kernel(weight, token_count);
}

struct ProjectionPlan {
  PackedProjection packed;
  int64_t first_panel = 0;  // among the panels to pack; a plan that shares another's panels has none

  const Projection& get_projection() const { return packed.projection; }
  int64_t count_panels() const { return ceil_div(get_projection().x.rows, packed.kernel->panel_tokens); }
  int64_t count_panel_floats() const { return packed.kernel->count_panel_floats(get_projection().x.columns); }
  int64_t count_token_blocks() const { return ceil_div(get_projection().x.rows, kMaxBlockTokens); }

  // The blocks have nearly equal numbers of panels.
  Interval get_tokens(int64_t token_block) const {
    const auto get_start = [&](int64_t index) {
      return index * count_panels() / count_token_blocks() * packed.kernel->panel_tokens;
    };
    return {get_start(token_block), std::min(get_start(token_block + 1), get_projection().x.rows)};
  }

  // Returns the time of one weight row for one block of tokens, in the bytes of parallel_for.
  int64_t estimate_row_cost() const {
    const auto& [x, weight, bias, y] = get_projection();
    return 1 + weight.data.columns * size_of(weight.data.dtype) +
           estimate_equivalent_bytes(x.rows / count_token_blocks() * x.columns);
  }
  int64_t estimate_cost() const {
    return estimate_row_cost() * get_projection().y.columns * count_token_blocks();
  }

  bool can_share_panels(const ProjectionPlan& other) const {
    const auto get_key = [](const ProjectionPlan& plan) {
      const Matrix& x = plan.get_projection().x;
      return std::tuple(plan.packed.kernel, x.data, x.dtype, x.rows, x.columns, x.row_stride,
                        x.column_stride);
    };
    return get_key(*this) == get_key(other);
  }
};

struct WorkItem {
  const PackedProjection& packed;
  Interval tokens;
  Interval rows;
};

class ProjectionSchedule {
 public:
  explicit ProjectionSchedule(const ProjectionOptions& options) : options_(options) {}

  void add(Projection projection) {
    const auto& [x, weight, bias, y] = projection;
    if (y.rows == 0 || y.columns == 0) return;
    const bool is_int8 = options_.activation_format == ActivationFormat::kInt8;
    const WeightKernel* kernel = is_int8 ? find_int8_kernel(weight, x.rows) : nullptr;
    if (kernel == nullptr) {
      if (is_int8) projection.x = convert_rows(x, DType::kFloat32, emulate_int8_rounding);
      kernel = find_exact_kernel(weight, x.rows, options_);
    }
    if (kernel != nullptr) return plans_.push_back({{projection, kernel}});
    // bf16 pairs need both operands in bf16. Activations that are rounded to int8 must not be rounded again.
    if (!is_int8 && x.dtype != weight.data.dtype && x.rows > kMaxGemvTokens &&
        options_.max_relative_error > 0 && !is_fallback(options_.preferred.select_exact(weight.data.dtype))) {
      projection.x = convert_rows(x, weight.data.dtype, copy_row);
    }
    const Matrix addend{bias.data, bias.dtype, y.rows, y.columns, 0, bias.stride};
    gemms_.push_back({x, weight.data.transposed(), addend, y, 1, bias.data != nullptr ? 1.0F : 0.0F});
  }

  void run() {
    if (!gemms_.empty()) run_gemms(gemms_, options_.preferred);
    if (plans_.empty()) return;
    const SharedFloats panels = pack_activations();
    int64_t cost = 0;
    for (const ProjectionPlan& plan : plans_) cost += plan.estimate_cost();
    const std::vector<WorkItem> items = make_items(cost);
    parallel_for(std::ssize(items), cost, [&](int64_t index) {
      run_projection_block(items[index].packed, items[index].tokens, items[index].rows,
                           options_.max_relative_error);
    });
  }

 private:
  Matrix convert_rows(const Matrix x, DType dtype, void (*convert_row)(Row, int64_t, Row)) {
    const Matrix result = buffers_.emplace_back(dtype, x.rows, x.columns).get_matrix();
    parallel_for_rows(x.rows, x.columns,
                      [&](int64_t row) { convert_row(x.get_row(row), x.columns, result.get_row(row)); });
    return result;
  }

  // A plan's buffer holds its panels, and then the variance factors of its tokens.
  SharedFloats pack_activations() {
    const auto is_shared = [&](size_t index) {
      return index > 0 && plans_[index].can_share_panels(plans_[index - 1]);
    };
    const auto count_floats = [](const ProjectionPlan& plan) {
      return plan.count_panels() * plan.count_panel_floats() + pad_to_vectors(plan.get_projection().x.rows) +
             kLanes;
    };
    int64_t float_count = 0;
    for (size_t index = 0; index < plans_.size(); ++index)
      float_count += is_shared(index) ? 0 : count_floats(plans_[index]);
    SharedFloats buffer = allocate_floats(float_count);
    float* next = buffer.get();
    int64_t panel_count = 0;
    int64_t element_count = 0;
    for (size_t index = 0; index < plans_.size(); ++index) {
      ProjectionPlan& plan = plans_[index];
      plan.first_panel = panel_count;
      plan.packed.panels =
          is_shared(index) ? plans_[index - 1].packed.panels : std::exchange(next, next + count_floats(plan));
      plan.packed.token_variances = plan.packed.panels + plan.count_panels() * plan.count_panel_floats();
      if (is_shared(index)) continue;
      panel_count += plan.count_panels();
      element_count += plan.get_projection().x.rows * plan.get_projection().x.columns;
    }
    parallel_for(panel_count, element_count * kWordBytes, [this](int64_t panel) { pack_panel(panel); });
    return buffer;
  }

  void pack_panel(int64_t index) const {
    const ProjectionPlan& plan =
        *(std::ranges::upper_bound(plans_, index, {}, &ProjectionPlan::first_panel) - 1);
    const auto& [projection, kernel, panels, variances] = plan.packed;
    const int64_t panel = index - plan.first_panel;
    const Interval tokens = Interval{0, projection.x.rows}.get_tile(panel, kernel->panel_tokens);
    kernel->pack(RowSet::from_matrix(projection.x).slice(tokens), panels + panel * plan.count_panel_floats(),
                 variances + tokens.begin);
  }

  // Guided self-scheduling: the items shrink with the remaining cost, so the threads finish together.
  std::vector<WorkItem> make_items(int64_t remaining_cost) const {
    const int64_t part_count = 2 * get_max_threads();
    std::vector<WorkItem> items;
    items.reserve(8 * part_count);
    for (const ProjectionPlan& plan : plans_) {
      const Matrix& y = plan.get_projection().y;
      const int64_t row_cost = plan.estimate_row_cost();
      const int64_t max_rows = y.rows <= kMaxGemvTokens ? kMaxGemvBlockRows : kMaxGemmBlockRows;
      for (int64_t token_block = 0; token_block < plan.count_token_blocks(); ++token_block) {
        for (int64_t first = 0; first < y.columns; first = items.back().rows.end) {
          const int64_t row_count =
              std::clamp(round_down(remaining_cost / (part_count * row_cost), kWeightTileRows),
                         kWeightTileRows, max_rows);
          items.push_back(
              {plan.packed, plan.get_tokens(token_block), Interval{first, y.columns}.get_tile(0, row_count)});
          remaining_cost -= items.back().rows.size() * row_cost;
        }
      }
    }
    return items;
  }

  const ProjectionOptions& options_;
  std::vector<ProjectionPlan> plans_;
  std::vector<BatchedGemm> gemms_;
  std::vector<MatrixBuffer> buffers_;
};

}  // namespace

void run_projections(std::span<const Projection> projections, const ProjectionOptions& options) {
  ProjectionSchedule schedule(options);
  for (const Projection& projection : projections) schedule.add(projection);
  schedule.run();
}

void linear(const LinearProblem& problem, const ComputeTraits& preferred) {
  const bool is_bf16 = std::ranges::all_of(problem.projections, [](const Projection& projection) {
    return projection.y.dtype == DType::kBFloat16;
  });
  run_projections(problem.projections,
                  {preferred, problem.activation_format, is_bf16 ? kMaxRelativeError : 0});
}

}  // namespace treadle::cpu::TREADLE_ISA
