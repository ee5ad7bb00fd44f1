// The forward pass of dense, sparse and compressed attention.

#include <atomic>

#include "cpu/copies.h"
#include "cpu/forward_schedule.h"
#include "cpu/kernels/decode_mainloop.h"
#include "cpu/kernels/kernels.h"
#include "cpu/threads.h"
#include "cpu/tile/softmax.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The layout, in floats, of one split's results: per query tile, a SoftmaxState and then a ProbabilityBuffer.
struct ResultLayout {
  int64_t tiles_per_group;
  int64_t state_floats;
  int64_t tile_floats;
  int64_t floats;

  ResultLayout(const AttentionProblem& problem, const ForwardItem& item) {
    const int64_t rows = std::min({item.plan->rows, item.plan->item_rows, kQueryTileRows});
    tiles_per_group = ceil_div(item.rows.size(), kQueryTileRows);
    state_floats = SoftmaxState::count_floats(rows, problem.v.get_width());
    tile_floats =
        state_floats +
        (problem.compression ? ProbabilityBuffer::count_floats(item.plan->split_keys, count_lanes(rows)) : 0);
    floats = item.groups.size() * tiles_per_group * tile_floats;
  }
};

// The partial results of items that split the keys of the same rows. The item that finishes last merges them
// all, in the order of the splits.
class SplitResults {
 public:
  SplitResults(const AttentionProblem& problem, const ForwardSchedule& schedule)
      : offsets_(schedule.count_split_items()), finished_(schedule.count_split_items()) {
    int64_t floats = 0;
    for (int64_t index = 0; index < schedule.count_split_items(); ++index) {
      offsets_[index] = floats;
      const ForwardItem item = schedule[index];
      floats += item.splits.size() * ResultLayout(problem, item).floats;
    }
    if (floats > 0) memory_ = allocate_floats(floats);
  }

  float* get_results(int64_t index) const { return memory_.get() + offsets_[index]; }
  // Returns whether `item` is the last of its rows to finish.
  bool mark_finished(const ForwardItem& item) {
    return ++finished_[item.first_split_item] == item.plan->count_items_per_block();
  }

 private:
  std::vector<int64_t> offsets_;
  std::vector<std::atomic<int64_t>> finished_;
  SharedFloats memory_;
};

// Runs one work item: its query tiles against its KV tiles.
class ForwardMainloop {
 public:
  ForwardMainloop(const AttentionProblem& problem, const ForwardItem& item, const QuantizedKv* quantized,
                  ForwardComputeTypes compute_types)
      : problem_(problem),
        item_(item),
        sequence_(item.plan->sequence),
        compute_types_(compute_types),
        layout_(problem, item),
        operands_(problem, *item.plan, quantized, compute_types, scratch_),
        scorer_(problem, sequence_, scratch_),
        scores_(scratch_.allocate(ScoreTile::kFloats)),
        rounds_probabilities_(item.plan->is_gemv()
                                  ? compute_types.int8_gemv != nullptr
                                  : !is_fallback(compute_types.values) || operands_.is_quantized()) {
    if (problem.block_indices) {
      selected_ = SelectedKeys::from_indices(problem, sequence_, item.rows.begin / problem.get_group_size(),
                                             item.groups.begin,
                                             scratch_.allocate<int64_t>(problem.block_indices.get_width()));
    }
  }

  // `results` has room for every split of these rows, or is null if this item has all of them.
  void run(float* results) {
    initialize_query_tiles(results != nullptr ? results
                                              : scratch_.allocate(item_.plan->splits * layout_.floats));
    run_mainloop();
  }

  // Computes and writes only the query tiles with these ascending indices, over all their keys.
  void recompute_tiles(std::span<const int64_t> query_tiles) {
    buffers_probabilities_ = false;
    initialize_query_tiles(scratch_.allocate(layout_.floats));
    for (QueryTileWork& work : query_tiles_) {
      if (!std::ranges::binary_search(query_tiles, &work - query_tiles_.data()))
        work.query_tile.key_range = {};
    }
    run_mainloop();
    for (const int64_t index : query_tiles) query_tiles_[index].state.write_output(problem_, sequence_);
  }

