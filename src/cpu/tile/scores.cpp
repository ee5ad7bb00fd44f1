#include "cpu/tile/scores.h"

#include "cpu/simd/math.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// Within `keys`, sets the scores outside each row's [first_key, end_key) to -inf.
void mask_key_interval(const ScoreTile& scores, Interval keys) {
  keys = keys.intersect(scores.keys);
  if (keys.empty()) return;
  const QueryTile& query_tile = scores.query_tile;
  const Interval lines{(keys.begin - scores.keys.begin) / query_tile.get_keys_per_line(),
                       query_tile.count_lines(keys.end - scores.keys.begin)};
  const int64_t stride = query_tile.get_line_width();
  const auto per_line = static_cast<int32_t>(query_tile.get_keys_per_line());
  for (int64_t lane = 0; lane < stride; lane += kLanes) {
    const auto first = load_as<Ints>(&query_tile.first_key[lane]);
    const auto count = bit_cast_vector<Words>(load_as<Ints>(&query_tile.end_key[lane]) - first);
    Ints offset_from_first = scores.get_line_keys(lines.begin) - first;
    float* address = scores.data + lines.begin * stride + lane;
    for (int64_t line = lines.begin; line < lines.end;
         ++line, address += stride, offset_from_first += per_line) {
      store(address, bit_cast_vector<Words>(offset_from_first) < count ? load(address) : splat(-kInfinity));
    }
  }
}

// `rows` are fp32, padded to full vectors.
bool has_element_other_than(const RowSet& rows, float value) {
  for (int key = 0; key < rows.width; key += kLanes) {
    Ints in_column{};
    for (int64_t row = 0; row < rows.count; ++row)
      in_column |= load<Unchecked<float>>(rows[row], key, 0) != value;
    const Ints differs = in_column & (get_lane_indices() < static_cast<int32_t>(rows.width - key));
    if (reduce_sum(__builtin_convertvector(differs, Floats))[0] != 0) return true;
  }
  return false;
}

}  // namespace

void apply_mask(const ScoreTile& scores, const KvTile& kv_tile) {
  const QueryTile& query_tile = scores.query_tile;
  if (query_tile.unmasked_keys.empty()) {
    mask_key_interval(scores, scores.keys);
  } else {
    mask_key_interval(scores, {scores.keys.begin, query_tile.unmasked_keys.begin});
    mask_key_interval(scores, {query_tile.unmasked_keys.end, scores.keys.end});
  }
  for (const int64_t key : kv_tile.get_masked_keys()) {
    if (!scores.keys.contains(key)) continue;
    std::fill_n(scores.data + (key - scores.keys.begin) * query_tile.lanes, query_tile.lanes, -kInfinity);
  }
  std::fill(scores.data + scores.keys.size() * query_tile.lanes,
            scores.data + round_up(scores.count_lines(), kKeyAlignment) * query_tile.get_line_width(),
            -kInfinity);
}

Scorer::Scorer(const AttentionProblem& problem, const Sequence& sequence, Scratch& scratch)
    : problem_(problem), sequence_(sequence), scratch_(scratch) {
  if (!problem.bias) return;
  bias_rows_ = scratch.allocate(ScoreTile::kFloats);
  bias_ = scratch.allocate(ScoreTile::kFloats);
}

bool Scorer::load_bias(const ScoreTile& scores) {
  if (!problem_.bias) return true;
  const QueryTile& query_tile = scores.query_tile;
  const int64_t keys = scores.keys.size();
  PerLane<int64_t> offsets;
  const RowSet distinct = load_distinct_bias_rows(scores, offsets);
  adds_bias_ = has_element_other_than(distinct, 0);
  if (!adds_bias_) return true;
  if (!has_element_other_than(distinct, -kInfinity)) return false;
  const RowSet rows{distinct.base, 0, offsets.data(), query_tile.rows, keys};
  if (query_tile.get_keys_per_line() == 1) {
    pack_b_transposed(rows, get_fallback_compute(), query_tile.lanes, bias_);
    return true;
  }
  fill(bias_, keys * query_tile.lanes, 0);
  for (int64_t row = 0; row < query_tile.rows; ++row) {
    const auto* values = reinterpret_cast<const float*>(rows.get_address(row));
    for (int64_t key = 0; key < keys; ++key) bias_[key * query_tile.lanes + row] = values[key];
  }
  return true;
}

