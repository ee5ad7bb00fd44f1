"""GEMM accuracy on inputs that stress int16 quantization, at a shape that selects the int16 compute type.

Each function in `DISTORTIONS` modifies the operands of `input + a @ b` in place.
"""

import math

import pytest
import torch

import treadle
from operators.harness import AccuracyChecker, Call, randn
from support import assert_output_accurate, assert_same_bits

M, K, N = 150, 600, 200
OUTLIER_ROWS, OUTLIER_COLUMNS = [3, 77, 149], [0, 100, 130, 199]
HALF_K = K // 2

pytestmark = pytest.mark.usefixtures("isa")


def cancel_all_sums(a, b, _input):
    """The two halves of K have opposite sums. Their quantization blocks differ, so their errors remain."""
    a[:, HALF_K:], b[HALF_K:] = a[:, :HALF_K], -b[:HALF_K]
    a[:, 0] += 0.1


def cancel_row_sums(a, b, _input):
    a[OUTLIER_ROWS, HALF_K:], b[HALF_K:] = a[OUTLIER_ROWS, :HALF_K], -b[:HALF_K]
    a[:, 0] += 0.1


def cancel_column_sums(a, b, _input):
    a[:, HALF_K:], b[HALF_K:, OUTLIER_COLUMNS] = a[:, :HALF_K], -b[:HALF_K, OUTLIER_COLUMNS]
    b[0] += 0.1


def cancel_sums_with_input(a, b, input):
    input.copy_(-(a.double() @ b.double()))


def scale_channels_with_zero_weights(a, b, _input):
    a[:, 5] *= 300
    a[:, 6] *= 300
    b[5:7, OUTLIER_COLUMNS] = 0


def set_one_hot_rows(a, _b, _input):
    a[OUTLIER_ROWS] = torch.eye(K)[[5, 300, 599]].to(a.dtype)


def set_one_hot_rows_with_zero_terms(a, b, _input):
    set_one_hot_rows(a, b, _input)
    a[OUTLIER_ROWS, 7], a[OUTLIER_ROWS, 301], a[OUTLIER_ROWS, 598], b[[7, 301, 598]] = 1, 1, 1, 0


def set_elements_that_quantize_to_zero(a, b, _input):
    a[:], b[:] = 3e-5, 1 + b / 10
    for k_start in range(0, K, 128):
        a[:, k_start : k_start + 2] = 1
        b[k_start : k_start + 2] *= 0.15


def set_one_hot_columns(_a, b, _input):
    b[:, OUTLIER_COLUMNS] = torch.eye(K)[:, [5, 6, 300, 599]].to(b.dtype)


def zero_rows_and_columns(a, b, _input):
    a[OUTLIER_ROWS], a[100:140], b[:, OUTLIER_COLUMNS] = 0, 0, 0


def apply_extreme_scales(a, b, _input):
    a[OUTLIER_ROWS] *= 1e-25
    b[:, OUTLIER_COLUMNS] *= 1e25


def insert_nan_and_inf(a, b, _input):
    a[OUTLIER_ROWS[0]], a[OUTLIER_ROWS[1], 400], b[7, OUTLIER_COLUMNS[1]] = 0, math.nan, math.inf


DISTORTIONS = [
    cancel_all_sums, cancel_row_sums, cancel_column_sums, cancel_sums_with_input,
    scale_channels_with_zero_weights, set_one_hot_rows, set_one_hot_columns, zero_rows_and_columns,
    apply_extreme_scales, insert_nan_and_inf, set_one_hot_rows_with_zero_terms,
    set_elements_that_quantize_to_zero,
]  # fmt: skip


def make_distorted_call(distort=lambda *_: None):
    a, b = randn(M, K, dtype=torch.bfloat16), randn(K, N, dtype=torch.bfloat16)
    input = torch.zeros(M, N, dtype=torch.bfloat16)
    distort(a, b, input)
    return Call("baddbmm", input=input[None], batch1=a[None], batch2=b[None], beta=int(input.any()))


@pytest.mark.parametrize("distort", DISTORTIONS)
def test_accuracy_overall_and_in_outlier_rows_and_columns(distort):
    call = make_distorted_call(distort)
    out, exact = call.run()[0][0], AccuracyChecker(call, gradients=False).exact.results[0][0]
    assert_output_accurate(out, exact)
    assert_output_accurate(out[OUTLIER_ROWS], exact[OUTLIER_ROWS], "rows")
    assert_output_accurate(out[:, OUTLIER_COLUMNS], exact[:, OUTLIER_COLUMNS], "columns")


@pytest.mark.cpu_only
@pytest.mark.parametrize("distort", [cancel_row_sums, cancel_column_sums])
def test_same_bits_in_place_and_at_any_thread_count(distort):
    call = make_distorted_call(distort).replace(input=randn(1, M, N, dtype=torch.bfloat16) / 100, beta=2)
    expected = call.run()[0]
    for thread_count in (1, 7):
        torch.set_num_threads(thread_count)
        assert_same_bits(call.replace(out=call["input"]).run()[0], expected)


@pytest.mark.cpu_only
@pytest.mark.parametrize("distort", [lambda *_: None, zero_rows_and_columns], ids=["gaussian", "zeros"])
def test_gaussian_inputs_need_no_fp32_fallback(distort):
    if treadle.cpu_path() not in ("avx2", "avx512_vnni"):
        pytest.skip("this ISA has no int16 compute type")
    pair_gemm_count, fp32_gemm_count = treadle._core.get_gemm_counts()
    make_distorted_call(distort).run()
    assert treadle._core.get_gemm_counts()[0] > pair_gemm_count
    assert treadle._core.get_gemm_counts()[1] == fp32_gemm_count
