#include "cuda/kernels/moe_routing.h"

#include "core/attention_problem.h"
#include "core/kernels.h"
#include "cuda/ptx/launch.h"
#include "cuda/tile/shared_tile.h"

namespace treadle::cuda {
namespace {

// A counting sort in one launch, without atomics. A block for each expert, and one for the skipped slots,
// counts the slots that precede its own and then lists those. Each warp takes a range of the slots.
struct SortSlots {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kSharedBytes = 2 * kWarpLanes * sizeof(int);

  View<2> expert_indices;
  SlotOrder order;
  View<1> offsets;
  int expert_count;
  int slot_count;
  int warp_slots;  // a multiple of kWarpLanes

  TREADLE_DEVICE void operator()() const {
    const int expert = get_block_index();
    const int begin = get_warp_index() * warp_slots + get_lane_index();
    int lower_count = 0;
    int own_count = 0;
    TREADLE_UNROLL_BY(4)
    for (int offset = 0; offset < warp_slots; offset += kWarpLanes) {
      const int key = get_key(begin + offset);
      lower_count += key < expert ? 1 : 0;
      own_count += key == expert ? 1 : 0;
    }
    int next_row = find_first_row(warp_sum(lower_count), warp_sum(own_count));
    for (int offset = 0; offset < warp_slots; offset += kWarpLanes) {
      const int slot = begin + offset;
      const bool is_own = get_key(slot) == expert;
      const uint32_t votes = ballot(is_own);
      const int row = next_row + count_lower_lanes(votes);
      next_row += count_ones(votes);
      if (!is_own) continue;
      order.slot_rows[slot] = expert < expert_count ? row : -1;
      order.row_slots[row] = slot;
      order.row_tokens[row] = slot / get_slots_per_token();
      order.row_experts[row] = expert;
    }
  }

  TREADLE_DEVICE int get_slots_per_token() const { return static_cast<int>(expert_indices.get_width()); }

  // Returns the block that lists `slot`. No block lists one past the last.
  TREADLE_DEVICE int get_key(int slot) const {
    if (slot >= slot_count) return expert_count + 1;
    const int64_t index =
        expert_indices.get_row(slot / get_slots_per_token()).get_integer(slot % get_slots_per_token());
    require(index >= -1 && index < expert_count, "expert_indices must be -1 or the index of an expert");
    return index < 0 ? expert_count : static_cast<int>(index);
  }

  // Takes this warp's counts. Writes the expert's offset, and returns the first row of this warp's slots.
  TREADLE_DEVICE int find_first_row(int lower_count, int own_count) const {
    const SharedArray<int> lower_counts;
    const SharedArray<int> own_counts = lower_counts.offset_by(kWarpLanes);
    const int lane = get_lane_index();
    if (lane == 0) {
      lower_counts[get_warp_index()] = lower_count;
      own_counts[get_warp_index()] = own_count;
    }
    sync_block();
    const int offset = warp_sum(lane < get_warp_count() ? lower_counts[lane] : 0);
    if (get_thread_index() == 0) {
      offsets.get_row().set_integer(get_block_index(), offset);
      if (get_block_index() == expert_count) offsets.get_row().set_integer(expert_count + 1, slot_count);
    }
    return offset + warp_sum(lane < get_warp_index() ? own_counts[lane] : 0);
  }
};

// A thread for each pack of each token, so that one token still spreads over several multiprocessors.
template <typename Element>
struct SumSlots {
  static constexpr int kMaxThreads = 128;
  static constexpr int kLoadsInFlight = 4;

  Matrix rows;
  View<2> weights, out;
  const int32_t* slot_rows;
  int slots_per_token;
  int panels;  // of columns, each a block wide

