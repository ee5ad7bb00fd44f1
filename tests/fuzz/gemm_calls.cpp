// Calls of the batched GEMM and the grouped operators.

#include "calls.h"
#include "treadle/grouped.h"
#include "treadle/matmul.h"

namespace treadle::fuzz {
namespace {

struct GroupedRows {
  int64_t group_count;
  int64_t row_count = 0;
  Groups groups;

  explicit GroupedRows(ArgumentGenerator& generator) : group_count(generator.draw_size(4)) {
    Sizes sizes;
    Sizes ends;
    for (int64_t group = 0; group < group_count; ++group) {
      sizes.push_back(generator.draw_size(10, 600));
      ends.push_back(row_count += sizes.back());
    }
    const bool has_ends = generator.draw_one_in(2);
    if (has_ends != generator.draw_one_in(64)) groups.ends = generator.make_indices(ends);
    if (!has_ends) groups.sizes = generator.make_indices(sizes);
  }
};

}  // namespace

void call_baddbmm(ArgumentGenerator& generator) {
  const DType dtype = generator.draw_float_dtype();
  const DType out_dtype = generator.draw_one_in(3) ? DType::kFloat32 : dtype;
  const int64_t inner_size = generator.draw_size(17, 1100);
  const Sizes shape = {generator.draw_size(3), generator.draw_size(12, 140), generator.draw_size(20, 140)};
  const Tensor batch1 = generator.make_input(dtype, {shape[0], shape[1], inner_size});
  const Tensor batch2 = generator.make_input(dtype, {shape[0], inner_size, shape[2]});
  const Tensor out = generator.make_output(out_dtype, shape);
  if (generator.draw_one_in(4)) return bmm(batch1, batch2, out);
  Sizes broadcast(shape.begin() + generator.draw_integer(0, 3), shape.end());
  for (int64_t& size : broadcast) size = generator.draw_one_in(3) ? 1 : size;
  const Tensor input = generator.draw_one_in(4)
                           ? out
                           : generator.make_input(generator.draw_one_in(2) ? out_dtype : dtype, broadcast);
  const double beta = generator.mutate_real(0.5);
  baddbmm(input, batch1, batch2, out, beta, generator.mutate_real(2));
}

void call_grouped_matmul(ArgumentGenerator& generator) {
  const DType dtype = generator.draw_float_dtype();
  const Sizes widths = {generator.draw_size(17, 140), generator.draw_size(20, 140)};
  const auto [group_count, row_count, groups] = GroupedRows(generator);
  const Tensor x = generator.make_input(dtype, {row_count, widths[0]});
  if (generator.draw_one_in(2)) {
    const Tensor grad = generator.make_input(dtype, {row_count, widths[1]});
    return grouped_matmul_weight_grad(x, grad, groups,
                                      generator.make_output(dtype, {group_count, widths[0], widths[1]}));
  }
  const Tensor weight = generator.make_input(dtype, {group_count, widths[0], widths[1]});
  const Tensor bias = generator.make_optional_input(generator.draw_float_dtype(), {group_count, widths[1]});
  grouped_matmul(x, weight, bias, groups, generator.make_output(dtype, {row_count, widths[1]}));
}

void call_grouped_bias(ArgumentGenerator& generator) {
  const DType dtype = generator.draw_float_dtype();
  const DType bias_dtype = generator.draw_float_dtype();
  const int64_t width = generator.draw_size(40, 140);
  const auto [group_count, row_count, groups] = GroupedRows(generator);
  const bool is_batched = generator.draw_one_in(4);
  const Tensor x = generator.make_input(
      dtype, is_batched ? Sizes{group_count, row_count, width} : Sizes{row_count, width});
  if (is_batched || generator.draw_one_in(2))
    return grouped_bias_add_grad(x, is_batched ? Groups{} : groups,
                                 generator.make_output(bias_dtype, {group_count, width}));
  const Tensor bias = generator.make_input(bias_dtype, {group_count, width});
  grouped_bias_add(x, bias, groups, generator.make_output(dtype, {row_count, width}));
}

}  // namespace treadle::fuzz
