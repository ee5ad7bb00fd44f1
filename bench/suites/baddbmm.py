"""Batched GEMM."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.case import Case, Implementation, Row
from bench.shapes import format_dtype_suffix, make_random_tensor
from bench.targets import TREADLE, make_compute_bound_target, require_speedup

TORCH = "torch.baddbmm"
ALPHA = 0.125


def make_baddbmm_case(sizes: tuple[int, int, int, int], dtype: torch.dtype, scores: bool = False) -> Case:
    """`sizes` is (batch, M, N, K). `scores` selects the form of Q @ K^T: beta 0 and a transposed B."""
    batch, m, n, k = sizes
    bias, a = make_random_tensor(batch, m, n, dtype=dtype), make_random_tensor(batch, m, k, dtype=dtype)
    b = (
        make_random_tensor(batch, n, k, dtype=dtype).mT
        if scores
        else make_random_tensor(batch, k, n, dtype=dtype)
    )
    factors = {"beta": 0 if scores else 1, "alpha": ALPHA}

    def run_in_fp32() -> Tensor:
        if scores:
            return torch.bmm(a.float().mul_(ALPHA), b.float()).to(dtype)
        return bias.float().baddbmm_(a.float(), b.float(), **factors).to(dtype)

    def sample(tensor: Tensor) -> Tensor:
        return tensor[:: max(1, batch // 4)]

    baselines = [
        Implementation.from_callable(TORCH, partial(torch.baddbmm, bias, a, b, **factors), always_repeat=True)
    ]
    is_fp32 = dtype == torch.float32
    is_compute_bound = m > 1 and not is_fp32  # M = 1 is a GEMV, bound by reading B.
    return Case(
        treadle=Implementation.from_callable(TREADLE, partial(treadle.baddbmm, bias, a, b, **factors)),
        baselines=baselines
        if is_fp32
        else [*baselines, Implementation.from_callable(f"{TORCH} in fp32", run_in_fp32)],
        compute_expected=lambda: torch.baddbmm(*(sample(x).double() for x in (bias, a, b)), **factors),
        sample=sample,
        flops=2.0 * batch * m * n * k,
        target=make_compute_bound_target(3, TORCH, dtype) if is_compute_bound else require_speedup(1),
        note=lambda seconds: f"{seconds[TORCH] / seconds[TREADLE]:.2f}x {TORCH}" if TORCH in seconds else "",
    )


def make_rows() -> Iterator[Row]:
    """Batch x M x N x K. "Scores" is the form of Q @ K^T in attention: beta 0 and a transposed B."""
    examples = [(32, 512, 512, 128), (96, 128, 128, 64), (4096, 16, 16, 16)]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        problems = [(sizes, False) for sizes in (*examples, (24, 200, 333, 80))]
        for sizes, scores in (*problems, (examples[0], True), ((64, 1, 1024, 128), True)):
            name = "x".join(map(str, sizes)) + ", scores" * scores + format_dtype_suffix(dtype)
            yield Row(name, partial(make_baddbmm_case, sizes, dtype, scores))
