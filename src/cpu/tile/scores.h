// The scores of a query tile against a KV tile, with all modifiers and masks. Both passes use this.
#pragma once

#include "cpu/gemm/probabilities.h"
#include "cpu/storage/nonfinite.h"
#include "cpu/tile/kv_tile.h"
#include "cpu/tile/query_tile.h"

namespace treadle::cpu::TREADLE_ISA {

// Scores, laid out as [key][lane]. Masked ones are -inf, as is the padding to a multiple of kKeyAlignment
// lines.
struct ScoreTile {
  static constexpr int64_t kFloats = kTileKeys * kQueryTileRows;

  const QueryTile& query_tile;
  Interval keys;
  float* data;

  int64_t count_lines() const { return query_tile.count_lines(keys.size()); }
  // The key in each lane of a line.
  Ints get_line_keys(int64_t line) const {
    return query_tile.get_key_offsets() +
           static_cast<int32_t>(keys.begin + line * query_tile.get_keys_per_line());
  }
};

// The visible pairs of a ScoreTile, for a GEMM that sums over its keys or over its rows.
struct TileMask {
  PairMask over_keys;
  PairMask over_rows;
};

// Sets the masked scores and the padding to -inf. It touches only the keys outside QueryTile::unmasked_keys,
// so it costs nothing in a tile without masked pairs.
void apply_mask(const ScoreTile& scores, const KvTile& kv_tile);

class Scorer {
 public:
  Scorer(const AttentionProblem& problem, const Sequence& sequence, Scratch& scratch);

  // Loads the bias for the next apply_modifiers(). Returns false if it masks the whole tile.
  bool load_bias(const ScoreTile& scores);

  // scores = get_scale() * keys @ queries
  void compute_scores(const ScoreTile& scores, const PackedB& queries, const OperandA& keys,
                      PrefetchList prefetch) const;
  // Returns the factor on q . k that apply_modifiers expects.
  float get_scale() const {
    return problem_.softcap != 0 ? problem_.scale / problem_.softcap : problem_.scale;
  }
  // Applies the softcap, ALiBi and the loaded bias. Unless it is null, `softcap_derivatives` receives the
  // softcap's derivative at each score.
  void apply_modifiers(const ScoreTile& scores, float* softcap_derivatives = nullptr) const;

  // Whether a GEMM over these keys may give one the weight 0, because it is masked or only pads the last word
  // of `compute`. Call it after load_bias().
  bool has_masked_pairs(const ScoreTile& scores, const KvTile& kv_tile, const ComputeTraits& compute) const;
  // Loads the bias again, and does not read the scores. The result is valid until the next call.
  TileMask build_mask(const ScoreTile& scores, const KvTile& kv_tile);

 private:
  // Sets `offsets` to the byte offset of each query row's bias within the result.
  RowSet load_distinct_bias_rows(const ScoreTile& scores, PerLane<int64_t>& offsets);
  void apply_softcap(const ScoreTile& scores, float* softcap_derivatives) const;
  void add_alibi(const ScoreTile& scores) const;
  void add_bias(const ScoreTile& scores) const;

  const AttentionProblem& problem_;
  const Sequence& sequence_;
  Scratch& scratch_;
  float* mask_ = nullptr;       // [key][lane]; allocated on first use
  float* bias_rows_ = nullptr;  // [row][key]
  float* bias_ = nullptr;       // [key][lane]
  bool adds_bias_ = false;      // most tiles of a mask are all zeros
};

// The random streams that decide which of a query tile's probabilities dropout keeps.
class DropoutKeepMask {
 public:
  DropoutKeepMask(const Dropout& dropout, const Sequence& sequence, const QueryTile& query_tile);

  explicit operator bool() const { return threshold_ != 0; }

  // For the vector at `lane` of each line of `scores`.
  ColumnDropout get_column(const ScoreTile& scores, int64_t lane) const {
    return {load_as<Words>(&low_[lane]), load_as<Words>(&high_[lane]), scores.get_line_keys(0),
            scores.query_tile.get_keys_per_line(), threshold_};
  }

 private:
  PerLane<uint32_t> low_;
  PerLane<uint32_t> high_;
  uint32_t threshold_;
};

}  // namespace treadle::cpu::TREADLE_ISA
