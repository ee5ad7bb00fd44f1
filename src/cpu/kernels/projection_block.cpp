#include "cpu/kernels/projection_block.h"

#include "cpu/compute/int16_error_estimate.h"
#include "cpu/gemm_counts.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

constexpr int64_t kCheckedTokens = kPanelColumns;  // per call of check_errors

class BlockRunner {
 public:
  BlockRunner(const PackedProjection& packed, Interval tokens, Interval rows)
      : packed_(packed), tokens_(tokens), block_(allocate_block(rows, tokens.size())) {
    const WeightKernel& kernel = *packed.kernel;
    block_.panels = packed.panels + tokens.begin / kernel.panel_tokens * kernel.count_panel_floats(get_k());
    if (packed.projection.bias.data == nullptr) return;
    bias_ = scratch_.allocate(block_.get_result_stride());
    load_row(packed.projection.bias.offset_by(rows.begin), rows.size(), bias_);
  }

  void run(float max_relative_error) {
    multiply(*packed_.kernel, block_);
    if (packed_.kernel->rounded != RoundedOperands::kNone) check_tiles(max_relative_error);
    const Matrix y = packed_.projection.y.get_block(tokens_, block_.rows);
    for (int64_t token = 0; token < y.rows; ++token)
      store_row(get_results(token), y.columns, 1, y.get_row(token));
  }

 private:
  int64_t get_k() const { return packed_.projection.x.columns; }
  float* get_results(int64_t token) const { return block_.results + token * block_.get_result_stride(); }

  WeightBlock allocate_block(Interval rows, int64_t token_count) {
    const int64_t stride = round_up(rows.size(), kWeightTileRows);
    return {.weight = packed_.projection.weight,
            .rows = rows,
            .token_count = token_count,
            .results = scratch_.allocate(pad_to_vectors(token_count) * stride),
            .row_variances = scratch_.allocate(stride),
            .workspace = scratch_.allocate(count_workspace_floats(rows.size(), token_count, get_k()))};
  }

  // Adds the bias too, since it may cancel the product, and the error check must see that.
  void multiply(const WeightKernel& kernel, const WeightBlock& block) const {
    const int64_t stride = block.get_result_stride();
    const int64_t row_count = block.rows.size();
    for (int64_t token = 0; token < block.token_count; ++token)  // the padding of the last vector
      store(block.results + token * stride + pad_to_vectors(row_count) - kLanes, Floats{});
    kernel.multiply(block);
    if (bias_ == nullptr) return;
    const float* bias = bias_ + (block.rows.begin - block_.rows.begin);
    for (int64_t token = 0; token < block.token_count; ++token) {
      float* results = block.results + token * stride;
      for (int64_t i = 0; i < row_count; i += kLanes) store(results + i, load(results + i) + load(bias + i));
    }
  }

  void check_tiles(float max_relative_error) {
    GemmCounts counts;
    for (int64_t first_row = 0; first_row < block_.rows.size(); first_row += kWeightTileRows) {
      const Interval rows = Interval{first_row, block_.rows.size()}.get_tile(0, kWeightTileRows);
      for (int64_t first_token = 0; first_token < tokens_.size(); first_token += kCheckedTokens) {
        const uint64_t rejected = find_rejected_tokens(first_token, rows, max_relative_error);
        ++(rejected == 0 ? counts.paired : counts.fp32);
        if (rejected != 0) recompute_tokens(first_token, rejected, rows);
      }
    }
    if (packed_.kernel->rounded == RoundedOperands::kBoth) add_gemm_counts(counts);
  }

  // Returns one bit for each token from `first_token` on. A last, short range borrows earlier tokens, because
  // a weight row's mean margin over a few tokens would often fail by chance.
  uint64_t find_rejected_tokens(int64_t first_token, Interval rows, float max_relative_error) const {
    const int64_t end = std::min(first_token + kCheckedTokens, tokens_.size());
    const int64_t begin = std::max<int64_t>(0, end - kCheckedTokens);
    const float* variances = packed_.token_variances + tokens_.begin;
    const RejectedResults rejected = check_errors(
        get_results(begin) + rows.begin, block_.get_result_stride(), {variances + begin, variances + end},
        {block_.row_variances + rows.begin, block_.row_variances + rows.end}, max_relative_error);
    const bool rejects_all = packed_.kernel->rounded == RoundedOperands::kBoth ? rejected.has_column
                                                                               : rejected.has_infinite_column;
    return rejects_all ? ~uint64_t{0} >> (kCheckedTokens - (end - first_token))
                       : rejected.rows >> (first_token - begin);
  }

  // `rows` is relative to the block.
  void recompute_tokens(int64_t first_token, uint64_t rejected, Interval rows) {
    const Projection& projection = packed_.projection;
    std::array<int64_t, kCheckedTokens> tokens;
    std::array<int64_t, kCheckedTokens> offsets;
    RowSet x = RowSet::from_matrix(projection.x);
    x.offsets = offsets.data();
    for (x.count = 0; rejected != 0; rejected &= rejected - 1, ++x.count) {
      tokens[x.count] = first_token + std::countr_zero(rejected);
      offsets[x.count] = (tokens_.begin + tokens[x.count]) * x.row_stride;
    }
    if (!fallback_) {
      fallback_.emplace(allocate_block({0, kWeightTileRows}, kCheckedTokens));
      fallback_panels_ = scratch_.allocate(kCheckedTokens * round_up(get_k(), kBlockK));
    }
    const WeightKernel& kernel = select_fp32_kernel(projection.weight, x.count);
    std::array<float, kCheckedTokens> variances;
    for (int64_t panel = 0; panel < ceil_div(x.count, kernel.panel_tokens); ++panel) {
      kernel.pack(x.slice(Interval{0, x.count}.get_tile(panel, kernel.panel_tokens)),
                  fallback_panels_ + panel * kernel.count_panel_floats(get_k()), variances.data());
    }
    fallback_->rows = {block_.rows.begin + rows.begin, block_.rows.begin + rows.end};
    fallback_->panels = fallback_panels_;
    fallback_->token_count = x.count;
    multiply(kernel, *fallback_);
    for (int64_t i = 0; i < x.count; ++i)
      std::copy_n(fallback_->results + i * kWeightTileRows, rows.size(), get_results(tokens[i]) + rows.begin);
  }

  Scratch scratch_;
  const PackedProjection& packed_;
  Interval tokens_;
  WeightBlock block_;
  float* bias_ = nullptr;
  std::optional<WeightBlock> fallback_;
  float* fallback_panels_ = nullptr;
};

}  // namespace

const WeightKernel& select_fp32_kernel(const WeightMatrix& weight, int64_t token_count) {
  return token_count <= kMaxGemvTokens && has_contiguous_groups(weight) ? get_fp32_gemv(weight.data.dtype)
                                                                        : get_fp32_gemm();
}

void run_projection_block(const PackedProjection& packed, Interval tokens, Interval rows,
                          float max_relative_error) {
  BlockRunner(packed, tokens, rows).run(max_relative_error);
}

}  // namespace treadle::cpu::TREADLE_ISA
