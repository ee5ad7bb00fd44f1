// The grouped GEMMs on Hopper: a persistent kernel whose scheduler reads the groups' sizes on the device.

#include "cuda/hopper/pipeline.h"
#include "cuda/kernels/hopper.h"
#include "cuda/ptx/tuning.h"

namespace treadle::cuda::hopper {
namespace {

constexpr int kStepK = kSlabColumns;

// kWeightGradient is transpose(x) @ y, whose K is a group's rows. The others are x @ weight.
enum class Layout : uint8_t { kNMajorWeight, kKMajorWeight, kWeightGradient };

struct GemmConfig {
  int warpgroups;
  int columns;
  int stages;
};

// As (group, row, 1, column).
TokenView as_token_view(const View<3>& view) {
  return prepend_unit_axes<4>(view).transposed(0, 1).transposed(1, 2);
}

template <typename Element, Layout How, GemmConfig Config>
struct HopperGroupedGemm {
  static constexpr int kWarpgroups = Config.warpgroups;
  static constexpr int kColumns = Config.columns;
  static constexpr int kStages = Config.stages;
  static constexpr int kRows = kWarpgroups * kWarpgroupRows;
  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kRegisters = 216;
  static constexpr int kLoaders = 2;
  static_assert(kRegisters > kColumns / 2, "the accumulators must fit");
  static constexpr int kWorkStages = 2;
  static constexpr bool kIsWeightGradient = How == Layout::kWeightGradient;
  static constexpr bool kIsBKMajor = How == Layout::kKMajorWeight;
  // Consecutive items cover this many row tiles of one column tile, so a wave of blocks shares its loads in
  // L2.
  static constexpr int kSwizzleRowTiles = 8;

  using TileA = std::conditional_t<kIsWeightGradient, Tile<kStepK, kRows>, Tile<kRows, kStepK>>;
  using TileB = std::conditional_t<kIsBKMajor, Tile<kColumns, kStepK>, Tile<kStepK, kColumns>>;

  struct WorkTile {
    int step_count;
    int group;
    Span rows;  // of the result
    Span k;
    int first_column;
    alignas(8) std::array<float, kColumns> bias;
  };

  struct Buffers {
    Staged<TileA, kStages> a;
    Staged<TileB, kStages> b;
    Tile<kRows, 2 * kSlabColumns> staging;
    Pipeline<kStages> pipeline;

    TREADLE_DEVICE void init() { pipeline.init(kWarps, kLoaders); }
  };

  TmaTensor a, b, out;
  View<2> bias;
  Sequences groups;
  VarlenTileIndex row_tiles;
  uint32_t row_tile_count, column_tile_count;

  TREADLE_DEVICE bool describe(uint32_t item, WorkTile& work) const {
    const uint32_t first_tile = item / (kSwizzleRowTiles * column_tile_count) * kSwizzleRowTiles;
    const uint32_t swizzle_row_tiles = std::min<uint32_t>(+kSwizzleRowTiles, row_tile_count - first_tile);
    const uint32_t index = item - first_tile * column_tile_count;
    const VarlenTile tile = row_tiles[first_tile + index % swizzle_row_tiles];
    if (tile.rows.empty()) return false;
    const int first_column = static_cast<int>(index / swizzle_row_tiles) * kColumns;
    for (int i = get_lane_index(); bias && i < kColumns; i += kWarpLanes)
      work.bias[i] = first_column + i < bias.get_width() ? bias.get_row(tile.batch).get(first_column + i) : 0;
    if (get_lane_index() != 0) return true;
    const Extent k = kIsWeightGradient ? groups[tile.batch] : Extent{0, a.get_width()};
    work.group = static_cast<int>(tile.batch);
    work.rows = Span::from_interval({tile.extent.start + tile.rows.begin, tile.extent.start + tile.rows.end});
    work.k = Span::from_interval({k.start, k.start + k.length});
    work.first_column = first_column;
    work.step_count = work.k.count_tiles(kStepK);
    return true;
  }

  template <int Loader>
  TREADLE_DEVICE void load(const WorkTile& work, Buffers& buffers, WorkState state) const {
    const TmaTensor& source = Loader == 0 ? a : b;
    const Span indices = Loader == 0 ? work.rows : Span{work.first_column, out.get_width()};  // along M or N
    const bool is_k_major = Loader == 0 ? !kIsWeightGradient : kIsBKMajor;
    const Span k = work.k;
    const int group = work.group;
    TREADLE_NO_UNROLL
    for (int first = k.begin; first < k.end; first += kStepK, ++state.step) {
      const Span tokens = is_k_major ? indices : Span{first, k.end};
      const TmaBox box = source.make_box(group, tokens.begin, 0, is_k_major ? first : indices.begin,
                                         tokens.end - tokens.begin);
      Barrier& full = buffers.pipeline.acquire(state.step);
      if (get_lane_index() != 0) continue;
      full.arrive_expect_tx(Loader == 0 ? sizeof(TileA) : sizeof(TileB));
      Loader == 0 ? source.load_boxes(box, buffers.a[state.step], 0, full)
                  : source.load_boxes(box, buffers.b[state.step], 0, full);
    }
  }