// A bias is usually broadcast over heads, and often over queries, so consecutive equal rows are loaded once.
RowSet Scorer::load_distinct_bias_rows(const ScoreTile& scores, PerLane<int64_t>& offsets) {
  const QueryTile& query_tile = scores.query_tile;
  RowSet distinct =
      RowSet::from_floats(bias_rows_, 0, scores.keys.size(), pad_to_vectors(scores.keys.size()));
  const std::byte* last = nullptr;
  for (int64_t row = 0; row < query_tile.rows; ++row) {
    const Row from = problem_.bias.get_row(sequence_.batch, query_tile.head[row], query_tile.query[row]);
    if (std::exchange(last, from.data) != from.data)
      load_row(from.offset_by(scores.keys.begin), distinct.width,
               bias_rows_ + distinct.count++ * pad_to_vectors(distinct.width));
    offsets[row] = (distinct.count - 1) * distinct.row_stride;
  }
  return distinct;
}

void Scorer::compute_scores(const ScoreTile& scores, const PackedB& queries, const OperandA& keys,
                            PrefetchList prefetch) const {
  run_gemm(keys, queries, Accumulator::overwrite(scores.data, scores.query_tile.lanes, get_scale()),
           prefetch);
}

void Scorer::apply_modifiers(const ScoreTile& scores, float* softcap_derivatives) const {
  if (problem_.softcap != 0) apply_softcap(scores, softcap_derivatives);
  if (problem_.alibi_slopes) add_alibi(scores);
  if (adds_bias_) add_bias(scores);
}

bool Scorer::has_masked_pairs(const ScoreTile& scores, const KvTile& kv_tile,
                              const ComputeTraits& compute) const {
  return adds_bias_ || !scores.query_tile.unmasked_keys.contains(scores.keys) ||
         (scores.keys.size() & (compute.elements_per_word - 1)) != 0 ||
         std::ranges::any_of(kv_tile.get_masked_keys(),
                             [&](int64_t key) { return scores.keys.contains(key); });
}

TileMask Scorer::build_mask(const ScoreTile& scores, const KvTile& kv_tile) {
  if (mask_ == nullptr) mask_ = scratch_.allocate(ScoreTile::kFloats);
  const QueryTile& query_tile = scores.query_tile;
  const ScoreTile mask{query_tile, scores.keys, mask_};
  const bool has_visible_pairs = load_bias(mask);
  fill(mask_, mask.count_lines() * query_tile.get_line_width(), has_visible_pairs ? 0 : -kInfinity);
  if (has_visible_pairs && adds_bias_) add_bias(mask);
  apply_mask(mask, kv_tile);
  return {.over_keys = {mask_, query_tile.lanes, 1, query_tile.rows},
          .over_rows = {mask_, 1, query_tile.lanes, mask.keys.size()}};
}

// A bias of -inf is a mask, which also replaces a score of NaN or +inf.
void Scorer::add_bias(const ScoreTile& scores) const {
  const int64_t count = scores.count_lines() * scores.query_tile.get_line_width();
  const float* biases = bias_;
  float* data = scores.data;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats bias = load(biases + i);
    store(data + i, bias == -kInfinity ? bias : load(data + i) + bias);
  }
}

void Scorer::apply_softcap(const ScoreTile& scores, float* softcap_derivatives) const {
  const float cap = problem_.softcap;
  const int64_t count = scores.count_lines() * scores.query_tile.get_line_width();
  float* data = scores.data;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats capped = tanh(load(data + i));
    store(data + i, cap * capped);
    if (softcap_derivatives != nullptr) store(softcap_derivatives + i, 1 - capped * capped);
  }
}

void Scorer::add_alibi(const ScoreTile& scores) const {
  const QueryTile& query_tile = scores.query_tile;
  const Row slopes = problem_.alibi_slopes.get_row(sequence_.batch);
  const int64_t stride = query_tile.get_line_width();
  const auto per_line = static_cast<int32_t>(query_tile.get_keys_per_line());
  for (int64_t lane = 0; lane < stride; lane += kLanes) {
    Floats slope{};
    for (int i = 0; i < kLanes; ++i) slope[i] = slopes.get(query_tile.head[lane + i]);
    Ints distance = load_as<Ints>(&query_tile.query[lane]) + static_cast<int32_t>(sequence_.first_position) -
                    scores.get_line_keys(0);
    float* address = scores.data + lane;
    for (int64_t line = scores.count_lines(); line > 0; --line, address += stride, distance -= per_line) {
      store(address,
            load(address) - slope * __builtin_convertvector(distance < 0 ? -distance : distance, Floats));
    }
  }
}

DropoutKeepMask::DropoutKeepMask(const Dropout& dropout, const Sequence& sequence,
                                 const QueryTile& query_tile)
    : threshold_(dropout.threshold) {
  for (int64_t lane = 0; dropout && lane < query_tile.get_line_width(); ++lane) {
    const uint64_t stream = dropout.get_stream(sequence.batch, query_tile.head[lane], query_tile.query[lane]);
    low_[lane] = static_cast<uint32_t>(stream);
    high_[lane] = static_cast<uint32_t>(stream >> 32);
  }
}

}  // namespace treadle::cpu::TREADLE_ISA
