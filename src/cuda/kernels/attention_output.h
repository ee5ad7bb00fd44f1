// The epilogue of the forward kernels: writes the results, or under split-KV the partial states for a merge.
#pragma once

#include "cuda/kernels/copies.h"
#include "cuda/tile/query_tile.h"
#include "cuda/tile/softmax.h"

namespace treadle::cuda {

// The states of split keys: for each row and split, its output and then its OnlineSoftmaxRow.
struct SplitStates {
  TokenView rows;   // absent without split-KV
  int64_t dim = 0;  // padded to whole packs

  constexpr int64_t floats() const { return dim + kPackFloats; }
  TREADLE_DEVICE Row get_split(Row row, int split) const { return row.offset_by(split * floats()); }
  TREADLE_DEVICE OnlineSoftmaxRow& get_softmax(Row state) const {
    return *reinterpret_cast<OnlineSoftmaxRow*>(state.offset_by(dim).data);
  }
};

class SplitMerger {
 public:
  SplitMerger(const AttentionProblem& problem, int splits);

  const SplitStates& get_states() const { return states_; }
  // Queues the kernel that writes the results, if the keys were split.
  void merge(const AttentionProblem& problem) const;

 private:
  int splits_;
  ScratchTensor scratch_;
  SplitStates states_;
};

// Returns `value` minus its rounding to Element.
template <typename Element>
TREADLE_DEVICE float compute_residual(float value) {
  if constexpr (sizeof(Element) == 2) return value - widen_pair<Element>(round_pair<Element>(value, 0))[0];
  return 0;
}

// One pack of one row's unnormalized output, merged over parts of its keys.
struct PartialPack {
  OnlineSoftmaxRow softmax;
  Pack out{};

  TREADLE_DEVICE void add(OnlineSoftmaxRow part, const Pack& part_out) {
    out = scale_pack(out, softmax.update_max(part.max));
    const float weight = fast_exp(part.max - get_softmax_shift(softmax.max));
    softmax.sum += weight * part.sum;
    add_pack(out, part_out, weight);
  }

  // Writes the results from channel `first` on. The pack at 0 also writes lse and stats.
  TREADLE_DEVICE void finish(const AttentionProblem& problem, int64_t batch, int64_t token, int64_t head,
                             int first) {
    out = scale_pack(out, finish_row(problem, softmax, batch, token, head, first == 0));
    if (problem.out) store_pack(problem.out.get_row(batch, token, head), first, problem.v.get_width(), out);
    if (!problem.residual) return;
    const DType dtype = problem.residual.dtype;
    TREADLE_UNROLL
    for (float& value : out)
      value = dtype == DType::kBFloat16  ? compute_residual<BFloat16>(value)
              : dtype == DType::kFloat16 ? compute_residual<Float16>(value)
                                         : 0;
    store_pack(problem.residual.get_row(batch, token, head), first, problem.v.get_width(), out);
  }
};

template <typename Element, int Rows, int Dim>
TREADLE_DEVICE void save_split(const SplitStates& states, int split, const QueryTile& query_tile,
                               SoftmaxState<Element, Rows, Dim>& state, int first_channel = 0) {
  TREADLE_UNROLL
  for (int r = 0; r < state.out.kOwnRows; ++r) {
    const OnlineSoftmaxRow sums = state.get_row_total(r);
    if (!query_tile.get_own_row<Rows>(r).exists()) continue;
    const Row to =
        states.get_split(query_tile.get_tensor_row(states.rows, QueryTile::get_row_index<Rows>(r)), split);
    state.scale_row(r, state.kOutputUnit);
    state.out.store_floats(r, to.offset_by(first_channel), static_cast<int>(states.dim) - first_channel);
    if (get_lane_index() % kRowLanes == 0) states.get_softmax(to) = sums;
  }
}

// Writes a warp's results. store(is_residual) writes state.out to the warp's rows of out or of residual.
template <typename Element, int Rows, int Dim, typename Store>
TREADLE_DEVICE void finish_rows(const AttentionProblem& problem, const QueryTile& query_tile,
                                SoftmaxState<Element, Rows, Dim>& state, Store store) {
  const Sequence& sequence = query_tile.get_header().sequence;
  TREADLE_UNROLL
  for (int r = 0; r < state.out.kOwnRows; ++r) {
    const QueryRow& row = query_tile.get_own_row<Rows>(r);
    const bool writes = row.exists() && get_lane_index() % kRowLanes == 0;
    state.scale_row(r, state.kOutputUnit * finish_row(problem, state.get_row_total(r), sequence.batch,
                                                      sequence.queries.start + row.query, row.head, writes));
  }
  if (problem.out) store(false);
  if (!problem.residual) return;
  state.out.for_each([](int, int, float& value) { value = compute_residual<Element>(value); });
  store(true);
}

}  // namespace treadle::cuda
