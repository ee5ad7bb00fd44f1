// The key-major kernel of the general backward pass. A block keeps a KV tile and iterates over the query rows
// to which it is visible. For sparse attention it finds them in an inverted index, which has a bit for each
// KV tile and query.
//
// A KV tile's queries may be partitioned into chunks, which add to fp32 sums in the order of their items.

#include "cuda/kernels/general_backward.h"

namespace treadle::cuda {
namespace {

constexpr int kSparseChunkQueries = 2048;

// For the queries from `queries.begin` on within each sequence: [KV tile][list][word].
struct BlockToQueryIndex {
  uint32_t* bits = nullptr;
  Span queries;
  int lists = 1;

  TREADLE_DEVICE uint32_t* get_words(int64_t kv_tile, int64_t group) const {
    return bits + (kv_tile * lists + (lists == 1 ? 0 : group)) * ((queries.end - queries.begin) / 32);
  }
};

// A warp for each list of each query.
struct BuildIndex {
  static constexpr int kMaxThreads = kWarpLanes;

  AttentionProblem problem;
  Selections selections;
  VarlenTileIndex tokens, kv_tiles;
  BlockToQueryIndex index;

  TREADLE_DEVICE void operator()() const {
    const VarlenTile token = tokens[get_block_index() / index.lists];
    const auto query = static_cast<int>(token.rows.begin);
    if (token.rows.empty() || !index.queries.contains(query)) return;
    const Sequence sequence = get_checked_sequence(problem, token.batch);
    const int list = get_block_index() % index.lists;
    const int32_t* selection = get_selection(selections, sequence, query, list);
    const Interval visible = problem.mask.get_key_range(sequence, query);
    for (int i = get_lane_index(); i * problem.block_size < selection[0]; i += kWarpLanes) {
      const Interval keys = visible.get_tile(selection[1 + i], problem.block_size);
      for (int64_t tile = keys.begin / kv_tiles.rows; tile * kv_tiles.rows < keys.end; ++tile) {
        uint32_t* words = index.get_words(kv_tiles.get_first_tile(token.batch, sequence.keys) + tile, list);
        atomic_or(words + (query - index.queries.begin) / 32, 1U << query % 32);
      }
    }
  }
};

template <typename Element>
struct KeyGradients {
  using Tiles = ScoreGradients<Element>;
  static constexpr int kMaxThreads = 256;
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr int kWarpPanels = 2;
  using ColumnPanels = std::array<typename Tiles::ColumnPanel, kWarpPanels>;

  BackwardArguments arguments;
  VarlenTileIndex kv_tiles;
  BlockToQueryIndex index;
  TokenView dk_sums, dv_sums;  // absent if blocks write the results
  int64_t tile_count;          // KV tiles times KV heads
  int chunk_count;
  int first_panel;
  int* counters;  // with several chunks: the next item, then for each tile the chunks that have added
  Tiles tiles;
  SharedArray<int> listed_queries;      // the count, then the queries
  SharedArray<uint32_t> selected_keys;  // for each row

  TREADLE_DEVICE void operator()() const {
    for_each_item(tile_count * chunk_count, arguments.only_if, [&](uint32_t item) {
      if (counters != nullptr) {  // so that a block waits only for blocks that have started
        if (get_thread_index() == 0) listed_queries[0] = atomic_add(counters, 1);
        sync_block();
        item = listed_queries[0];
        sync_block();
      }
      run(item % static_cast<uint32_t>(tile_count), item / static_cast<uint32_t>(tile_count));
    });
  }

  TREADLE_DEVICE void run(uint32_t tile_index, int chunk) const {
    const AttentionProblem& problem = arguments.problem;
    const auto kv_heads = static_cast<uint32_t>(problem.get_kv_head_count());
    const VarlenTile tile = kv_tiles[tile_index / kv_heads];
    if (tile.rows.empty()) return;
    const QueryTile& query_tile = tiles.scorer.query_tile;
    if (get_thread_index() == 0)
      query_tile.heads[0] = {get_checked_sequence(problem, tile.batch), tile_index % kv_heads};
    sync_block();
    const Span keys =
        Span::from_interval(tile.rows.intersect({0, query_tile.get_header().sequence.keys.length}));
    ColumnPanels panels;
    const bool has_work = keys.end != 0 && accumulate(keys, tile_index / kv_heads, chunk, panels);
    if (counters != nullptr) {
      if (get_warp_index() == 0)
        wait_for_flag(counters + 1 + tile_index, [&](int added) { return added == chunk; });
      sync_block();
    }
    if (has_work || !dk_sums) write_panels(Span::from_interval(tile.rows), panels);
    if (counters == nullptr) return;
    fence();
    sync_block();
    if (get_thread_index() == 0) store_release(counters + 1 + tile_index, chunk + 1);
  }

