// The backward pass of dense, sparse and compressed attention.

#include <atomic>

#include "cpu/backward_schedule.h"
#include "cpu/copies.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/query_gradients.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// The lowest row to which an item, and all its dQ predecessors, have added their dQ.
class alignas(kCacheLine) Progress {
 public:
  static constexpr int64_t kFinished = -1;

  void publish_row(int64_t row) {
    row_.store(row, std::memory_order_release);
    row_.notify_all();
  }
  void wait_for_row(int64_t row) const {
    for (int64_t current = row_.load(std::memory_order_acquire); current > row;
         current = row_.load(std::memory_order_acquire)) {
      row_.wait(current);
    }
  }

 private:
  std::atomic<int64_t> row_ = std::numeric_limits<int64_t>::max();
};

// The state that the items of one call share.
struct BackwardPass {
  const AttentionProblem& problem;
  const GradientViews& gradients;
  const BackwardSchedule& schedule;
  QueryGradients& queries;
  const ComputeTraits& compute;
  std::vector<BlockToQueryIndex> block_queries{};  // by sequence and KV head

  std::vector<Progress> progress{schedule.items.size()};
  int64_t key_floats = pad_to_vectors(problem.k.get_width()) + pad_to_vectors(problem.v.get_width());
  // The dK and dV summed over the finished parts.
  SharedFloats key_sums = allocate_floats(schedule.shared_keys * key_floats);

  void wait_for_row(int64_t item, int64_t row) const {
    if (item != BackwardItem::kNone) progress[item].wait_for_row(row);
  }
};

// Runs one work item: it packs its KV tiles once, and iterates over the query tiles from last to first.
class BackwardMainloop {
 public:
  BackwardMainloop(BackwardPass& pass, int64_t index)
      : pass_(pass),
        problem_(pass.problem),
        item_(pass.schedule.items[index]),
        progress_(pass.progress[index]),
        sequence_(item_.plan->sequence),
        tile_gradients_(problem_, sequence_, pass.queries.get_dbias_sums(), scratch_),
        k_stride_(pad_to_vectors(problem_.k.get_width())),
        v_stride_(pad_to_vectors(problem_.v.get_width())),
        dk_(scratch_.allocate(item_.keys.size() * pass.key_floats)),
        dv_(dk_ + item_.keys.size() * k_stride_),
        dq_(scratch_.allocate(kQueryTileRows * k_stride_)),
        query_buffer_(scratch_.allocate(2 * count_packed_floats(kQueryTileRows, k_stride_) +
                                        2 * count_packed_floats(kQueryTileRows, v_stride_))) {
    if (!problem_.block_indices) return;
    selecting_rows_ =
        pass.block_queries[sequence_.batch * problem_.get_kv_head_count() + item_.kv_head].get_rows(
            item_.keys.begin / problem_.block_size);
    selecting_rows_ = {std::ranges::lower_bound(selecting_rows_, item_.rows.begin),
                       std::ranges::lower_bound(selecting_rows_, item_.rows.end)};
  }

  void run() {
    pack_tiles();
    remaining_query_tiles_ =
        problem_.block_indices
            ? Interval{0, ceil_div(std::ssize(selecting_rows_) * problem_.get_group_size(), kQueryTileRows)}
            : item_.query_tiles;
    std::array<PackedQueryTile, 2> query_tiles;
    PackedQueryTile* rows = query_tiles.data();
    PackedQueryTile* next = &query_tiles[1];
    for (bool has_query_tile = tile_count_ > 0 && find_next_query_tile(rows->query_tile); has_query_tile;
         std::swap(rows, next)) {
      has_query_tile = find_next_query_tile(next->query_tile);
      pack_query_tile(*rows);
      process_query_tile(*rows, has_query_tile ? &next->query_tile : nullptr);
    }
    merge_parts();
    if (!item_.is_last_part) return;
    store_key_gradients(dk_, k_stride_, problem_.scale, pass_.gradients.dk);
    store_key_gradients(dv_, v_stride_, 1, pass_.gradients.dv);
  }

