"""`baddbmm` and `bmm`.

The cache blocks span a few hundred elements in M, N and K. Small M and transposed operands select separate
GEMM algorithms.
"""

import math

import pytest
import torch

import treadle
from operators.harness import AccuracyChecker, Call, randn
from support import DTYPES, HALF_DTYPES, assert_output_accurate, assert_same_bits

# (batch, M, K, N)
SHAPES = [
    (3, 64, 64, 64), (2, 67, 33, 131), (1, 530, 70, 45), (1, 45, 70, 1100), (1, 70, 1100, 45),
    (1, 290, 530, 300), (4, 1, 600, 333), (3, 2, 129, 200), (2, 4, 65, 130), (2, 7, 300, 70), (2, 9, 31, 70),
    (3, 300, 200, 1), (2, 40, 1, 40), (600, 1, 50, 1), (2000, 3, 4, 5), (2, 13, 1027, 300),
    (1, 16, 514, 64), (2, 5, 2200, 515),
]  # fmt: skip


def make_matrices(batch, row_count, column_count, dtype=torch.float32, transposed=False):
    return (
        randn(batch, column_count, row_count, dtype=dtype).mT
        if transposed
        else randn(batch, row_count, column_count, dtype=dtype)
    )


def make_baddbmm_call(dtype, shape=(3, 20, 30, 40), **options):
    batch, m, k, n = shape
    operands = {
        "input": make_matrices(batch, m, n, dtype),
        "batch1": make_matrices(batch, m, k, dtype),
        "batch2": make_matrices(batch, k, n, dtype),
    }
    return Call("baddbmm", **operands | options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposes", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_accuracy_across_shapes_and_transposes(check_accuracy, shape, transposes, dtype):
    batch, m, k, n = shape
    batch1 = make_matrices(batch, m, k, dtype, transposes[0] == "T")
    batch2 = make_matrices(batch, k, n, dtype, transposes[1] == "T")
    check_accuracy(make_baddbmm_call(dtype, shape, batch1=batch1, batch2=batch2, beta=-1.5, alpha=0.3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (40,), (20, 1), (20, 40), (3, 1, 1), (3, 1, 40), (1, 20, 40)], ids=str)
def test_input_broadcasts(check_accuracy, shape, dtype):
    check_accuracy(make_baddbmm_call(dtype, input=randn(*shape, dtype=dtype)))


@pytest.mark.parametrize("shape", [(150,), (70, 1), (2, 1, 150), (1, 70, 150)], ids=str)
def test_input_broadcasts_in_the_register_epilogue(check_accuracy, shape):
    check_accuracy(
        make_baddbmm_call(
            torch.bfloat16, (2, 70, 30, 150), input=randn(*shape, dtype=torch.bfloat16), beta=0.5
        )
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_bmm_accuracy_with_broadcast_operand_and_transposed_out(check_accuracy, dtype):
    call = Call(
        "bmm",
        batch1=make_matrices(3, 50, 70, dtype),
        batch2=make_matrices(1, 70, 30, dtype).expand(3, -1, -1),
    )
    check_accuracy(call)
    check_accuracy(call.replace(out=torch.full((3, 30, 50), math.nan, dtype=dtype).mT))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("m", [1, 70])
def test_fp32_output_keeps_accumulator_precision(check_accuracy, m, dtype):
    call = make_baddbmm_call(dtype, (2, m, 700, 90), out_dtype=torch.float32)
    check_accuracy(call)
    check_accuracy(call.replace(out=torch.empty(2, m, 90)))
    check_accuracy(Call("bmm", batch1=call["batch1"], batch2=call["batch2"], out_dtype=torch.float32))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("outlier", ["row", "column", "K channel"])
@pytest.mark.usefixtures("isa")
def test_outliers_do_not_degrade_other_elements(outlier, dtype):
    call = make_baddbmm_call(dtype, (1, 130, 256, 130), beta=0, alpha=1 / 16)
    if outlier == "K channel":
        call["batch1"][:, :, 5] *= 2000
        call["batch2"][:, 5] /= 2000
    else:
        (call["batch1"][:, 0] if outlier == "row" else call["batch2"][:, :, 0]).mul_(2000)
    exact = AccuracyChecker(call, gradients=False).exact.results[0]
    assert_output_accurate(call.run()[0][:, 1:, 1:], exact[:, 1:, 1:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m", [2, 70])
def test_nan_and_inf_reach_only_their_own_row_and_column(check_accuracy, m, dtype):
    call = make_baddbmm_call(dtype, (2, m, 33, 131))
    call["batch1"][0, 1, 32], call["batch2"][1, 0, 130] = math.nan, math.inf
    check_accuracy(call, gradients=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 1, 600, 300), (2, 70, 1100, 90), (2, 130, 40, 150)], ids=str)
@pytest.mark.usefixtures("isa")
def test_out_may_alias_input(shape, dtype):
    call = make_baddbmm_call(dtype, shape, beta=2.0)
    expected = call.run()[0]
    assert treadle.baddbmm(**call.arguments, out=call["input"]) is call["input"]
    assert_same_bits(call["input"], expected)


@pytest.mark.usefixtures("isa")
def test_strided_out_is_not_written_out_of_bounds():
    call, buffer = make_baddbmm_call(torch.float32), torch.full((3, 22, 90), 7.0)
    out = buffer[:, 1:21, 5:85:2]
    treadle.baddbmm(**call.arguments, out=out)
    assert_output_accurate(out, AccuracyChecker(call).exact.results[0])
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 70])
def test_beta_zero_reads_neither_input_nor_out(library, size, dtype):
    ones, garbage = torch.ones(1, size, size, dtype=dtype), torch.full((1, size, size), math.nan, dtype=dtype)
    assert (library.baddbmm(garbage, ones, ones, beta=0) == size).all()
    assert (library.baddbmm(garbage, ones, ones, beta=0, out=garbage.clone()) == size).all()
    assert (library.baddbmm(garbage, ones, ones, beta=0, out=garbage) == size).all()


