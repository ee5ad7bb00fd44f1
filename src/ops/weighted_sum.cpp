// merge_attention and NSA's gated sum, which share the weighted-sum kernels.

#include "ops/check.h"

namespace treadle {
namespace {

// Builds a WeightedSumProblem. Each add_ method validates its tensors against the dtype and shape of `first`,
// registers them for the overlap check, and returns their views.
class WeightedSumCall {
 public:
  WeightedSumCall(const Check& check, NamedTensor first, WeightedSumProblem::Weights weights)
      : check_(check), prototype_(first.tensor), problem_{weights} {
    check.require_float(first);
    check.require_shape(first, {kAny, kAny, kAny, kAny}, {kAny, kAny, kAny});
  }

  enum Role : uint8_t { kInput, kOutput };

  TokenView add_rows(NamedTensor argument, Role role) {
    check_.require_like(argument, prototype_);
    tensors_[role].push_back(argument);
    return TokenView(argument.tensor);
  }

  TokenView add_lse(NamedTensor argument, Role role) {
    check_.require_tensor(argument, DType::kFloat32, get_lse_shape(prototype_));
    tensors_[role].push_back(argument);
    return make_lse_view(argument.tensor);
  }

  std::vector<WeightedSumProblem::Part> add_parts(std::span<const AttentionPart> arguments,
                                                  std::string_view out_name, std::string_view lse_name,
                                                  Role role) {
    std::vector<WeightedSumProblem::Part> result;
    for (const AttentionPart& part : arguments)
      result.push_back({add_rows({out_name, part.out}, role), add_lse({lse_name, part.lse}, role)});
    return result;
  }

  std::vector<WeightedSumProblem::Part> add_branches(const nsa::Branches& arguments, std::string_view name,
                                                     NamedTensor gates, Role role) {
    check_.require_float(gates, Shape(prototype_).replace_size(-1, std::ssize(arguments)));
    tensors_[role].push_back(gates);
    std::vector<WeightedSumProblem::Part> result;
    TokenView gate(gates.tensor);
    for (const Tensor& branch : arguments) {
      result.push_back({add_rows({name, branch}, role), gate});
      gate.data += gate.strides[3];
    }
    return result;
  }

  WeightedSumProblem& get_problem() { return problem_; }

  void run_kernel() const {
    check_.require_no_overlap(tensors_[kOutput], tensors_[kInput]);
    check_.run_kernel(
        problem_.gradients.empty() ? &Kernels::compute_weighted_sum : &Kernels::compute_weighted_sum_backward,
        problem_);
  }

 private:
  const Check& check_;
  const Tensor& prototype_;
  WeightedSumProblem problem_;
  std::array<std::vector<NamedTensor>, 2> tensors_;  // indexed by Role
};

WeightedSumCall make_merge_call(const Check& check, std::span<const AttentionPart> parts) {
  check.require_true(!parts.empty(), "outs must contain at least one part");
  WeightedSumCall call(check, {"outs", parts[0].out}, WeightedSumProblem::Weights::kSoftmax);
  call.get_problem().parts = call.add_parts(parts, "each of outs", "each of lses", WeightedSumCall::kInput);
  return call;
}

WeightedSumCall make_gated_sum_call(const Check& check, const nsa::Branches& branches, const Tensor& gates) {
  WeightedSumCall call(check, {"branches", branches[0]}, WeightedSumProblem::Weights::kGiven);
  call.get_problem().parts =
      call.add_branches(branches, "the output of each branch", {"gates", gates}, WeightedSumCall::kInput);
  return call;
}

}  // namespace

void merge_attention(std::span<const AttentionPart> parts, const AttentionPart& merged) {
  const Check check("merge_attention");
  WeightedSumCall call = make_merge_call(check, parts);
  call.get_problem().result = {call.add_rows({"out", merged.out}, WeightedSumCall::kOutput),
                               call.add_lse({"lse", merged.lse}, WeightedSumCall::kOutput)};
  call.run_kernel();
}

void merge_attention_backward(std::span<const AttentionPart> parts, const AttentionPart& dmerged,
                              std::span<const AttentionPart> dparts) {
  const Check check("merge_attention_backward");
  WeightedSumCall call = make_merge_call(check, parts);
  check.require_true(dparts.size() == parts.size(), "dparts must contain {} parts, but contains {}",
                     parts.size(), dparts.size());
  call.get_problem().result = {
      call.add_rows({"dout", dmerged.out}, WeightedSumCall::kInput),
      dmerged.lse ? call.add_lse({"dlse", dmerged.lse}, WeightedSumCall::kInput) : TokenView{}};
  call.get_problem().gradients =
      call.add_parts(dparts, "each out of dparts", "each lse of dparts", WeightedSumCall::kOutput);
  call.run_kernel();
}

void nsa::gated_sum(const Branches& branches, const Tensor& gates, const Tensor& out) {
  const Check check("nsa.attention");
  WeightedSumCall call = make_gated_sum_call(check, branches, gates);
  call.get_problem().result.rows = call.add_rows({"out", out}, WeightedSumCall::kOutput);
  call.run_kernel();
}

void nsa::gated_sum_backward(const Branches& branches, const Tensor& gates, const Tensor& dout,
                             const Branches& dbranches, const Tensor& dgates) {
  const Check check("gated_sum_backward");
  WeightedSumCall call = make_gated_sum_call(check, branches, gates);
  call.get_problem().result.rows = call.add_rows({"dout", dout}, WeightedSumCall::kInput);
  call.get_problem().gradients =
      call.add_branches(dbranches, "each of dbranches", {"dgates", dgates}, WeightedSumCall::kOutput);
  call.run_kernel();
}

}  // namespace treadle
