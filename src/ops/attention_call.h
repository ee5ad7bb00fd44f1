// The validation and kernel dispatch that dense, sparse and compressed attention share.
#pragma once

#include "core/attention_problem.h"
#include "ops/check.h"

namespace treadle {

// The constructor validates the inputs and builds the AttentionProblem, which the sparse and compressed
// operators then extend. run_forward and run_backward validate the outputs and run the kernel. `check`,
// `options` and all tensors must outlive the call.
class AttentionCall {
 public:
  AttentionCall(const Check& check, NamedTensor q, NamedTensor k, NamedTensor v,
                const AttentionOptions& options);

  AttentionProblem& get_problem() { return problem_; }
  // Register a tensor for the overlap check.
  void add_input(NamedTensor input) { inputs_.push_back(input); }
  void add_output(NamedTensor output) { outputs_.push_back(output); }

  // Validates sequence lengths and block table entries, so it needs the complete problem.
  void check_lengths() const;
  void run_forward(const AttentionResult& result);
  void run_backward(const AttentionResult& result, const AttentionGradients& gradients);

 private:
  void set_sequences();
  void set_score_options();
  void set_masks();
  void set_result(const AttentionResult& result);

  void check_pages(const Sequence& sequence) const;

  const Check& check_;
  NamedTensor q_, k_, v_;
  const AttentionOptions& options_;
  AttentionProblem problem_;
  std::vector<NamedTensor> inputs_;
  std::vector<NamedTensor> outputs_;
};

}  // namespace treadle