  TREADLE_DEVICE void operator()() const {
    const int64_t token = get_block_index() / panels;
    const int64_t first =
        (int64_t{get_block_index() % panels} * kMaxThreads + get_thread_index()) * kPackFloats;
    if (first >= out.get_width()) return;
    Pack sum{};
    for (int done = 0; done < slots_per_token; done += kLoadsInFlight) {
      std::array<int, kLoadsInFlight> indices;
      std::array<Pack, kLoadsInFlight> packs{};
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        indices[i] = done + i < slots_per_token ? slot_rows[token * slots_per_token + done + i] : -1;
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (indices[i] >= 0) packs[i] = load_pack<Element>(rows.get_row(indices[i]), first, rows.columns);
      }
      TREADLE_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (indices[i] >= 0) add_pack(sum, packs[i], weights ? weights.get_row(token).get(done + i) : 1);
      }
    }
    store_pack(out.get_row(token), first, out.get_width(), sum);
  }
};

}  // namespace

SortedSlots::SortedSlots(const MoeProblem& problem)
    : dtype_(problem.x.dtype), slots_per_token_(problem.expert_indices.get_width()) {
  const int64_t expert_count = problem.gate_up_weight.count_matrices();
  const int64_t slot_count = problem.expert_indices.shape[0] * slots_per_token_;
  if (std::max(slot_count, expert_count) > kMaxPosition / 2)
    throw Unsupported("on CUDA, there must be fewer than 2^30 expert_indices and experts");
  indices_ = allocate<int32_t>(4 * slot_count);
  offsets_ = ScratchOffsets(expert_count + 1);
  int32_t* indices = indices_.get();
  order_ = {indices, indices + slot_count, indices + 2 * slot_count, indices + 3 * slot_count};
  groups_ = {.count = expert_count, .tokens = slot_count, .offsets = offsets_.view};
  const int64_t threads =
      std::clamp<int64_t>(round_up(slot_count, kWarpLanes), kWarpLanes, SortSlots::kMaxThreads);
  launch(
      SortSlots{problem.expert_indices, order_, offsets_.view, static_cast<int>(expert_count),
                static_cast<int>(slot_count), static_cast<int>(ceil_div(slot_count, threads) * kWarpLanes)},
      expert_count + 1, static_cast<int>(threads), SortSlots::kSharedBytes);
}

RowGroups SortedSlots::get_covering_groups() const {
  View<1> ends = offsets_.view;
  ends.data += ends.strides[0];
  return {.count = groups_.count + 1, .ends = ends};
}

WeightGemm SortedSlots::make_gemm(const Matrix& x, const WeightView& weight, const View<2>& bias,
                                  const Matrix& out) const {
  return {.x = x,
          .weight = weight,
          .bias = bias,
          .out = out,
          .groups = groups_,
          .row_groups = order_.row_experts,
          .operand_dtype = dtype_};
}

WeightGemm SortedSlots::make_gathering_gemm(const View<2>& x, const WeightView& weight, const View<2>& bias,
                                            const Matrix& out) const {
  WeightGemm gemm = make_gemm(Matrix::from_view(x), weight, bias, out);
  gemm.x_rows = order_.row_tokens;
  return gemm;
}

ScratchMatrix SortedSlots::allocate_results(const WeightView& weight, int64_t column_count) const {
  return {size_of(weight.data.dtype) == 1 ? DType::kFloat32 : dtype_, get_row_count(), column_count};
}

void SortedSlots::sum_slots(const ScratchMatrix& rows, const View<2>& weights, const View<2>& out) const {
  dispatch_dtype(rows.matrix.dtype, [&]<typename Element>(Element) {
    constexpr int kThreads = SumSlots<Element>::kMaxThreads;
    const auto panels = static_cast<int>(ceil_div(out.get_width(), kThreads * kPackFloats));
    launch(SumSlots<Element>{rows.matrix, weights, out, order_.slot_rows, static_cast<int>(slots_per_token_),
                             panels},
           out.shape[0] * panels, kThreads);
  });
}

}  // namespace treadle::cuda
