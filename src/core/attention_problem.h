// A validated attention call: dense, sparse or compressed, for any backend.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/attention_mask.h"
#include "core/dropout.h"
#include "treadle/nsa.h"

namespace treadle {

constexpr int64_t kQueryTileRows = 64;  // a row is one head of one token
constexpr int64_t kTileKeys = 128;
// On a CPU, a GEMM with up to this many rows is a GEMV: it reads operand B in place, without packing.
constexpr int64_t kMaxGemvRows = 8;
constexpr int64_t kMaxGemvTileRows = 512;  // rows of operand B in one GEMV call
// The error variance that rounded probabilities may add to an output, as a multiple of the variance of the
// output's own rounding. The accuracy rule allows 3.
constexpr float kMaxErrorVariance = 2.5F;
// The relative error of rounding, as a root mean square.
constexpr float kBFloat16Error = 1.66e-3F;
constexpr float kFloat16Error = kBFloat16Error / 8;
// Kernels compare positions in 32 bits.
constexpr int64_t kMaxPosition = std::numeric_limits<int32_t>::max() - kTileKeys;

// The extra arguments of compressed attention, whose keys are NSA's entries and which also selects blocks.
struct Compression {
  nsa::Config config;
  View<1> lengths;          // optional, in uncompressed tokens
  TokenView block_indices;  // absent in a backward pass
  TokenView scores;         // optional
};

struct AttentionProblem {
  TokenView q, k, v;
  TokenView k_scales, v_scales;  // of a quantized cache: fp32, one channel wide
  TokenView out, lse, stats, residual;
  Sequences queries, keys;
  AttentionMask mask;
  int64_t query_offset = 0;

  float scale = 1;
  float softcap = 0;  // 0 for none
  View<1> sinks;
  View<2> alibi_slopes;
  View<4> bias;  // (batch, head, query, key)
  View<2> key_mask;
  Dropout dropout;

  TokenView block_indices;  // sparse attention
  int64_t block_size = 0;
  std::optional<Compression> compression;

  TREADLE_HOST_DEVICE int64_t get_head_count() const { return q.shape[2]; }
  TREADLE_HOST_DEVICE int64_t get_kv_head_count() const { return k.shape[2]; }
  TREADLE_HOST_DEVICE int64_t get_heads_per_kv() const {
    return get_kv_head_count() == 0 ? 1 : get_head_count() / get_kv_head_count();
  }
  // A group is the query heads that share a KV range: those of one KV head, unless each head has its own
  // block_indices.
  TREADLE_HOST_DEVICE int64_t get_group_size() const {
    return block_indices && block_indices.shape[2] == get_head_count() ? 1 : get_heads_per_kv();
  }

  // A backward pass needs dout . out to more bits than a 16-bit out has: dP - dout . out cancels.
  bool lacks_residual() const { return !residual && out.dtype != DType::kFloat32; }
  // Returns a forward problem whose only output is the residual, in `to`.
  AttentionProblem make_residual_problem(const TokenView& to) const {
    AttentionProblem forward = *this;
    forward.out = forward.lse = forward.stats = {};
    forward.residual = to;
    return forward;
  }

  TREADLE_HOST_DEVICE Sequence get_sequence(int64_t batch) const {
    Sequence result{batch, queries[batch], keys[batch]};
    int64_t length = result.keys.length;
    if (compression) {
      length =
          compression->lengths ? compression->lengths.get_row().get_integer(batch) : result.queries.length;
      result.keys.length = compression->config.entries(length);
    }
    result.first_position = length - result.queries.length + query_offset;
    return result;
  }
};

struct GradientViews {
  TokenView dout, dlse;
  TokenView dq, dk, dv;
  View<1> dsinks;
  View<4> dbias;
  bool is_deterministic = false;
};

// The keys that are visible to at least one query of a sequence. No other key is loaded, so its storage may
// hold garbage.
class VisibleKeys {
 public:
  VisibleKeys(const AttentionProblem& problem, const Sequence& sequence);

  Interval get_key_range() const { return key_range_; }
  bool has_holes() const { return !flags_.empty(); }
  bool contains(int64_t key) const {
    return key_range_.contains(key) && (flags_.empty() || flags_[key] != 0);
  }
  bool contains_any(Interval keys) const;

 private:
  void mark_ranges(const AttentionMask& mask, const Sequence& sequence);

  Interval key_range_;
  std::vector<uint8_t> flags_;  // indexed by key; empty if all of key_range_ is visible
};

// The visible keys of one query of sparse attention: its selected blocks in ascending order, concatenated.
struct SelectedKeys {
  std::span<const int64_t> blocks;
  int64_t count = 0;  // only the last block can be partial

  // `storage` has room for one row of block_indices.
  static SelectedKeys from_indices(const AttentionProblem& problem, const Sequence& sequence, int64_t query,
                                   int64_t group, int64_t* storage);
};

}  // namespace treadle