  // Returns whether a key may be visible to any query.
  TREADLE_DEVICE bool accumulate(Span keys, int64_t kv_tile, int chunk, ColumnPanels& panels) const {
    const AttentionProblem& problem = arguments.problem;
    const QueryTileHeader& header = tiles.scorer.query_tile.get_header();
    const KvTile<kKeys> key_tile{tiles.scorer.tables, keys.begin};
    const auto size = static_cast<int>(problem.get_group_size());
    const auto groups = static_cast<int>(problem.get_heads_per_kv()) / size;
    bool is_loaded = false;
    for (int group = header.kv_head * groups; group < (header.kv_head + 1) * groups; ++group) {
      const Span queries =
          index.bits != nullptr
              ? list_queries(index.get_words(kv_tile, group), chunk)
              : Span::from_interval(problem.mask.get_query_range(header.sequence, keys.to_interval()))
                    .split(chunk, chunk_count, 1);
      if (queries.end != 0 && !std::exchange(is_loaded, true)) {
        if (get_thread_index() < kKeys)
          key_tile.slots[get_thread_index()] =
              keys.begin + get_thread_index() < keys.end
                  ? key_tile.find(problem, tiles.scorer.query_tile, keys.begin + get_thread_index())
                  : KvPointers{};
        sync_block();
        tiles.load_keys(key_tile);
      }
      for (int query = queries.begin, head = 0; query < queries.end;) {
        if (sync_block_any(describe_row(keys, group, query, head, queries.end))) add_rows(key_tile, panels);
        head += tiles.scorer.query_tile.row_count;
        query += head / size;
        head %= size;
      }
    }
    wait_copies();
    return is_loaded;
  }

  // Returns indices into listed_queries.
  TREADLE_DEVICE Span list_queries(const uint32_t* words, int chunk) const {
    sync_block();
    int count = 0;
    for (int first = 0; get_warp_index() == 0 && first < kSparseChunkQueries; first += 32 * kWarpLanes) {
      const int own_first = chunk * kSparseChunkQueries + first + 32 * get_lane_index();
      count += list_bits(own_first < index.queries.end - index.queries.begin ? words[own_first / 32] : 0,
                         index.queries.begin + own_first, &listed_queries[1 + count]);
    }
    if (get_thread_index() == 0) listed_queries[0] = count;
    sync_block();
    return Span::from_interval({1, 1 + listed_queries[0]});
  }

  // Describes this thread's row of the query tile that begins at `head` of `query`, and returns whether one
  // of the keys is visible to it. If not, it is left out and never read.
  TREADLE_DEVICE bool describe_row(Span keys, int group, int query, int head, int end) const {
    const AttentionProblem& problem = arguments.problem;
    const QueryTile& query_tile = tiles.scorer.query_tile;
    if (get_thread_index() >= query_tile.row_count) return false;
    const Sequence& sequence = query_tile.get_header().sequence;
    const auto size = static_cast<int>(problem.get_group_size());
    query += (head + get_thread_index()) / size;
    QueryRow row;
    uint32_t bits = 0;
    if (query < end) {
      row = QueryTile::describe_row(problem, sequence, index.bits != nullptr ? listed_queries[query] : query,
                                    group * size + (head + get_thread_index()) % size);
      bits = make_bit_range(row.visible.begin - keys.begin, std::min(row.visible.end, keys.end) - keys.begin);
      if (index.bits != nullptr && problem.block_size % kKeys != 0)
        bits &= find_selected_keys(get_selection(arguments.selections, sequence, row.query, group), keys);
      for (int key = 0; problem.key_mask && key < kKeys; ++key)
        bits &= tiles.scorer.tables[key].is_visible() ? ~0U : ~(1U << key);
      if (problem.bias &&
          read<float>(
              problem.stats.get_row(sequence.batch, sequence.queries.start + row.query, row.head).data) ==
              -kInfinity)
        bits = 0;
    }
    query_tile.rows[get_thread_index()] = bits != 0 ? row : QueryRow{};
    selected_keys[get_thread_index()] = bits;
    return bits != 0;
  }