 private:
  int64_t get_first_head() const { return item_.kv_head * problem_.get_heads_per_kv(); }
  int64_t get_lane_row(const QueryTile& query_tile, int64_t lane) const {
    return query_tile.query[lane] * problem_.get_heads_per_kv() + query_tile.head[lane] - get_first_head();
  }

  void pack_tiles() {
    fill(dk_, item_.keys.size() * pass_.key_floats, 0);
    visible_keys_ = item_.keys.intersect(item_.plan->visible.get_key_range());
    if (problem_.block_indices) {
      const int64_t last_query =
          selecting_rows_.empty() ? 0 : selecting_rows_.back() / problem_.get_heads_per_kv();
      visible_keys_ = selecting_rows_.empty()
                          ? Interval{}
                          : visible_keys_.intersect(problem_.mask.get_key_range(sequence_, last_query));
    }
    for (int64_t index = 0; index < ceil_div(visible_keys_.size(), kTileKeys); ++index) {
      const Interval keys = visible_keys_.get_tile(index, kTileKeys);
      if (item_.plan->visible.contains_any(keys)) pack_tile(tiles_[tile_count_++], keys);
    }
  }

  void pack_tile(PackedKvTile& packed, Interval keys) {
    packed.kv_tile.locate(problem_, sequence_, item_.plan->visible, keys);
    const RowSet k_rows = packed.kv_tile.get_k_rows(problem_, item_.kv_head);
    const RowSet v_rows = packed.kv_tile.get_v_rows(problem_, item_.kv_head);
    const auto buffer = [&](const RowSet& rows) {
      return scratch_.allocate(count_packed_floats(rows.count, rows.width));
    };
    packed.key_rows = OperandRows(k_rows);
    packed.keys = pack_a_copy(k_rows, pass_.compute, buffer(k_rows));
    packed.values = pack_a_copy(v_rows, pass_.compute, buffer(v_rows));
    packed.keys_as_b = pack_b_rows(k_rows, pass_.compute, buffer(k_rows));
    packed.dk = dk_ + (keys.begin - item_.keys.begin) * k_stride_;
    packed.dv = dv_ + (keys.begin - item_.keys.begin) * v_stride_;
  }

  // Fills `query_tile` with the last remaining one that attends to the item's keys, or returns false.
  bool find_next_query_tile(QueryTile& query_tile) {
    while (!remaining_query_tiles_.empty()) {
      const int64_t index = --remaining_query_tiles_.end;
      query_tile.rows = 0;
      if (problem_.block_indices) {
        add_selecting_rows(query_tile, index);
      } else if (!item_.plan->query_tile_keys[index].intersect(visible_keys_).empty()) {
        query_tile.add_rows(Interval{0, item_.plan->rows}.get_tile(index, kQueryTileRows),
                            {get_first_head(), get_first_head() + problem_.get_heads_per_kv()},
                            [&](int64_t query) { return problem_.mask.get_key_range(sequence_, query); });
      }
      if (query_tile.rows == 0) continue;
      query_tile.pad_lanes(pad_to_vectors(query_tile.rows));
      return true;
    }
    return false;
  }

  void add_selecting_rows(QueryTile& query_tile, int64_t tile_index) const {
    const int64_t size = problem_.get_group_size();
    const Interval positions =
        Interval{0, std::ssize(selecting_rows_) * size}.get_tile(tile_index, kQueryTileRows);
    for (int64_t index = positions.begin / size; index * size < positions.end; ++index) {
      const Interval run = positions.intersect({index * size, (index + 1) * size});
      const int64_t query = selecting_rows_[index] / problem_.get_heads_per_kv();
      const int64_t shift =
          get_first_head() + selecting_rows_[index] % problem_.get_heads_per_kv() - index * size;
      query_tile.add_query(query, {run.begin + shift, run.end + shift},
                           problem_.mask.get_key_range(sequence_, query));
    }
  }

