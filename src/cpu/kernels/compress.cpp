// NSA's compression: a weighted sum over each window of tokens.

#include "cpu/copies.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/quantize.h"
#include "cpu/parallel_ranges.h"
#include "cpu/storage/rows.h"
#include "cpu/threads.h"

namespace treadle::cpu::TREADLE_ISA {
namespace {

// One head of one sequence.
struct Windows {
  const CompressProblem& problem;
  int64_t batch;
  int64_t head;
  int64_t token_start = problem.tokens[batch].start;
  int64_t entry_start = problem.entries[batch].start;

  Row get_token(const TokenView& view, int64_t index) const {
    const Slot slot = problem.tokens.get_slot(batch, token_start + index);
    return view.get_row(slot.page, slot.index, head);
  }
  Row get_entry(const TokenView& view, int64_t index) const {
    const Slot slot = problem.entries.get_slot(batch, entry_start + index);
    return view.get_row(slot.page, slot.index, head);
  }
  float get_weight(int64_t offset) const { return problem.get_weight(offset, head); }

  void compress(int64_t index, float* sums) const {
    const int64_t width = problem.x.get_width();
    fill(sums, width, 0);
    for (int64_t offset = 0; offset < problem.config.compress_block; ++offset) {
      const int64_t token = index * problem.config.compress_stride + offset;
      const float scale = problem.x_scales ? get_token(problem.x_scales, token).get(0) : 1;
      add_row(get_token(problem.x, token), width, get_weight(offset) * scale, sums);
    }
    if (!problem.y_scales) return store_row(sums, width, problem.get_scale(), get_entry(problem.y, index));
    store_row(sums, width, problem.get_scale(), make_float_row(sums));
    quantize_row(make_float_row(sums), width, get_entry(problem.y, index),
                 get_entry(problem.y_scales, index));
  }

  void compute_token_gradient(int64_t index, float* sums) const {
    const int64_t width = problem.x.get_width();
    const int64_t stride = problem.config.compress_stride;
    const Interval entries = problem.get_covering_entries(batch, index);
    fill(sums, width, 0);
    for (int64_t entry_index = entries.begin; entry_index < entries.end; ++entry_index) {
      add_row(get_entry(problem.y, entry_index), width, get_weight(index - entry_index * stride), sums);
    }
    store_row(sums, width, problem.get_scale(), get_token(problem.dx, index));
  }

  double compute_weight_gradient(int64_t offset) const {
    double sum = 0;
    for (int64_t index = 0; index < problem.get_entry_range(batch).end; ++index) {
      sum += dot_rows(get_entry(problem.y, index),
                      get_token(problem.x, index * problem.config.compress_stride + offset),
                      problem.x.get_width());
    }
    return sum;
  }
};

int64_t count_token_bytes(const CompressProblem& problem) {
  return problem.x.shape[2] * problem.x.get_width() * int64_t{sizeof(float)};
}

// Calls `method` for each head and each index in get_range(batch). One call reads `rows_read` rows.
void for_each_row(const CompressProblem& problem, int64_t rows_read,
                  const std::function<Interval(int64_t)>& get_range,
                  void (Windows::*method)(int64_t, float*) const) {
  parallel_for_ranges(problem.tokens.count, rows_read * count_token_bytes(problem), get_range,
                      [&](int64_t batch, Interval range) {
                        Scratch scratch;
                        float* sums = scratch.allocate(pad_to_vectors(problem.x.get_width()));
                        for (int64_t index = range.begin; index < range.end; ++index) {
                          for (int64_t head = 0; head < problem.x.shape[2]; ++head)
                            (Windows{problem, batch, head}.*method)(index, sums);
                        }
                      });
}

// For packed tokens, computes each sequence's first entry in `offsets`, and returns a problem that refers to
// it.
CompressProblem attach_entry_offsets(CompressProblem problem, std::vector<int64_t>& offsets) {
  if (!problem.tokens.offsets) return problem;
  offsets.assign(problem.tokens.count + 1, 0);
  for (int64_t batch = 0; batch < problem.tokens.count; ++batch)
    offsets[batch + 1] = offsets[batch] + problem.get_entry_range(batch).size();
  problem.entries.offsets = View<1>(Tensor(offsets.data(), DType::kInt64, {std::ssize(offsets)}));
  return problem;
}

}  // namespace

void compress(const CompressProblem& argument) {
  std::vector<int64_t> offsets;
  const CompressProblem problem = attach_entry_offsets(argument, offsets);
  for (int64_t i = 0; i < std::ssize(offsets); ++i)
    problem.entry_offsets.get_row().set_integer(i, offsets[i]);
  fill_padding(problem.y, problem.entries, 0);
  for_each_row(
      problem, problem.config.compress_block, [&](int64_t batch) { return problem.get_entry_range(batch); },
      &Windows::compress);
}

void compress_backward(const CompressProblem& argument) {
  std::vector<int64_t> offsets;
  const CompressProblem problem = attach_entry_offsets(argument, offsets);
  const nsa::Config& config = problem.config;
  for_each_row(
      problem, config.compress_block / config.compress_stride,
      [&](int64_t batch) { return Interval{0, problem.tokens[batch].length}; },
      &Windows::compute_token_gradient);
  fill_padding(problem.dx, problem.tokens, 0);
  if (!problem.dweight) return;
  const int64_t heads = problem.x.shape[2];
  parallel_for(config.compress_block * heads,
               problem.x.shape[0] * problem.x.shape[1] * count_token_bytes(problem), [&](int64_t index) {
                 double sum = 0;
                 for (int64_t batch = 0; batch < problem.tokens.count; ++batch) {
                   sum += Windows{problem, batch, index % heads}.compute_weight_gradient(index / heads);
                 }
                 problem.dweight.get_row(index / heads).set(index % heads, static_cast<float>(sum));
               });
}

}  // namespace treadle::cpu::TREADLE_ISA