  // Merges all splits into split 0. Every item of these rows must have finished.
  void merge_splits() {
    select_split(0);
    for (QueryTileWork& work : query_tiles_) {
      float* memory = results_ + (&work - query_tiles_.data()) * layout_.tile_floats;
      for (int64_t split = 1; split < item_.plan->splits; ++split) {
        work.state.merge({work.query_tile, problem_.v.get_width(), memory + split * layout_.floats});
      }
    }
  }

  // Returns the indices of the query tiles whose error estimate exceeds the tolerance.
  std::vector<int64_t> write_outputs() {
    std::vector<int64_t> fallback_tiles;
    for (QueryTileWork& work : query_tiles_) {
      work.state.write_output(problem_, sequence_);
      if (rounds_probabilities_ && work.state.exceeds_error_tolerance(!operands_.is_quantized()))
        fallback_tiles.push_back(&work - query_tiles_.data());
    }
    if (problem_.compression && problem_.compression->block_indices) {
      BlockSelector selector(problem_, *problem_.compression, sequence_, item_.plan->keys.end, scratch_);
      for (const QueryTileWork& work : query_tiles_)
        selector.add_query_tile(work.query_tile, work.state, work.probability_buffer);
    }
    return fallback_tiles;
  }

 private:
  // Points each query tile's state at the results of `split`.
  void select_split(int64_t split) {
    split_ = split;
    float* memory = results_ + split * layout_.floats;
    for (QueryTileWork& work : query_tiles_) {
      work.state = {work.query_tile, problem_.v.get_width(), memory};
      work.probability_buffer = {memory + layout_.state_floats, work.query_tile.lanes,
                                 item_.plan->keys.begin + split * item_.plan->split_keys,
                                 item_.plan->split_keys, layout_.floats};
      memory += layout_.tile_floats;
    }
  }

  void initialize_query_tiles(float* results) {
    const int64_t count = item_.groups.size() * layout_.tiles_per_group;
    query_tiles_ = {scratch_.allocate<QueryTileWork>(count), static_cast<size_t>(count)};
    for (int64_t index = 0; index < count; ++index) {
      QueryTileWork& work = *new (&query_tiles_[index]) QueryTileWork;
      if (index < layout_.tiles_per_group) {
        fill_query_tile(work.query_tile, item_.groups.begin, item_.rows.get_tile(index, kQueryTileRows));
      } else {  // every group has the same queries
        work.query_tile = query_tiles_[index - layout_.tiles_per_group].query_tile;
        work.query_tile.shift_heads(problem_.get_group_size());
      }
      keys_ = keys_.extend_to(work.query_tile.key_range);
    }
    results_ = results;
    for (int64_t split = item_.splits.end - 1; split >= item_.splits.begin; --split) {
      select_split(split);
      for (QueryTileWork& work : query_tiles_) work.state.initialize(split == 0 ? problem_.sinks : View<1>{});
    }
  }

  void fill_query_tile(QueryTile& query_tile, int64_t group, Interval rows) const {
    const int64_t size = problem_.get_group_size();
    query_tile.add_rows(rows, {group * size, (group + 1) * size}, [&](int64_t query) {
      return problem_.block_indices ? Interval{0, selected_.count}
                                    : problem_.mask.get_key_range(sequence_, query);
    });
    // A GEMM needs full vectors of lanes, even for the few rows of a last query tile.
    query_tile.pad_lanes(item_.plan->is_gemv() ? count_lanes(query_tile.rows)
                                               : pad_to_vectors(query_tile.rows));
  }

  void run_mainloop() {
    std::optional<DecodeMainloop> decode;
    if (item_.plan->is_gemv())
      decode.emplace(problem_, item_, query_tiles_, layout_.tile_floats, compute_types_,
                     buffers_probabilities_, scratch_);
    KvTileIterator kv_tiles(problem_, item_, selected_, keys_);
    for (const KvTileWork& kv_work : kv_tiles) {
      if (kv_work.split != split_) select_split(kv_work.split);
      if (decode) {
        decode->process_kv_tile(kv_work);
      } else {
        for (int64_t group = kv_work.groups.begin; group < kv_work.groups.end; ++group)
          process_kv_tile(kv_work, group);
      }
    }
  }