  void pack_query_tile(PackedQueryTile& rows) const {
    const QueryTile& query_tile = rows.query_tile;
    float* buffer = query_buffer_;
    const auto pack = [&](const RowSet& set, PackedB& transposed, PackedB& packed) {
      const int64_t floats = count_packed_floats(kQueryTileRows, set.width);
      packed = pack_b_rows(set, pass_.compute, buffer);
      transposed = pack_b_transposed(set, pass_.compute, query_tile.lanes, buffer + floats);
      buffer += 2 * floats;
    };
    rows.queries = OperandRows(query_tile.get_rows(problem_.q, sequence_, rows.query_offsets));
    rows.dout = OperandRows(query_tile.get_rows(pass_.gradients.dout, sequence_, rows.dout_offsets));
    pack(rows.queries.get_rows(), rows.queries_transposed, rows.packed_queries);
    pack(rows.dout.get_rows(), rows.dout_transposed, rows.packed_dout);
    for (int64_t lane = 0; lane < query_tile.lanes; ++lane) {
      const SoftmaxBackwardStats stats = lane < query_tile.rows
                                             ? pass_.queries.get_stats(get_row_index(query_tile, lane))
                                             : SoftmaxBackwardStats{};
      rows.p_dot_dp[lane] = 0;
      rows.shift[lane] = stats.shift;
      rows.inverse_sum[lane] = stats.inverse_sum;
      rows.delta[lane] = stats.delta;
    }
  }

  int64_t get_row_index(const QueryTile& query_tile, int64_t lane) const {
    return item_.plan->get_row_index(item_.kv_head, get_lane_row(query_tile, lane));
  }

  void process_query_tile(PackedQueryTile& rows, const QueryTile* next) {
    const QueryTile& query_tile = rows.query_tile;
    std::array<PerLane<int64_t>, 3> offsets;
    for (int64_t row = 0; row < query_tile.rows; ++row)
      offsets[2][row] = get_row_index(query_tile, row) * k_stride_ * kWordBytes;
    RowSet sums = RowSet::from_floats(pass_.queries.get_dq_sums(0), query_tile.rows, k_stride_, 0);
    sums.offsets = offsets[2].data();
    std::array<RowSet, 3> prefetch{RowSet{}, RowSet{}, sums};
    if (next != nullptr) {
      prefetch[0] = next->get_rows(problem_.q, sequence_, offsets[0]);
      prefetch[1] = next->get_rows(pass_.gradients.dout, sequence_, offsets[1]);
    }
    bool has_dq = false;
    for (const PackedKvTile& kv_tile : std::span(tiles_.data(), tile_count_)) {
      has_dq |= tile_gradients_.add_gradients(
          rows, kv_tile,
          has_dq ? Accumulator::accumulate(dq_, k_stride_) : Accumulator::overwrite(dq_, k_stride_),
          prefetch);
      if (has_dq) prefetch = {};
    }
    if (!has_dq) return;
    pass_.wait_for_row(item_.dq_predecessor, get_lane_row(query_tile, 0));
    for (int64_t row = 0; row < query_tile.rows; ++row) {
      pass_.queries.get_stats(get_row_index(query_tile, row)).exact_delta += rows.p_dot_dp[row];
      auto* sum = reinterpret_cast<float*>(sums.get_address(row));
      for (int64_t i = 0; i < k_stride_; i += kLanes)
        store(sum + i, load(sum + i) + load(dq_ + row * k_stride_ + i));
    }
    progress_.publish_row(get_lane_row(query_tile, 0));
  }

  // Adds the dK and dV of the previous parts, and publishes the sum unless this part is the last.
  void merge_parts() const {
    const bool is_first = item_.previous_part == BackwardItem::kNone;
    if (is_first && item_.is_last_part) return;
    const int64_t floats = item_.keys.size() * pass_.key_floats;
    float* shared = pass_.key_sums.get() +
                    item_.plan->get_shared_key_index(item_.kv_head, item_.keys.begin) * pass_.key_floats;
    pass_.wait_for_row(item_.previous_part, Progress::kFinished);
    float* to = item_.is_last_part ? dk_ : shared;
    for (int64_t i = 0; i < floats; i += kLanes)
      store(to + i, is_first ? load(dk_ + i) : load(shared + i) + load(dk_ + i));
  }