  TREADLE_DEVICE void consume(const WorkTile& work, Buffers& buffers, WorkState state, int warpgroup) const {
    const int step_count = make_uniform(work.step_count);
    if (warpgroup * kWarpgroupRows >= make_uniform(work.rows.end - work.rows.begin)) {
      for (int step = 0; step < step_count; ++step) {
        buffers.pipeline.wait_full(state.step + step);
        buffers.pipeline.release(state.step + step);
      }
      return;
    }
    WarpgroupAccumulator<kColumns> sums;
    fence_operand(sums);
    for (int step = 0; step < step_count; ++step, ++state.step) {
      buffers.pipeline.wait_full(state.step);
      issue_gemm<Element, kStepK, Update::kAdd>(
          sums, get_operand<!kIsWeightGradient>(buffers.a[state.step], warpgroup * kWarpgroupRows),
          get_operand<kIsBKMajor>(buffers.b[state.step], 0));
      wait_gemms<1>();
      if (step > 0) buffers.pipeline.release(state.step - 1);
    }
    wait_gemms<0>(sums);
    if (step_count > 0) buffers.pipeline.release(state.step - 1);
    if (bias) sums.for_each([&](int, int c, float& sum) { sum += work.bias[get_lane_column(c)]; });
    const int first_row = work.rows.begin + get_warp_index() * kTileSide;
    store_tokens<Element>(
        sums,
        StoreStaging<2>{buffers.staging.get_row(0, get_warp_index() * kTileSide), buffers.staging.kSlabBytes},
        out, {work.group, 0, first_row, work.first_column}, work.rows.end - first_row);
  }

  template <bool IsKMajor, typename Tile>
  static TREADLE_DEVICE auto get_operand(const Tile& tile, int first_index) {
    if constexpr (IsKMajor) {
      return tile.as_k_major(first_index);
    } else {
      return tile.as_mn_major(first_index);
    }
  }
};

struct Operands {
  TokenView a, b, out;
};

template <Layout How, GemmConfig Config>
bool try_config(const GroupedProblem& problem, const Sequences& groups, const Operands& operands) {
  bool is_supported = false;
  dispatch_half(problem.x.dtype, [&]<typename Element>(Element) {
    using Gemm = HopperGroupedGemm<Element, How, Config>;
    const Sequences weights{.count = groups.count, .tokens = problem.x.get_width()};
    const VarlenTileIndex row_tiles{Gemm::kIsWeightGradient ? weights : groups, Gemm::kRows};
    const Gemm gemm{TmaTensor::for_tokens(operands.a, Gemm::TileA::kRows),
                    TmaTensor::for_tokens(operands.b, Gemm::TileB::kRows),
                    TmaTensor::for_tokens(operands.out, kTileSide),
                    problem.bias,
                    groups,
                    row_tiles,
                    static_cast<uint32_t>(row_tiles.count()),
                    static_cast<uint32_t>(ceil_div(operands.out.get_width(), Config.columns))};
    const int64_t item_count = row_tiles.count() * gemm.column_tile_count;
    is_supported = gemm.a.box_tokens != 0 && gemm.b.box_tokens != 0 && item_count <= kMaxPosition;
    if (is_supported) launch_persistent(gemm, item_count, Assignment::kDynamic);
  });
  return is_supported;
}

template <Layout How>
bool try_layout(const GroupedProblem& problem, const Sequences& groups, const Operands& operands) {
  const int64_t columns = operands.out.get_width();
  if (!get_device_limits().is_hopper || size_of(problem.x.dtype) != 2 ||
      std::max({groups.tokens, problem.x.get_width(), columns}) > kMaxPosition / 2 ||
      !have_whole_packs({operands.a, operands.b, operands.out}))
    return false;
  // A few rows are bound by reading the weights, so they take small tiles, which spread a weight over more
  // multiprocessors.
  const bool has_few_rows = groups.tokens <= groups.count * kTileSide;
  const bool pads_less = 21 * round_up(columns, 192) < 20 * round_up(columns, 256);
  const int variant = get_tuning("TREADLE_GEMM_VARIANT", has_few_rows ? 2 : pads_less ? 1 : 0);
  if constexpr (How != Layout::kWeightGradient) {
    if (variant == 2) return try_config<How, GemmConfig{1, 128, 8}>(problem, groups, operands);
    if constexpr (kIsSweepBuild) {
      if (variant == 3) return try_config<How, GemmConfig{1, 64, 12}>(problem, groups, operands);
    }
  }
  return variant == 1 ? try_config<How, GemmConfig{2, 192, 4}>(problem, groups, operands)
                      : try_config<How, GemmConfig{2, 256, 4}>(problem, groups, operands);
}

}  // namespace

bool try_grouped_matmul(const GroupedProblem& problem, const Sequences& groups) {
  const TokenView x = as_token_view(problem.x);
  const TokenView y = as_token_view(problem.y);
  if (problem.weight.strides[1] == size_of(problem.weight.dtype))
    return try_layout<Layout::kKMajorWeight>(problem, groups,
                                             {x, as_token_view(problem.weight.transposed(1, 2)), y});
  return try_layout<Layout::kNMajorWeight>(problem, groups, {x, as_token_view(problem.weight), y});
}

// The gradient of a transposed weight is the same GEMM with x and y exchanged.
bool try_grouped_weight_grad(const GroupedProblem& problem, const Sequences& groups) {
  GroupedProblem oriented = problem;
  if (problem.weight.strides[1] == size_of(problem.weight.dtype))
    oriented = {problem.groups, problem.y, problem.x, {}, problem.weight.transposed(1, 2)};
  return try_layout<Layout::kWeightGradient>(
      oriented, groups,
      {as_token_view(oriented.x), as_token_view(oriented.y), as_token_view(oriented.weight)});
}

}  // namespace treadle::cuda::hopper
