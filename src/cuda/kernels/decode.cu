// A cluster has 16 query rows, and its warps split the keys. Each warp streams its KV tiles through its own
// cp.async pipeline, so the mainloop has no block barrier. The warps' softmax states are merged through
// shared memory, and the blocks' through distributed shared memory.
//
// For NSA each block also keeps its scores. Once the rows' sums are known it sends the probabilities, summed
// over heads, to the cluster's first block, which takes the top k.
//
// A quantized cache stays in 8 bits until it is in registers.

#include "cuda/kernels/decode.h"

#include <numeric>

#include "cuda/kernels/decode_plan.h"
#include "cuda/tile/quantized_mma.h"
#include "cuda/tile/top_k.h"

namespace treadle::cuda {
namespace {

constexpr int kRows = DecodePlan::kRows;

// All that does not depend on the element type or the head dimensions.
struct DecodeCommon {
  AttentionProblem problem;
  Selections selections;
  DecodePlan plan;
  SplitStates states;

  TREADLE_DEVICE int get_rank() const { return get_block_index() % plan.cluster_blocks; }
  TREADLE_DEVICE PartialRows get_warp_rows(int warp) const {
    return {plan.buffers + warp * plan.stages * plan.stage_bytes, plan.value_dim};
  }

  // Each warp has saved its state in get_warp_rows().
  TREADLE_DEVICE_NOINLINE void run_epilogue(Span keys, int row_count, int split) const {
    merge_warps(row_count);
    sync_cluster();
    if (plan.score_stride != 0) send_probabilities(keys, row_count);
    merge_blocks(row_count, split);
    sync_cluster();
    if (plan.score_stride != 0 && get_rank() == 0) select_blocks(row_count);
  }

  // Calls visit(row, first_channel) for the packs of the results that are assigned to one of some threads.
  template <typename Visit>
  TREADLE_DEVICE void for_each_pack(int row_count, int thread, int threads, Visit visit) const {
    const uint32_t packs = static_cast<uint32_t>(problem.v.get_width()) / kPackFloats;
    for (uint32_t i = thread; i < row_count * packs; i += threads) visit(i / packs, i % packs * kPackFloats);
  }

  TREADLE_DEVICE void merge_warps(int row_count) const {
    sync_block();
    for_each_pack(row_count, get_thread_index(), get_thread_count(), [&](int row, int first) {
      PartialPack total;
      TREADLE_UNROLL_BY(4)
      for (int warp = 0; warp < plan.warps; ++warp)
        plan.block_rows.add_to(total, get_warp_rows(warp).get_row(row), first);
      std::byte* to = plan.block_rows.get_row(row);
      store_whole_pack<float>(to + first * sizeof(float), total.out);
      if (first == 0) plan.block_rows.get_softmax(to) = total.softmax;
    });
  }

  TREADLE_DEVICE PartialPack merge_cluster(int row, int first) const {
    PartialPack total;
    TREADLE_UNROLL_BY(8)
    for (int rank = 0; rank < plan.cluster_blocks; ++rank)
      plan.block_rows.add_to(total, map_to_block(plan.block_rows.get_row(row), rank), first);
    return total;
  }

  TREADLE_DEVICE void merge_blocks(int row_count, int split) const {
    const Sequence& sequence = plan.query_tile.get_header().sequence;
    const int thread = (get_warp_index() * plan.cluster_blocks + get_rank()) * kWarpLanes + get_lane_index();
    for_each_pack(row_count, thread, plan.cluster_blocks * get_thread_count(), [&](int row, int first) {
      PartialPack total = merge_cluster(row, first);
      const QueryRow& own = plan.query_tile.rows[row];
      if (!states.rows)
        return total.finish(problem, sequence.batch, sequence.queries.start + own.query, own.head, first);
      const Row to = states.get_split(plan.query_tile.get_tensor_row(states.rows, row), split);
      store_pack<float>(to, first, states.dim, total.out);
      if (first == 0) states.get_softmax(to) = total.softmax;
    });
  }

  // A token's summed probabilities, followed by the ranks of its blocks.
  TREADLE_DEVICE float* get_totals(int token) const {
    return reinterpret_cast<float*>(get_shared_memory() + plan.buffers) +
           token * (problem.keys.tokens + get_max_blocks(problem));
  }

  TREADLE_DEVICE void send_probabilities(Span keys, int row_count) const {
    if (get_thread_index() < row_count) {
      const OnlineSoftmaxRow softmax = merge_cluster(get_thread_index(), 0).softmax;
      plan.stats[get_thread_index()] = {get_softmax_shift(softmax.max),
                                        softmax.sum == 0 ? 0 : 1 / softmax.sum};
    }
    sync_block();
    const auto heads = static_cast<int>(plan.scheduler.tile_index.token_rows);
    for (int token = 0; token * heads < row_count; ++token) {
      float* totals = map_to_block(get_totals(token), 0) + keys.begin;
      for (int key = get_thread_index(); key < keys.end - keys.begin; key += get_thread_count()) {
        float sum = 0;
        TREADLE_UNROLL_BY(8)
        for (int row = token * heads; row < (token + 1) * heads; ++row)
          sum += plan.stats[row].compute_probability(plan.scores[row * plan.score_stride + key]);
        totals[key] = sum;
      }
    }
  }