  void store_key_gradients(const float* sums, int64_t stride, float scale, const TokenView& view) const {
    for (int64_t key = item_.keys.begin; key < item_.keys.end; ++key, sums += stride) {
      const Row row = view.get_row(sequence_.batch, sequence_.keys.start + key, item_.kv_head);
      if (item_.plan->visible.contains(key)) {
        store_row(sums, view.get_width(), scale, row);
      } else {
        cpu::fill(row, view.get_width(), 0);
      }
    }
  }

  const BackwardPass& pass_;
  const AttentionProblem& problem_;
  const BackwardItem& item_;
  Progress& progress_;
  const Sequence& sequence_;
  Scratch scratch_;
  TileGradients tile_gradients_;
  int64_t k_stride_;
  int64_t v_stride_;
  float* dk_;
  float* dv_;
  float* dq_;
  float* query_buffer_;
  std::span<const int64_t> selecting_rows_;
  Interval visible_keys_;
  std::array<PackedKvTile, BackwardSchedule::kMaxItemTiles> tiles_;
  size_t tile_count_ = 0;
  Interval remaining_query_tiles_;  // indices
};

void run_item(BackwardPass& pass, int64_t index) {
  const BackwardItem& item = pass.schedule.items[index];
  const auto finish = [&] {
    pass.wait_for_row(item.dq_predecessor, Progress::kFinished);
    pass.progress[index].publish_row(Progress::kFinished);
  };
  pass.wait_for_row(item.dbias_predecessor, Progress::kFinished);
  try {
    BackwardMainloop(pass, index).run();
  } catch (...) {
    finish();  // otherwise dependent items would deadlock
    throw;
  }
  finish();
}

// Compressed attention also stores unused entries that no length tensor describes.
void clear_unused_keys(const AttentionProblem& problem, const TokenView& gradient) {
  fill_padding(gradient, problem.keys, 0);
  for (int64_t batch = 0; problem.compression && batch < problem.keys.count; ++batch) {
    const Extent keys = problem.get_sequence(batch).keys;
    cpu::fill(gradient, batch, {keys.start + keys.length, keys.start + keys.capacity}, 0);
  }
}

void compute_gradients(const AttentionProblem& problem, const GradientViews& gradients,
                       const ComputeTraits& preferred) {
  const BackwardSchedule schedule(problem, gradients.dbias);
  QueryGradients queries(problem, gradients, schedule);
  BackwardPass pass{problem, gradients, schedule, queries, preferred.select_exact(problem.q.dtype)};
  const int64_t work = estimate_equivalent_bytes(schedule.multiply_adds);
  if (problem.block_indices) {
    pass.block_queries.resize(schedule.plans.size() * problem.get_kv_head_count());
    parallel_for(std::ssize(pass.block_queries), work, [&](int64_t index) {
      pass.block_queries[index] = {problem, schedule.plans[index / problem.get_kv_head_count()].sequence,
                                   index % problem.get_kv_head_count()};
    });
  }
  parallel_for(std::ssize(schedule.items), work, [&](int64_t index) { run_item(pass, index); });
  queries.store();
  clear_unused_keys(problem, gradients.dk);
  clear_unused_keys(problem, gradients.dv);
}

}  // namespace

void attention_backward(const AttentionProblem& problem, const GradientViews& gradients,
                        const ComputeTraits& preferred) {
  if (!problem.lacks_residual()) return compute_gradients(problem, gradients, preferred);
  const auto [batch, tokens, heads, dim] = problem.out.shape;
  const SharedFloats memory = allocate_floats(ceil_div(batch * tokens * heads * dim, 2));
  AttentionProblem completed = problem;
  completed.residual = TokenView(Tensor(memory.get(), problem.out.dtype, {batch, tokens, heads, dim}));
  attention(problem.make_residual_problem(completed.residual), preferred);
  compute_gradients(completed, gradients, preferred);
}

}  // namespace treadle::cpu::TREADLE_ISA