  TREADLE_DEVICE uint32_t find_selected_keys(const int32_t* selection, Span keys) const {
    const auto size = static_cast<int>(std::min(arguments.problem.block_size, +kMaxPosition));
    const int32_t* end = selection + 1 + ceil_div(selection[0], size);
    uint32_t bits = 0;
    for (const int32_t* block = std::lower_bound(selection + 1, end, keys.begin / size);
         block != end && *block * size < keys.end; ++block)
      bits |= make_bit_range(*block * size - keys.begin, *block * size - keys.begin + size);
    return bits;
  }

  // Ends in a barrier.
  TREADLE_DEVICE void add_rows(const KvTile<kKeys>& key_tile, ColumnPanels& panels) const {
    const auto stats = tiles.load_rows(arguments);
    const std::array selected = {selected_keys[tiles.scorer.get_row_index(0)] >> get_lane_column(0),
                                 selected_keys[tiles.scorer.get_row_index(1)] >> get_lane_column(0)};
    wait_copies();
    sync_block();
    tiles.compute(
        arguments.problem, key_tile, {0, std::numeric_limits<int>::max()}, stats, true,
        [&](int r, int c) { return (selected[r] >> get_column_offset(c) & 1) != 0; },
        [](auto& /*dscores*/) {});
    sync_block();
    TREADLE_UNROLL
    for (int i = 0; i < kWarpPanels; ++i) {
      if (get_panel_index(i) < tiles.count_panels()) tiles.add_to_panel(panels[i], get_panel_index(i));
    }
    sync_block();
  }

  TREADLE_DEVICE int get_panel_index(int i) const {
    return first_panel + i * get_warp_count() + get_warp_index();
  }

  TREADLE_DEVICE void write_panels(Span keys, ColumnPanels& panels) const {
    const QueryTileHeader& header = tiles.scorer.query_tile.get_header();
    TREADLE_UNROLL
    for (int i = 0; i < kWarpPanels; ++i) {
      const int panel = get_panel_index(i);
      if (panel >= tiles.count_panels()) continue;
      const bool is_dk = panel < tiles.count_dk_panels();
      const TokenView& view =
          dk_sums ? (is_dk ? dk_sums : dv_sums) : (is_dk ? arguments.gradients.dk : arguments.gradients.dv);
      const auto get_row = [&](int key) {
        return keys.begin + key < keys.end
                   ? view.get_row(header.sequence.batch, header.sequence.keys.start + keys.begin + key,
                                  header.kv_head)
                   : Row{};
      };
      if (dk_sums) {
        tiles.reduce_panel(panels[i], panel, view.get_width(), get_row);
        continue;
      }
      const int column = tiles.get_panel_column(panel);
      panels[i].for_each([&](int, int, float& value) { value *= is_dk ? arguments.problem.scale : 1; });
      TREADLE_UNROLL
      for (int r = 0; r < panels[i].kOwnRows; ++r) {
        const Row row = get_row(get_lane_row(r));
        if (row.data != nullptr)
          panels[i].template store_row<Element>(r, row.offset_by(column),
                                                static_cast<int>(view.get_width()) - column);
      }
    }
  }
};

template <typename Element>
class KeyGradientLauncher {
 public:
  explicit KeyGradientLauncher(const BackwardArguments& arguments)
      : kernel_{arguments, {arguments.problem.keys, arguments.only_if != nullptr ? 1 : Kernel::kKeys}} {
    const AttentionProblem& problem = arguments.problem;
    // Four warps let several blocks share a multiprocessor, which hides their loads.
    const int max_threads =
        problem.q.get_width() + problem.v.get_width() <= 256 ? Kernel::kMaxThreads / 2 : Kernel::kMaxThreads;
    block_ = fit_block(max_threads, kTileSide, max_threads, [&](SharedLayout& layout, int warps) {
      kernel_.tiles = Kernel::Tiles::allocate(layout, arguments, warps, problem.q.get_width());
      kernel_.listed_queries = layout.array<int>(1 + (problem.block_indices ? kSparseChunkQueries : 0));
      kernel_.selected_keys = layout.array<uint32_t>(warps * kTileSide);
    });
    kernel_.tile_count = kernel_.kv_tiles.count() * problem.get_kv_head_count();
  }