  // Returns the rows to prefetch during Q @ K and during P @ V. Several query tiles divide the next KV tile
  // among them. A single one finishes too quickly for that, and prefetches only the next GEMM's operand.
  std::array<RowSet, 2> get_prefetch_rows(const KvTileWork& kv_work, int64_t group) {
    ForwardOperands::KvRows rows;
    if (group + 1 < kv_work.groups.end) {
      rows = operands_.get_prefetch_rows(kv_work.kv_tile, kv_work.get_kv_head(group + 1));
    } else if (kv_work.next != nullptr) {
      rows = operands_.get_prefetch_rows(kv_work.next->kv_tile, kv_work.next->kv_head);
    }
    if (layout_.tiles_per_group > 1 || operands_.is_quantized()) return {rows.keys, rows.values};
    return {kv_work.kv_tile.get_v_rows(problem_, kv_work.get_kv_head(group)), rows.keys};
  }

  RowSet get_unpacked_queries(const QueryTileWork* work, PerLane<int64_t>& offsets) const {
    if (work == query_tiles_.data() + query_tiles_.size() || work->queries.exact || work->queries.quantized)
      return {};
    return work->query_tile.get_rows(problem_.q, sequence_, offsets);
  }

  // Returns the query tile's rows of `out` if `kv_tile` is its last, and otherwise no rows.
  RowSet get_final_output_rows(const QueryTile& query_tile, const KvTile& kv_tile,
                               PerLane<int64_t>& offsets) const {
    return query_tile.key_range.end <= kv_tile.get_keys().end
               ? query_tile.get_rows(problem_.out, sequence_, offsets)
               : RowSet{};
  }

  // Packs a KV tile once for all query tiles of `group`.
  void process_kv_tile(const KvTileWork& kv_work, int64_t group) {
    const std::array<RowSet, 2> next = get_prefetch_rows(kv_work, group);
    const KvTile& kv_tile = kv_work.kv_tile;
    const auto query_tiles =
        query_tiles_.subspan((group - item_.groups.begin) * layout_.tiles_per_group, layout_.tiles_per_group);
    operands_.select_kv_tile(kv_tile, kv_work.get_kv_head(group), std::ssize(query_tiles));
    for (QueryTileWork& work : query_tiles) {
      const Interval rows = kv_tile.get_rows_of_keys(work.query_tile.key_range);
      if (rows.empty()) continue;
      const auto get_prefetch_slice = [&](const RowSet& set) {
        return set.slice(Interval{0, set.count}.get_tile(&work - query_tiles.data(),
                                                         ceil_div(set.count, std::ssize(query_tiles))));
      };
      std::array<PerLane<int64_t>, 2> offsets;
      const std::array prefetch = {get_prefetch_slice(next[0]), get_unpacked_queries(&work + 1, offsets[0]),
                                   get_prefetch_slice(next[1]),
                                   get_final_output_rows(work.query_tile, kv_tile, offsets[1])};
      process_query_tile(work, kv_tile, rows, prefetch);
    }
  }

  // `rows` index `kv_tile`. Each of the two GEMMs prefetches half of `prefetch`.
  void process_query_tile(QueryTileWork& work, const KvTile& kv_tile, Interval rows, PrefetchList prefetch) {
    const Interval tile_keys = kv_tile.get_keys_of_rows(rows);
    const ScoreTile scores{
        work.query_tile, tile_keys,
        buffers_probabilities_ ? work.probability_buffer.get_tile(tile_keys.begin) : scores_};
    if (!scorer_.load_bias(scores)) return;
    const auto [keys, queries] = operands_.get_score_operands(work.query_tile, work.queries, rows);
    scorer_.compute_scores(scores, queries, keys, prefetch.first(2));
    scorer_.apply_modifiers(scores);
    apply_mask(scores, kv_tile);
    update_softmax(work, scores, kv_tile, rows, prefetch.last(2));
  }