@pytest.mark.parametrize(("beta", "expected"), [(2, 6), (0, 0)])
def test_alpha_zero_reads_neither_batch(library, beta, expected):
    threes, garbage = (torch.full((1, 32, 32), value, dtype=torch.bfloat16) for value in (3, math.nan))
    assert (library.baddbmm(threes, garbage, garbage, beta=beta, alpha=0) == expected).all()


@pytest.mark.parametrize("alpha", [1, math.inf])
def test_zero_k_returns_the_scaled_input(library, alpha):
    out = library.baddbmm(torch.full((2, 3, 4), 3.0), randn(2, 3, 0), randn(2, 0, 4), beta=2, alpha=alpha)
    assert (out == 6).all()


def test_unread_operands_get_zero_gradients(check_accuracy):
    call = make_baddbmm_call(torch.float32)
    check_accuracy(call.replace(beta=0, input=call["input"] * math.nan))
    check_accuracy(call.replace(alpha=0, batch1=call["batch1"] * math.nan, batch2=call["batch2"] * math.nan))


@pytest.mark.parametrize(("dtype", "ulp"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
@pytest.mark.usefixtures("isa")
def test_sums_are_rounded_once_to_nearest_even(dtype, ulp):
    terms = torch.tensor([[1, ulp / 2, 0], [1, ulp, ulp / 2], [1, ulp / 2, ulp / 64]], dtype=dtype)
    out = treadle.bmm(terms[None], torch.ones(1, 3, 40, dtype=dtype))
    assert (out[0] == torch.tensor([[1], [1 + 2 * ulp], [1 + ulp]])).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64])
def test_unsupported_dtypes_fall_back_to_pytorch(dtype):
    input, batch1, batch2 = ((5 * randn(2, 6, 6)).to(dtype) for _ in range(3))
    expected = torch.baddbmm(input, batch1, batch2, beta=2, alpha=3)
    assert torch.equal(treadle.baddbmm(input, batch1, batch2, beta=2, alpha=3), expected)
    assert torch.equal(treadle.bmm(batch1, batch2), torch.bmm(batch1, batch2))
