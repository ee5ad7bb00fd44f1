"""Linear layers in every weight format."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from bench.case import Case, CaseGroup, Implementation, Row, Run, get_shared_inputs
from bench.experts import make_random_weight
from bench.formats import (
    ACTIVATION_LABELS,
    INT8_ACTIVATION_TOLERANCE,
    Weight,
    convert_to_float,
    convert_weight,
    cycle_weight_copies,
    list_tensors,
)
from bench.machine import count_bytes, cycle_copies
from bench.shapes import make_random_tensor
from bench.suites.grouped import SAMPLED_COLUMNS, sample_columns
from bench.targets import TREADLE, make_roofline_target

FORMATS = ("bf16", "mxfp4", "fp8", "int8")
MXFP4_BLOCK_SIZE = 32
#: Row counts by (N, K): gpt-oss, SmolLM2-135M, DeepSeek-V3, odd numbers of MXFP4 blocks, and odd sizes.
ROW_COUNTS = {
    (2880, 2880): (1, 2, 4, 16, 64, 512, 4096),
    (1536, 576): (1, 16, 512, 4096),
    (2048, 7168): (1, 16, 512),
    (3001, 1056): (1, 7, 333),
    (1001, 1003): (1, 7, 333),
}
#: Above this, a bf16 GEMM takes PyTorch seconds on a processor without bf16 instructions.
SLOW_BF16_FLOPS = 5e9


class LinearWeights:
    """One random weight, and cold copies of it that are made on first use."""

    def __init__(self, n: int, k: int) -> None:
        self._weight = make_random_weight(n, k)
        self._copies: dict[str, Iterator[tuple[Weight, ...]]] = {}

    def cycle_format(self, format_name: str) -> Iterator[tuple[Weight, ...]]:
        if format_name not in self._copies:
            self._copies[format_name] = cycle_weight_copies(convert_weight(self._weight, format_name))
        return self._copies[format_name]

    @cached_property
    def fp32_copies(self) -> Iterator[tuple[Tensor, ...]]:
        return cycle_copies(self._weight.float())


def make_baselines(
    x: Tensor, weights: LinearWeights, flops: float, same_result: bool
) -> list[Implementation]:
    def prepare_bf16() -> Run:
        copies = weights.cycle_format("bf16")
        return lambda: F.linear(x, *next(copies))

    def prepare_fp32() -> Run:
        copies = weights.fp32_copies
        return lambda: F.linear(x.float(), *next(copies)).bfloat16()

    return [
        Implementation("F.linear", prepare_bf16, slow=flops > SLOW_BF16_FLOPS, same_result=same_result),
        Implementation("F.linear in fp32", prepare_fp32, same_result=same_result),
    ]


def make_cases(n: int, k: int, format_name: str, row_count: int) -> CaseGroup:
    weights = get_shared_inputs(LinearWeights, n, k)
    x, copies = make_random_tensor(row_count, k), weights.cycle_format(format_name)
    (weight,) = next(copies)
    flops = 2.0 * row_count * n * k
    baselines = make_baselines(x, weights, flops, same_result=format_name == "bf16")
    expected = x.double() @ convert_to_float(weight, torch.float32)[-SAMPLED_COLUMNS:].double().T

    def make_case(activation_format: str | None) -> Case:
        return Case(
            treadle=Implementation.from_callable(
                TREADLE, lambda: treadle.linear(x, *next(copies), activation_format=activation_format)
            ),
            baselines=baselines,
            compute_expected=lambda: expected,
            sample=sample_columns,
            tolerance=INT8_ACTIVATION_TOLERANCE if activation_format else None,
            flops=flops,
            traffic=count_bytes(*list_tensors(weight)) + row_count * (n + k) * x.itemsize,
            target=make_roofline_target(row_count, (format_name, activation_format) == ("mxfp4", "int8")),
        )

    if format_name == "bf16":
        return {"": make_case(None)}
    return {label: make_case(activation_format) for activation_format, label in ACTIVATION_LABELS.items()}


def make_rows() -> Iterator[Row]:
    """`linear` on an NxK weight that is read from DRAM. fp8 has 128x128 blocks, and int8 a scale per row.
    PyTorch multiplies by the unquantized weight, which is converted to fp32 before timing."""
    for (n, k), row_counts in ROW_COUNTS.items():
        for format_name in FORMATS:
            if format_name == "mxfp4" and k % MXFP4_BLOCK_SIZE:
                continue
            for row_count in row_counts:
                name = f"{n}x{k}, {format_name}, {row_count} row{'s' * (row_count > 1)}"
                yield Row(name, partial(make_cases, n, k, format_name, row_count))
