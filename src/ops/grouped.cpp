#include "treadle/grouped.h"

#include "ops/check.h"

namespace treadle {
namespace {

void check_group_values(const Check& check, NamedTensor rows, NamedTensor argument, bool are_ends) {
  const Row values = View<1>(argument.tensor).get_row();
  const int64_t row_count = rows.tensor.size(0);
  int64_t end = 0;
  for (int64_t group = 0; group < argument.tensor.size(0); ++group) {
    const int64_t base = are_ends ? 0 : end;
    const int64_t value = values.get_integer(group);
    check.require_true(
        value >= end - base && value <= row_count - base,
        "{}[{}] is {}, but must be from {} to {}, because the preceding groups cover {} of the {} rows of {}",
        argument.name, group, value, end - base, row_count - base, end, row_count, rows.name);
    end = base + value;
  }
  check.require_true(end == row_count, "{} covers {} rows, but {} has {}", argument.name, end, rows.name,
                     row_count);
}

// Validates the matrix `rows` and its partition `groups`.
RowGroups validate_row_groups(const Check& check, NamedTensor rows, const Groups& groups) {
  check.require_float(rows);
  check.require_true(!groups.ends != !groups.sizes,
                     "exactly one of ends and sizes must be given for {} of shape {}", rows.name,
                     Shape(rows.tensor));
  check.require_shape(rows, {kAny, kAny});
  const NamedTensor argument =
      groups.ends ? NamedTensor{"ends", groups.ends} : NamedTensor{"sizes", groups.sizes};
  check.require_integer(argument, {kAny});
  if (check.can_read_values()) check_group_values(check, rows, argument, static_cast<bool>(groups.ends));
  return {argument.tensor.size(0), View<1>(groups.ends), View<1>(groups.sizes)};
}

}  // namespace

void grouped_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias, const Groups& groups,
                    const Tensor& out) {
  const Check check("grouped_matmul");
  const RowGroups rows = validate_row_groups(check, {"x", x}, groups);
  check.require_tensor({"weight", weight}, x.dtype, {rows.count, x.size(1), kAny});
  if (bias) check.require_float({"bias", bias}, {rows.count, weight.size(2)});
  check.require_tensor({"out", out}, x.dtype, {x.size(0), weight.size(2)});
  check.require_no_overlap(
      {{"out", out}},
      {{"x", x}, {"weight", weight}, {"bias", bias}, {"ends", groups.ends}, {"sizes", groups.sizes}});
  check.run_kernel(&Kernels::grouped_matmul,
                   GroupedProblem{rows, View<3>(x), View<3>(out), View<2>(bias), View<3>(weight)});
}

void grouped_matmul_weight_grad(const Tensor& x, const Tensor& grad, const Groups& groups,
                                const Tensor& dweight) {
  const Check check("grouped_matmul_weight_grad");
  const RowGroups rows = validate_row_groups(check, {"x", x}, groups);
  check.require_tensor({"grad", grad}, x.dtype, {x.size(0), kAny});
  check.require_tensor({"dweight", dweight}, x.dtype, {rows.count, x.size(1), grad.size(1)});
  check.require_no_overlap({{"dweight", dweight}},
                           {{"x", x}, {"grad", grad}, {"ends", groups.ends}, {"sizes", groups.sizes}});
  check.run_kernel(&Kernels::grouped_matmul_weight_grad,
                   GroupedProblem{rows, View<3>(x), View<3>(grad), {}, View<3>(dweight)});
}

void grouped_bias_add(const Tensor& x, const Tensor& bias, const Groups& groups, const Tensor& out) {
  const Check check("grouped_bias_add");
  const RowGroups rows = validate_row_groups(check, {"x", x}, groups);
  check.require_float({"bias", bias}, {rows.count, x.size(1)});
  check.require_like({"out", out}, x);
  check.require_no_overlap({{"out", out}},
                           {{"x", x}, {"bias", bias}, {"ends", groups.ends}, {"sizes", groups.sizes}});
  check.run_kernel(&Kernels::grouped_bias_add, GroupedProblem{rows, View<3>(x), View<3>(out), View<2>(bias)});
}

void grouped_bias_add_grad(const Tensor& grad, const Groups& groups, const Tensor& dbias) {
  const Check check("grouped_bias_add_grad");
  check.require_float({"grad", grad});
  const bool is_batched = grad.rank == 3 && !groups.ends && !groups.sizes;
  const RowGroups rows =
      is_batched ? RowGroups{grad.size(0)} : validate_row_groups(check, {"grad", grad}, groups);
  check.require_float({"dbias (or out_dtype)", dbias});
  check.require_shape({"dbias", dbias}, {rows.count, grad.size(-1)});
  check.require_no_overlap({{"dbias", dbias}},
                           {{"grad", grad}, {"ends", groups.ends}, {"sizes", groups.sizes}});
  check.run_kernel(&Kernels::grouped_bias_add_grad, GroupedProblem{rows, {}, View<3>(grad), View<2>(dbias)});
}

}  // namespace treadle