  TREADLE_DEVICE void select_blocks(int row_count) const {
    const auto heads = static_cast<int>(plan.scheduler.tile_index.token_rows);
    const QueryTileHeader& header = plan.query_tile.get_header();
    const auto get_selector = [&](int token) {
      return TopKSelector(problem, header.sequence, plan.query_tile.rows[token * heads].query, header.kv_head,
                          reinterpret_cast<uint32_t*>(get_totals(token) + problem.keys.tokens));
    };
    for (int token = 0; token * heads < row_count; ++token)
      get_selector(token).score_blocks(get_totals(token), get_thread_index(), get_thread_count());
    sync_block();
    for (int token = get_warp_index(); token * heads < row_count; token += plan.warps)
      get_selector(token).write_indices();
  }
};

// Element is that of k and v. Unless it is Int8 or Float8, it is also that of q.
template <typename Element, int Dim, int ValueDim>
struct Decode : DecodeCommon {
  static constexpr int kMaxThreads = 256;
  static constexpr bool kIsQuantized = sizeof(Element) == 1;
  static constexpr int kKeys = get_decode_tile_keys(sizeof(Element));
  using State = SoftmaxState<Element, kRows, ValueDim>;
  using QueryElement = std::conditional_t<kIsQuantized, Float16, Element>;

  TREADLE_DEVICE void operator()() const {
    const TileCoordinate coordinate = plan.scheduler[get_block_index() / plan.cluster_blocks];
    const Sequence sequence = get_checked_sequence(problem, coordinate.batch);
    if (coordinate.rows.empty()) return;
    plan.query_tile.describe(problem, selections, sequence, coordinate);
    const Span keys =
        plan.query_tile.get_key_range().split(coordinate.split * plan.cluster_blocks + get_rank(),
                                              plan.scheduler.splits * plan.cluster_blocks, kKeys);
    const auto row_count = static_cast<int>(coordinate.rows.size());
    State state;
    run_mainloop(keys, state);
    save_state(state, row_count);
    run_epilogue(keys, row_count, coordinate.split);
  }

  TREADLE_DEVICE SharedTile<Element> get_key_tile(int stage) const {
    return {plan.buffers + (get_warp_index() * plan.stages + stage) * plan.stage_bytes, Dim};
  }
  TREADLE_DEVICE SharedTile<Element> get_value_tile(int stage) const {
    return {get_key_tile(stage).offset_rows(kKeys).offset, ValueDim};
  }

  // A group of copies is committed even past the last key, so that the count of pending ones stays the same.
  TREADLE_DEVICE void load_tile(int first, int end, int stage) const {
    if (first < end) {
      const int key = first + get_lane_index();
      const KvPointers slot = get_lane_index() < kKeys && key < end
                                  ? KvTile<kKeys>::find(problem, plan.query_tile, key)
                                  : KvPointers{};
      const uint32_t bits = ballot(slot.is_visible());
      if (get_lane_index() == 0) plan.key_bits[get_warp_index() * DecodePlan::kMaxStages + stage] = bits;
      copy_rows<Dim>(get_key_tile(stage), slot.k, static_cast<int>(problem.k.get_width()));
      copy_rows<ValueDim>(get_value_tile(stage), slot.v, static_cast<int>(problem.v.get_width()));
      if constexpr (kIsQuantized) {
        const int64_t kv_head = plan.query_tile.get_header().kv_head;
        load_row_scale(get_key_tile(stage), get_lane_index(), problem.k_scales, slot, kv_head);
        load_row_scale(get_value_tile(stage), get_lane_index(), problem.v_scales, slot, kv_head);
      }
    }
    commit_copies();
  }

  // Lane i has the address of row i, or null.
  template <int Columns>
  static TREADLE_DEVICE void copy_rows(SharedTile<Element> tile, const std::byte* get_own_row, int width) {
    constexpr int kChunkElements = kChunkBytes / sizeof(Element);
    constexpr int kLanes = std::gcd(Columns / kChunkElements, 16);  // to a row
    TREADLE_UNROLL
    for (int first_row = 0; first_row < kKeys; first_row += kWarpLanes / kLanes) {
      const int row = first_row + get_lane_index() / kLanes;
      const uintptr_t from = shuffle(reinterpret_cast<uintptr_t>(get_own_row), row);
      TREADLE_UNROLL
      for (int first = 0; first < Columns; first += kLanes * kChunkElements) {
        const int column = first + get_lane_index() % kLanes * kChunkElements;
        copy_async(tile.at(row, column), std::bit_cast<const std::byte*>(from + column * tile.kSize),
                   from != 0 && column < width ? kChunkBytes : 0);
      }
    }
  }

