#include "cuda/kernels/copies.h"

#include "cuda/kernels/kernels.h"
#include "cuda/kernels/slot_claims.h"
#include "cuda/tile/quantized_rows.h"

namespace treadle::cuda {
namespace {

// Some blocks for each sequence, and as many for the packed tail.
struct FillPadding {
  static constexpr int kMaxThreads = 128;

  Sequences sequences;
  Paddings paddings;
  int sequence_blocks;

  TREADLE_DEVICE void operator()() const {
    const int64_t batch = get_block_index() / sequence_blocks;
    const Interval tokens = get_unused_tokens(batch);
    for (int64_t token = tokens.begin + get_block_index() % sequence_blocks; token < tokens.end;
         token += sequence_blocks) {
      TREADLE_NO_UNROLL
      for (const auto& [view, value] : paddings) {
        for (int64_t i = get_thread_index(); i < view.shape[2] * view.get_width(); i += get_thread_count())
          view.get_row(batch, token, i / view.get_width()).set(i % view.get_width(), value);
      }
    }
  }

  TREADLE_DEVICE Interval get_unused_tokens(int64_t batch) const {
    if (batch < sequences.count) {
      const Extent extent = get_checked_extent(sequences, batch);
      return {extent.start + extent.length, extent.start + extent.capacity};
    }
    const Interval tail = sequences.get_tail();
    require(tail.begin >= 0 && (batch > 0 || tail.begin == 0),
            "cu_seqlens must start with 0 and not decrease");
    return tail;
  }
};

struct Convert {
  TokenView from, to;
  float scale;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const Pack pack =
        from ? scale_pack(load_pack(coordinate.get_row(from), coordinate.first, to.get_width()), scale)
             : Pack{};
    store_pack(coordinate.get_row(to), coordinate.first, to.get_width(), pack);
  }
};

// Returns the cache slot of a new token.
TREADLE_DEVICE Slot claim_slot(const AppendProblem& problem, const SlotClaims& claims,
                               const PackCoordinate& coordinate) {
  const int64_t start = problem.start.get_row().get_integer(coordinate.batch);
  require(start >= 0 && start <= problem.cached.tokens - coordinate.extent.length,
          "start must keep the new tokens in the cache");
  const Slot slot = get_checked_slot(problem.cached, coordinate.batch, start + coordinate.token);
  claims.claim(slot, coordinate);
  return slot;
}

struct Append {
  AppendProblem problem;
  SlotClaims claims;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    const Slot slot = claim_slot(problem, claims, coordinate);
    copy(coordinate.get_row(problem.k), problem.k_cache.get_row(slot.page, slot.index, coordinate.head),
         coordinate.first, problem.k.get_width());
    copy(coordinate.get_row(problem.v), problem.v_cache.get_row(slot.page, slot.index, coordinate.head),
         coordinate.first, problem.v.get_width());
  }

  // Bit for bit, which a pack of floats would not be for a NaN.
  static TREADLE_DEVICE void copy(Row from, Row to, int64_t first, int64_t width) {
    const int64_t size = size_of(to.dtype);
    if (first + kPackFloats <= width && is_chunked(from) && is_chunked(to)) {
      for (int64_t byte = first * size; byte < (first + kPackFloats) * size; byte += kChunkBytes)
        write(to.data + byte, read<Chunk>(from.data + byte));
      return;
    }
    for (int64_t i = first; i < std::min(first + kPackFloats, width); ++i) {
      size == 2 ? write(to.offset_by(i).data, read<uint16_t>(from.offset_by(i).data))
                : write(to.offset_by(i).data, read<uint32_t>(from.offset_by(i).data));
    }
  }
};

// A warp for each token and head: its first half quantizes the key, and its second half the value.
struct AppendQuantized {
  AppendProblem problem;
  SlotClaims claims;

  TREADLE_DEVICE void operator()(const PackCoordinate& coordinate) const {
    constexpr int kLanes = kWarpLanes / 2;
    const Slot slot = claim_slot(problem, claims, coordinate);
    const bool is_key = get_lane_index() < kLanes;
    const TokenView& source = is_key ? problem.k : problem.v;
    const Row row = coordinate.get_row(source);
    quantize_row<kLanes>(
        (is_key ? problem.k_cache : problem.v_cache).get_row(slot.page, slot.index, coordinate.head),
        (is_key ? problem.k_scales : problem.v_scales).get_row(slot.page, slot.index, coordinate.head),
        source.get_width(), [&](int first) { return load_pack(row, first, source.get_width()); });
  }
};

}  // namespace

void fill_padding(const Sequences& sequences, const Paddings& paddings) {
  if (!sequences.used && !sequences.offsets) return;
  const int64_t blocks = ceil_div(2 * int64_t{get_device_limits().multiprocessors}, sequences.count + 1);
  launch(FillPadding{sequences, paddings, static_cast<int>(blocks)}, (sequences.count + 1) * blocks,
         FillPadding::kMaxThreads);
}

void convert(const View<4>& from, float scale, const View<4>& to) {
  for_each_pack(make_dense_sequences(to), to.shape[2], to.get_width(), Convert{from, to, scale});
}

void append_kv(const AppendProblem& problem) {
  const Buffer<uint32_t> claim_bits = SlotClaims::allocate(problem.cached);
  const SlotClaims claims{claim_bits.get(), problem.cached.page_size};
  if (problem.k_scales)
    return for_each_row(problem.fresh, problem.k.shape[2], AppendQuantized{problem, claims});
  for_each_pack(problem.fresh, problem.k.shape[2], std::max(problem.k.get_width(), problem.v.get_width()),
                Append{problem, claims});
}

ScratchTensor::ScratchTensor(DType dtype, const std::array<int64_t, 4>& shape, Start start) {
  const auto [first, second, third, width] = shape;
  const int64_t stride = round_up(width, kPackFloats);
  const int64_t bytes = first * second * third * stride * size_of(dtype);
  memory = start == kZeros ? allocate_zeros<std::byte>(bytes) : allocate<std::byte>(bytes);
  view = View<4>(Tensor(memory.get(), dtype, {first, second, third, width},
                        {second * third * stride, third * stride, stride, 1}));
}

}  // namespace treadle::cuda