  // Updates the softmax state with `scores`, and adds P @ V to its output.
  void update_softmax(QueryTileWork& work, const ScoreTile& scores, const KvTile& kv_tile, Interval rows,
                      PrefetchList prefetch) {
    const bool isolates_nonfinite = scorer_.has_masked_pairs(scores, kv_tile, compute_types_.values) &&
                                    operands_.has_nonfinite_values(rows);
    work.state.update(scores,
                      isolates_nonfinite ? operands_.pack_finite_values(rows) : operands_.get_values(rows),
                      {problem_.dropout, sequence_, work.query_tile}, scores_, prefetch);
    if (isolates_nonfinite)
      work.state.add_nonfinite_values(operands_.get_value_rows(rows), scorer_.build_mask(scores, kv_tile));
    if (buffers_probabilities_)
      std::copy_n(work.state.get_max(), work.query_tile.get_line_width(),
                  work.probability_buffer.get_max(scores.keys.begin));
  }

  const AttentionProblem& problem_;
  const ForwardItem& item_;
  const Sequence& sequence_;
  ForwardComputeTypes compute_types_;
  ResultLayout layout_;
  Scratch scratch_;
  ForwardOperands operands_;
  Scorer scorer_;
  float* scores_;
  bool rounds_probabilities_;
  bool buffers_probabilities_ = problem_.compression.has_value();

  SelectedKeys selected_;
  std::span<QueryTileWork> query_tiles_;
  Interval keys_;  // bounds the key ranges of the query tiles
  float* results_ = nullptr;
  int64_t split_ = 0;
};

void fill_padding_rows(const AttentionProblem& problem) {
  fill_padding(problem.out, problem.queries, 0);
  fill_padding(problem.residual, problem.queries, 0);
  fill_padding(problem.lse, problem.queries, -kInfinity);
  fill_padding(problem.stats, problem.queries, -kInfinity);
  if (!problem.compression) return;
  fill_padding(problem.compression->block_indices, problem.queries, -1);
  fill_padding(problem.compression->scores, problem.queries, 0);
}

// The rounding error of an fp16 or fp32 output is too small to cover that of quantized queries and weights.
const Int8GemvKernels* select_int8_gemv(const AttentionProblem& problem, const ComputeTraits& preferred) {
  const bool is_supported = problem.k.dtype == DType::kInt8 && problem.q.dtype == DType::kBFloat16;
  return is_supported && preferred.is_quantized() ? preferred.quantizer->int8_gemv : nullptr;
}

}  // namespace

void attention(const AttentionProblem& problem, const ComputeTraits& preferred) {
  const ForwardSchedule schedule(problem, get_max_threads());
  SplitResults splits(problem, schedule);
  const QuantizedKv quantized(problem, schedule, preferred);
  fill_padding_rows(problem);
  const ComputeTraits& compute = preferred.select_exact(problem.k.dtype);
  const auto run_item = [&](const ForwardItem& item) {
    const bool is_split = item.plan->count_items_per_block() > 1;
    ForwardMainloop mainloop(
        problem, item, &quantized,
        {.scores = compute, .values = compute, .int8_gemv = select_int8_gemv(problem, preferred)});
    mainloop.run(is_split ? splits.get_results(item.first_split_item) : nullptr);
    if (is_split && !splits.mark_finished(item)) return std::vector<int64_t>{};
    mainloop.merge_splits();
    return mainloop.write_outputs();
  };
  const int64_t bytes = estimate_equivalent_bytes(schedule.count_multiply_adds());
  parallel_for(schedule.size(), bytes, [&](int64_t index) {
    ForwardItem item = schedule[index];
    const std::vector<int64_t> fallback_tiles = run_item(item);
    if (fallback_tiles.empty()) return;
    item.keys = item.plan->keys;
    item.splits = {0, 1};
    // The scores keep the compute type in which the backward pass recomputes them.
    ForwardMainloop(problem, item, nullptr, {.scores = compute, .values = get_fallback_compute()})
        .recompute_tiles(fallback_tiles);
  });
}

}  // namespace treadle::cpu::TREADLE_ISA
