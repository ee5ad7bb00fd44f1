// NSA's compression: a weighted sum over each window of tokens.

#include "cuda/kernels/copies.h"
#include "cuda/kernels/kernels.h"
#include "cuda/kernels/slot_claims.h"
#include "cuda/tile/quantized_rows.h"

namespace treadle::cuda {
namespace {

TREADLE_DEVICE Interval get_checked_entries(const CompressProblem& problem, int64_t batch) {
  const Extent tokens = get_checked_extent(problem.tokens, batch);
  if (problem.start) {
    const int64_t start = problem.start.get_row().get_integer(batch);
    const int64_t length = problem.lengths.get_row().get_integer(batch);
    require(start >= 0 && start <= length && length <= tokens.capacity,
            "start and seqlens must not decrease, within the cache");
  }
  const Interval entries = problem.get_entry_range(batch);
  require(entries.empty() || entries.end <= problem.entries.tokens,
          "cache_cmp must hold the entries that seqlens makes");
  return entries;
}

struct FindEntryOffsets {
  static constexpr int kMaxThreads = kOffsetThreads;

  CompressProblem problem;
  View<1> offsets;

  TREADLE_DEVICE void operator()() const {
    write_offsets(offsets.get_row(), problem.tokens.count,
                  [&](int64_t batch) { return get_checked_entries(problem, batch).size(); });
  }
};

// A coordinate's token is an entry. When appending there are `run` coordinates, which stride over the new
// entries. With `HasScales`, x or y may be quantized, and a quantized y takes a warp for each row.
template <bool HasScales>
struct Compress {
  CompressProblem problem;
  int64_t run;
  SlotClaims claims;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const Interval entries = get_checked_entries(problem, coordinate.batch);
    const int64_t width = problem.x.get_width();
    const int64_t token_start = problem.tokens[coordinate.batch].start;
    for (int64_t entry = entries.begin + coordinate.token; entry < entries.end; entry += run) {
      const auto get_pack = [&](int64_t first) {
        return sum_window(coordinate, token_start + entry * problem.config.compress_stride, first);
      };
      const Slot slot = get_checked_slot(problem.entries, coordinate.batch, coordinate.extent.start + entry);
      claims.claim(slot, coordinate);
      const Row to = problem.y.get_row(slot.page, slot.index, coordinate.head);
      if (HasScales && problem.y_scales) {
        quantize_row<kWarpLanes>(to, problem.y_scales.get_row(slot.page, slot.index, coordinate.head), width,
                                 get_pack);
      } else {
        store_pack(to, coordinate.first, width, get_pack(coordinate.first));
      }
    }
  }

  // Returns the pack at channel `first` of the entry whose window starts at `first_token`.
  TREADLE_DEVICE Pack sum_window(const PackCoordinate& coordinate, int64_t first_token, int64_t first) const {
    const int64_t width = problem.x.get_width();
    Pack sum{};
    for (int64_t i = 0; i < problem.config.compress_block; ++i) {
      const auto get_row = [&](const TokenView& view) {
        return get_checked_row(view, problem.tokens, coordinate.batch, first_token + i, coordinate.head);
      };
      add_pack(sum,
               HasScales && problem.x_scales
                   ? load_quantized_pack(get_row(problem.x), get_row(problem.x_scales), first, width)
                   : load_pack(get_row(problem.x), first, width),
               problem.get_weight(i, coordinate.head));
    }
    return scale_pack(sum, problem.get_scale());
  }
};

struct CompressBackwardInput {
  CompressProblem problem;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const int64_t width = problem.x.get_width();
    const int64_t entry_start = problem.entries[coordinate.batch].start;
    const Interval holders = problem.get_covering_entries(coordinate.batch, coordinate.token);
    Pack sum{};
    for (int64_t entry = holders.begin; entry < holders.end; ++entry) {
      add_pack(
          sum,
          load_pack(problem.y.get_row(coordinate.batch, entry_start + entry, coordinate.head),
                    coordinate.first, width),
          problem.get_weight(coordinate.token - entry * problem.config.compress_stride, coordinate.head));
    }
    store_pack(coordinate.get_row(problem.dx), coordinate.first, width, scale_pack(sum, problem.get_scale()));
  }
};