  void run_dense() {
    constexpr int64_t kMultiprocessorBlocks = 4;
    constexpr int64_t kMinChunkRows = 1024;
    const AttentionProblem& problem = kernel_.arguments.problem;
    const int64_t chunks_to_fill = kMultiprocessorBlocks * get_device_limits().multiprocessors /
                                   std::max<int64_t>(1, kernel_.tile_count);
    const int64_t chunks = kernel_.arguments.only_if != nullptr
                               ? 1
                               : std::min(chunks_to_fill, count_rows_sharing_keys(problem) / kMinChunkRows);
    if (chunks > 1) use_sums();
    launch_chunks(std::max<int64_t>(1, chunks));
    sums_.write(kernel_.arguments.gradients, problem.scale);
  }

  // The index grows with queries times keys, so it is built for as many queries at a time as fit in 64 MiB.
  void run_sparse() {
    constexpr int64_t kMaxIndexBits = int64_t{64} << 23;
    const AttentionProblem& problem = kernel_.arguments.problem;
    const int64_t lists = problem.block_indices.shape[2];
    const int64_t bits_of_query = std::max<int64_t>(1, kernel_.kv_tiles.count() * lists);
    const int64_t queries_per_launch =
        round_up(std::max<int64_t>(1, kMaxIndexBits / bits_of_query), kSparseChunkQueries);
    const int64_t query_count = round_up(std::max<int64_t>(1, problem.queries.tokens), 32);
    if (query_count > kSparseChunkQueries) use_sums();
    for (int64_t first = 0; first < query_count; first += queries_per_launch) {
      const Interval queries{first, std::min(first + queries_per_launch, query_count)};
      const Buffer<uint32_t> bits = allocate_zeros<uint32_t>(bits_of_query * queries.size() / 32);
      kernel_.index = {bits.get(), Span::from_interval(queries), static_cast<int>(lists)};
      const VarlenTileIndex tokens{problem.queries};
      launch(BuildIndex{problem, kernel_.arguments.selections, tokens, kernel_.kv_tiles, kernel_.index},
             tokens.count() * lists, kWarpLanes);
      launch_chunks(ceil_div(queries.size(), kSparseChunkQueries));
    }
    sums_.write(kernel_.arguments.gradients, problem.scale);
  }

 private:
  using Kernel = KeyGradients<Element>;

  void use_sums() {
    sums_ = KeyGradientSums(kernel_.arguments.gradients);
    kernel_.dk_sums = sums_.dk.view;
    kernel_.dv_sums = sums_.dv.view;
  }

  void launch_chunks(int64_t chunk_count) {
    kernel_.chunk_count = static_cast<int>(chunk_count);
    for (int first = 0; first < kernel_.tiles.count_panels(); first += Kernel::kWarpPanels * block_.warps) {
      const Buffer<int> counters = allocate_zeros<int>(chunk_count > 1 ? 1 + kernel_.tile_count : 0);
      kernel_.first_panel = first;
      kernel_.counters = counters.get();
      launch(kernel_, count_blocks(kernel_.tile_count * chunk_count, kernel_.arguments.only_if),
             block_.warps * kWarpLanes, block_.shared_bytes);
    }
  }

  Kernel kernel_;
  BlockShape block_{};
  KeyGradientSums sums_;
};

}  // namespace

void compute_key_gradients(const BackwardArguments& arguments) {
  dispatch_dtype(arguments.problem.q.dtype, [&]<typename Element>(Element) {
    KeyGradientLauncher<Element> launcher(arguments);
    arguments.problem.block_indices ? launcher.run_sparse() : launcher.run_dense();
  });
}

}  // namespace treadle::cuda