  TREADLE_DEVICE void run_mainloop(Span keys, State& state) const {
    const int stride = plan.warps * kKeys;
    const int own_first = keys.begin + get_warp_index() * kKeys;
    plan.query_tile.load(problem.q, plan.queries);
    TREADLE_NO_UNROLL
    for (int stage = 0; stage < plan.stages; ++stage) load_tile(own_first + stage * stride, keys.end, stage);
    const WarpRows rows{plan.query_tile.get_header().sequence, &plan.query_tile.rows[0]};
    const Span common_keys = plan.query_tile.template find_common_keys<kRows>(0);
    wait_older_copies(plan.stages - 1);
    sync_block();
    const SharedTile<QueryElement> queries{plan.queries.offset, Dim};
    if constexpr (kIsQuantized) {
      convert_queries<Element>(queries, problem.q.dtype);
      sync_block();
    }
    ValueScaler<kRows> value_scaler;
    TREADLE_NO_UNROLL
    for (int first = own_first, stage = 0; first < keys.end; first += stride) {
      wait_older_copies(plan.stages - 1);
      sync_warp();
      Accumulator<kRows, kKeys> scores;
      if constexpr (kIsQuantized) {
        scores = multiply_key_codes<Dim>(queries, get_key_tile(stage));
      } else {
        multiply<Major::kK, Major::kK>(scores, queries, get_key_tile(stage), Dim);
      }
      transform_scores<Tanh::kAccurate>(problem, rows, first, scores, [](int, int, float) {});
      if (!common_keys.covers(first, kKeys) || problem.key_mask) {
        const ColumnMask<kKeys> unmasked = {
            get_own_column_bits(plan.key_bits[get_warp_index() * DecodePlan::kMaxStages + stage])};
        apply_mask(first, scores, [&](int r) { return rows[r].visible; }, &unmasked);
      }
      if (plan.score_stride != 0) {
        scores.for_each([&](int r, int c, float score) {
          plan.scores[get_lane_row(r) * plan.score_stride + first - keys.begin + get_lane_column(c)] = score;
        });
      }
      const auto factors = state.exponentiate(scores);
      if constexpr (kIsQuantized) {
        state.rescale(value_scaler.fold_scales(scores, get_value_tile(stage), factors));
        multiply_value_codes(state.out, scores, get_value_tile(stage));
      } else {
        state.rescale(factors);
        multiply(state.out, scores, get_value_tile(stage));
      }
      sync_warp();
      load_tile(first + plan.stages * stride, keys.end, stage);
      stage = stage + 1 == plan.stages ? 0 : stage + 1;
    }
    wait_copies();
    if constexpr (kIsQuantized) value_scaler.restore_unit(state.out);
  }

  TREADLE_DEVICE void save_state(State& state, int row_count) const {
    const PartialRows own = get_warp_rows(get_warp_index());
    TREADLE_UNROLL
    for (int r = 0; r < state.out.kOwnRows; ++r) {
      const OnlineSoftmaxRow softmax = state.get_row_total(r);
      if (get_lane_row(r) >= row_count) continue;
      state.scale_row(r, state.kOutputUnit);
      if constexpr (kIsQuantized) {
        store_interleaved_row(state.out, r, own.get_row(get_lane_row(r)));
      } else {
        state.out.store_floats(r, {own.get_row(get_lane_row(r))}, ValueDim);
      }
      if (get_lane_index() % kRowLanes == 0) own.get_softmax(own.get_row(get_lane_row(r))) = softmax;
    }
  }
};

}  // namespace

bool supports_decode(const AttentionProblem& problem) {
  const auto has_whole_chunks = [](const TokenView& view) {
    return has_chunked_rows(view) && view.get_width() * size_of(view.dtype) % kChunkBytes == 0;
  };
  return size_of(problem.q.dtype) == 2 && count_rows_sharing_keys(problem) <= kMaxDecodeRows &&
         !problem.bias && !problem.dropout && !problem.mask.key_range &&
         std::max(problem.q.get_width(), problem.v.get_width()) <= 256 && has_whole_chunks(problem.k) &&
         has_whole_chunks(problem.v);
}

bool decode_selects_blocks(const AttentionProblem& problem) {
  return supports_decode(problem) && DecodePlan(problem).score_stride != 0;
}

void run_decode(const AttentionProblem& problem, const Selections& selections) {
  const DecodePlan plan(problem);
  const SplitMerger merger(problem, plan.scheduler.splits);
  const auto dispatch_dims = [&]<typename Element>(Element) {
    const auto run = [&]<int Dim, int ValueDim>() {
      launch(Decode<Element, Dim, ValueDim>{{problem, selections, plan, merger.get_states()}},
             plan.scheduler.count_items() * plan.cluster_blocks, plan.warps * kWarpLanes, plan.shared_bytes,
             plan.cluster_blocks);
    };
    if (plan.dim == 64) return run.template operator()<64, 64>();
    if (plan.dim == 128) return run.template operator()<128, 128>();
    plan.dim == 192 ? run.template operator()<192, 128>() : run.template operator()<256, 256>();
  };
  problem.k_scales ? dispatch_code(problem.k.dtype, dispatch_dims)
                   : dispatch_half(problem.k.dtype, dispatch_dims);
  merger.merge(problem);
}

}  // namespace treadle::cuda
