#include "cuda/kernels/attention_output.h"

#include "cuda/ptx/launch.h"

namespace treadle::cuda {
namespace {

// A block for each row. Its threads form runs of 8 lanes: a run has one pack, and its lanes stride over the
// splits.
struct MergeSplits {
  static constexpr int kLanes = 8;
  static constexpr int kMaxThreads = 512;

  AttentionProblem problem;
  SplitStates states;
  int splits;
  VarlenTileIndex rows;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile varlen_tile = rows[get_block_index()];
    if (varlen_tile.rows.empty()) return;
    const int64_t token = varlen_tile.extent.start + varlen_tile.rows.begin / problem.get_head_count();
    const int64_t head = varlen_tile.rows.begin % problem.get_head_count();
    const Row row = states.rows.get_row(varlen_tile.batch, token, head);
    const int first = get_thread_index() / kLanes * kPackFloats;
    PartialPack total;
    TREADLE_UNROLL_BY(4)
    for (int split = get_lane_index() % kLanes; split < splits && first < states.dim; split += kLanes)
      total.add(states.get_softmax(states.get_split(row, split)),
                load_pack<float>(states.get_split(row, split), first, states.dim));
    total.out = scale_pack(total.out, total.softmax.update_max(max_lanes<kLanes>(total.softmax.max)));
    total.softmax.sum = sum_lanes<kLanes>(total.softmax.sum);
    TREADLE_UNROLL
    for (float& value : total.out) value = sum_lanes<kLanes>(value);
    if (get_lane_index() % kLanes == 0 && first < states.dim)
      total.finish(problem, varlen_tile.batch, token, head, first);
  }
};

}  // namespace

SplitMerger::SplitMerger(const AttentionProblem& problem, int splits) : splits_(splits) {
  if (splits == 1) return;
  states_.dim = round_up(problem.v.get_width(), kPackFloats);
  scratch_ = ScratchTensor(DType::kFloat32, {problem.q.shape[0], problem.q.shape[1], problem.get_head_count(),
                                             splits * states_.floats()});
  states_.rows = scratch_.view;
}

void SplitMerger::merge(const AttentionProblem& problem) const {
  if (splits_ == 1) return;
  const VarlenTileIndex rows{problem.queries, 1, problem.get_head_count()};
  launch(MergeSplits{problem, states_, splits_, rows}, rows.count(),
         static_cast<int>(round_up(states_.dim / kPackFloats * MergeSplits::kLanes, kWarpLanes)));
}

}  // namespace treadle::cuda
