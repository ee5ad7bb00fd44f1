#include "cuda/kernels/backward_stats.h"

#include "cuda/ptx/launch.h"

namespace treadle::cuda {
namespace {

template <typename Element>
struct ComputeDeltas {
  static constexpr int kMaxThreads = 256;
  static constexpr int kLanes = 8;  // to a row
  static constexpr int kRows = 2 * kMaxThreads / kLanes;

  AttentionProblem problem;
  GradientViews gradients;
  TokenView deltas;
  TokenView sink_shares;  // of -dsinks; optional
  View<4> dbias_sums;     // optional, one key wide
  VarlenTileIndex tile_index;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile varlen_tile = tile_index[get_block_index()];
    if (varlen_tile.rows.empty()) return;
    const auto heads = static_cast<uint32_t>(problem.get_head_count());
    const int64_t first_query = varlen_tile.rows.begin / heads;
    TREADLE_UNROLL
    for (int first = 0; first < kRows; first += kMaxThreads / kLanes) {
      const int64_t row = varlen_tile.rows.begin + first + get_thread_index() / kLanes;
      const auto ordinal =
          static_cast<uint32_t>(std::min(row, varlen_tile.rows.end - 1) - first_query * heads);
      compute_row(varlen_tile.batch, varlen_tile.extent.start + first_query + ordinal / heads,
                  ordinal % heads, row < varlen_tile.rows.end);
    }
  }

  // A fully masked row has no gradient, whatever dout and dlse hold.
  TREADLE_DEVICE void compute_row(int64_t batch, int64_t token, int64_t head, bool writes) const {
    const auto get_tensor_row = [&](const TokenView& view) { return view.get_row(batch, token, head); };
    const bool counts = read<float>(get_tensor_row(problem.stats).data) != -kInfinity;
    const int64_t width = problem.v.get_width();
    float dot = 0;
    for (int first = get_lane_index() % kLanes * kPackFloats; first < width; first += kLanes * kPackFloats) {
      const Pack dout = load_pack<Element>(get_tensor_row(gradients.dout), first, width);
      Pack out = load_pack<Element>(get_tensor_row(problem.out), first, width);
      if (problem.residual) add_pack(out, load_pack<Element>(get_tensor_row(problem.residual), first, width));
      TREADLE_UNROLL
      for (int i = 0; i < kPackFloats; ++i) dot += dout[i] * out[i];
    }
    dot = sum_lanes<kLanes>(dot);
    if (!writes || get_lane_index() % kLanes != 0) return;
    const float dlse = counts && gradients.dlse ? get_tensor_row(gradients.dlse).get(0) : 0;
    const float delta = counts ? dot - dlse : 0;
    write(get_tensor_row(deltas).data, delta);
    const float sink = get_sink_probability(problem, SoftmaxStats::load(get_tensor_row(problem.stats)), head);
    const float share = sink * (delta * (1 - sink) - dlse);
    if (sink_shares) write(get_tensor_row(sink_shares).data, share);
    // Raising the scores of all keys is lowering the sink's and raising lse. A sum over the keys would
    // cancel.
    if (dbias_sums)
      atomic_add(reinterpret_cast<float*>(dbias_sums.get_row(batch, head, token).data), share + dlse);
  }
};

// A block for each head. In fp64, since every row adds to it.
struct SumSinks {
  static constexpr int kMaxThreads = 1024;

  TokenView shares;
  const float* more;
  int64_t more_count;
  View<1> dsinks;

  TREADLE_DEVICE void operator()() const {
    const SharedArray<double> sums;
    const auto* own = reinterpret_cast<const float*>(shares.get_row(0, 0, get_block_index()).data);
    double sum = 0;
    for (int64_t i = get_thread_index(); i < shares.shape[0] * shares.shape[1]; i += kMaxThreads)
      sum += own[i];
    for (int64_t i = get_thread_index(); i < more_count; i += kMaxThreads)
      sum += more[get_block_index() * more_count + i];
    sums[get_thread_index()] = sum_lanes<kWarpLanes>(sum);
    sync_block();
    sum = sum_lanes<kWarpLanes>(sums[get_lane_index() * kWarpLanes]);
    if (get_thread_index() == 0) dsinks.get_row().set(get_block_index(), static_cast<float>(-sum));
  }
};

// A float for each row, with those of a head together.
ScratchTensor allocate_row_floats(const TokenView& q, ScratchTensor::Start start) {
  const auto [batch, tokens, heads, dim] = q.shape;
  ScratchTensor values(DType::kFloat32, {1, 1, 1, heads * batch * tokens}, start);
  values.view = TokenView(Tensor(values.memory.get(), DType::kFloat32, {batch, tokens, heads, 1},
                                 {tokens, 1, batch * tokens, 1}));
  return values;
}

}  // namespace

SoftmaxBackwardStats::SoftmaxBackwardStats(const AttentionProblem& problem, const GradientViews& gradients,
                                           const View<4>& dbias_sums)
    : deltas_(allocate_row_floats(problem.q, ScratchTensor::kUnset)),
      sink_shares_(gradients.dsinks ? allocate_row_floats(problem.q, ScratchTensor::kZeros)
                                    : ScratchTensor()) {
  const bool is_whole = have_whole_packs({gradients.dout, problem.out, problem.residual});
  dispatch_dtype(problem.q.dtype, is_whole, [&]<typename Element>(Element) {
    using Kernel = ComputeDeltas<Element>;
    const VarlenTileIndex tile_index{problem.queries, Kernel::kRows, problem.get_head_count()};
    launch(Kernel{problem, gradients, deltas_.view, sink_shares_.view,
                  dbias_sums.get_width() == 1 ? dbias_sums : View<4>{}, tile_index},
           tile_index.count(), Kernel::kMaxThreads);
  });
}

void SoftmaxBackwardStats::write_dsinks(const View<1>& dsinks, const float* more, int64_t more_count) const {
  launch(SumSinks{sink_shares_.view, more, more_count, dsinks}, dsinks.get_width(), SumSinks::kMaxThreads,
         SumSinks::kMaxThreads * sizeof(double));
}

}  // namespace treadle::cuda