// A block for each weight, and eight lanes for each entry.
struct CompressBackwardWeight {
  static constexpr int kMaxThreads = 512;
  static constexpr int kEntryLanes = 8;

  CompressProblem problem;

  TREADLE_DEVICE void operator()() const {
    const int64_t coordinate = get_block_index() / problem.x.shape[2];
    const int64_t head = get_block_index() % problem.x.shape[2];
    double sum = 0;
    for (int64_t batch = 0; batch < problem.tokens.count; ++batch) {
      const int64_t token_start = problem.tokens[batch].start + coordinate;
      const Extent entries = problem.entries[batch];
      for (int64_t entry = get_thread_index() / kEntryLanes; entry < entries.length;
           entry += kMaxThreads / kEntryLanes) {
        sum += compute_partial_dot<kEntryLanes>(
            problem.y.get_row(batch, entries.start + entry, head),
            problem.x.get_row(batch, token_start + entry * problem.config.compress_stride, head),
            problem.x.get_width());
      }
    }
    auto* warp_sums = reinterpret_cast<double*>(get_shared_memory());
    sum = scan_lanes(sum);
    if (get_lane_index() == kWarpLanes - 1) warp_sums[get_warp_index()] = sum;
    sync_block();
    if (get_thread_index() != 0) return;
    for (int warp = 1; warp < get_warp_count(); ++warp) warp_sums[0] += warp_sums[warp];
    problem.dweight.get_row(coordinate).set(head, static_cast<float>(warp_sums[0]));
  }
};

CompressProblem add_entry_offsets(CompressProblem problem, const View<1>& offsets) {
  if (!offsets) return problem;
  launch(FindEntryOffsets{problem, offsets}, 1, kOffsetThreads, kOffsetSharedBytes);
  problem.entries.offsets = offsets;
  return problem;
}

}  // namespace

void compress(const CompressProblem& original) {
  constexpr int64_t kAppendRun = 64;
  const CompressProblem problem = add_entry_offsets(original, original.entry_offsets);
  const Sequences entry_tiles =
      problem.start ? Sequences{.count = problem.entries.count, .tokens = kAppendRun} : problem.entries;
  const Buffer<uint32_t> claim_bits = SlotClaims::allocate(problem.entries);
  const SlotClaims claims{claim_bits.get(), problem.entries.page_size};
  const int64_t heads = problem.x.shape[2];
  if (problem.y_scales) {
    for_each_row(entry_tiles, heads, Compress<true>{problem, entry_tiles.tokens, claims});
  } else if (problem.x_scales) {
    for_each_pack(entry_tiles, heads, problem.x.get_width(),
                  Compress<true>{problem, entry_tiles.tokens, claims});
  } else {
    for_each_pack(entry_tiles, heads, problem.x.get_width(),
                  Compress<false>{problem, entry_tiles.tokens, claims});
  }
  fill_padding(problem.entries, {{{problem.y, 0}}});
}

void compress_backward(const CompressProblem& original) {
  const ScratchOffsets offsets =
      original.tokens.offsets ? ScratchOffsets(original.tokens.count) : ScratchOffsets();
  const CompressProblem problem = add_entry_offsets(original, offsets.view);
  for_each_pack(problem.tokens, problem.x.shape[2], problem.x.get_width(), CompressBackwardInput{problem});
  fill_padding(problem.tokens, {{{problem.dx, 0}}});
  if (!problem.dweight) return;
  constexpr int kThreads = CompressBackwardWeight::kMaxThreads;
  launch(CompressBackwardWeight{problem}, problem.config.compress_block * problem.x.shape[2], kThreads,
         kThreads / kWarpLanes * sizeof(double));
}

}  // namespace treadle::cuda
