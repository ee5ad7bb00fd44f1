"""The mixture-of-experts operators: `grouped_matmul`, `grouped_bias_add` and `grouped_bias_add_grad`."""

import math

import pytest
import torch

from operators.harness import Call, make_int32, randn
from support import DTYPES, HALF_DTYPES

GROUP_SIZES = {
    "uneven": [70, 1, 0, 2, 133, 4, 7, 9, 0],
    "one group": [600],
    "empty at the start": [0, 0, 33],
    "decode": [1, 0, 0, 1, 2, 0, 1, 1],
    "many": [index % 4 for index in range(150)],
}


def make_group_argument(sizes, argument_name):
    return (
        {"sizes": make_int32(sizes)} if argument_name == "sizes" else {"ends": torch.tensor(sizes).cumsum(0)}
    )


def make_matmul_call(sizes, k, n, dtype, *, transposed=False, argument_name="sizes"):
    weight = randn(len(sizes), k, n, dtype=dtype)
    return Call(
        "grouped_matmul",
        x=randn(sum(sizes), k, dtype=dtype),
        weight=weight.mT.contiguous().mT if transposed else weight,
        bias=randn(len(sizes), n, dtype=dtype),
        **make_group_argument(sizes, argument_name),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
@pytest.mark.parametrize(
    ("grouping", "argument_name"), list(zip(GROUP_SIZES, ["sizes", "ends"] * 3, strict=False))
)
def test_matmul_accuracy_across_group_sizes(check_accuracy, grouping, argument_name, transposed, dtype):
    call = make_matmul_call(
        GROUP_SIZES[grouping], 40, 75, dtype, transposed=transposed, argument_name=argument_name
    )
    check_accuracy(call)
    check_accuracy(call.replace(bias=None), gradients=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
@pytest.mark.parametrize(("k", "n"), [(1025, 33), (0, 33), (1, 50), (200, 1), (17, 1100), (300, 290)])
def test_matmul_accuracy_across_k_and_n(check_accuracy, k, n, transposed, dtype):
    check_accuracy(make_matmul_call([150, 3, 0, 1, 60], k, n, dtype, transposed=transposed))


def test_matmul_with_zero_k_returns_the_bias(library):
    call = make_matmul_call([3, 0, 5], 0, 6, torch.bfloat16)
    assert torch.equal(library.grouped_matmul(**call.arguments), call["bias"][[0] * 3 + [2] * 5])


def test_empty_expert_is_never_read_and_gets_zero_gradients(library):
    call = make_matmul_call([3, 0, 5], 8, 6, torch.float32)
    call["weight"][1], call["bias"][1] = math.nan, math.nan
    evaluation = call.evaluate(library.grouped_matmul)
    assert all(x.isfinite().all() for x in (*evaluation.results, *evaluation.gradients.values()))
    assert (evaluation.gradients["weight"][1] == 0).all()
    assert (evaluation.gradients["bias"][1] == 0).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("argument_name", ["sizes", "ends"])
@pytest.mark.parametrize("grouping", GROUP_SIZES)
def test_bias_add_and_bias_gradient_accuracy(check_accuracy, grouping, argument_name, dtype):
    sizes = GROUP_SIZES[grouping]
    x, bias = randn(sum(sizes), 333, dtype=dtype), randn(len(sizes), 333, dtype=dtype)
    check_accuracy(Call("grouped_bias_add", x=x, bias=bias, **make_group_argument(sizes, argument_name)))
    check_accuracy(Call("grouped_bias_add_grad", grad=x, **make_group_argument(sizes, argument_name)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(5, 70, 130), (300, 3, 1), (1, 9000, 150), (2, 5, 5000), (4, 0, 9)], ids=str
)
def test_bias_gradient_of_equal_groups(check_accuracy, shape, dtype):
    check_accuracy(Call("grouped_bias_add_grad", grad=randn(*shape, dtype=dtype)))


def test_bias_gradient_of_thousands_of_groups(check_accuracy):
    sizes = torch.randint(3, (5000,))
    check_accuracy(Call("grouped_bias_add_grad", grad=randn(int(sizes.sum()), 7), sizes=sizes))


def test_bias_gradient_of_a_large_group_does_not_accumulate_error(check_accuracy):
    check_accuracy(
        Call("grouped_bias_add_grad", grad=torch.full((200_000, 8), 0.1), sizes=make_int32([3, 199_997]))
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_bias_gradient_in_another_dtype(check_accuracy, dtype):
    call = Call("grouped_bias_add_grad", grad=randn(500, 200), sizes=make_int32([100, 0, 400]))
    check_accuracy(call.to(dtype).replace(out_dtype=torch.float32))
    check_accuracy(call.replace(out_dtype=dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_long_16_bit_sum_does_not_saturate(library, dtype):
    ones, sizes = torch.ones(4096, 3, dtype=dtype), make_int32([4096])
    assert (library.grouped_bias_add_grad(ones, sizes=sizes) == 4096).all()
    weight, bias = (torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in [(1, 3, 3), (1, 3)])
    hidden = library.grouped_matmul(ones, weight, bias, sizes=sizes)
    library.grouped_bias_add(hidden, bias, sizes=sizes).sum().backward()
    assert (weight.grad == 4096).all()
    assert (bias.grad == 2 * 4096).all()


@pytest.mark.parametrize("argument_name", ["sizes", "ends"])
def test_bias_gradient_of_ones_is_the_group_size(library, argument_name):
    sums = library.grouped_bias_add_grad(
        torch.ones(40, 10), **make_group_argument([5, 15, 10, 10], argument_name)
    )
    assert sums.tolist() == [[size] * 10 for size in (5, 15, 10, 10)]
