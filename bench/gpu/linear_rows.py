"""The GPU workloads of `linear` and `apply_moe`, with their targets on an H100."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from bench.case import Case, Implementation, Row, get_shared_inputs
from bench.experts import ExpertShape, make_random_weight
from bench.formats import Weight, convert_to_float, convert_weight, cycle_weight_copies, list_tensors
from bench.machine import count_bytes
from bench.shapes import make_random_tensor
from bench.suites import moe
from bench.suites.grouped import SAMPLED_COLUMNS, sample_columns
from bench.targets import TREADLE, require_bandwidth_fraction, require_peak_fraction, require_speedup

QUANTIZED_FORMATS = ("mxfp4", "fp8", "int8")
#: Row counts by (N, K): DeepSeek-V3's dense MLP, and a small weight whose width is no multiple of a tile.
ROW_COUNTS = {(18432, 7168): (1, 8, 32, 128, 512, 4096), (2880, 2880): (1, 32, 4096)}
TOKEN_COUNTS = (1, 64, 8192)
GROUPED_MM_LAYER = "layer on grouped_mm"
#: The layer on `grouped_mm` and Treadle's float experts round four intermediate results to bf16.
LAYER_TOLERANCE = 8e-3


def scale_width(width: int, size_divisor: int) -> int:
    """Returns `width / size_divisor`, as whole MXFP4 blocks."""
    return max(1, width // size_divisor // 32) * 32


def scale_counts(counts: tuple[int, ...], size_divisor: int) -> list[int]:
    return sorted({max(1, count // size_divisor) for count in counts})


def cycle_weight(weight: Weight, is_cold: bool) -> Iterator[tuple[Weight, ...]]:
    return cycle_weight_copies(weight) if is_cold else itertools.repeat((weight,))


def make_linear_case(n: int, k: int, format_name: str, row_count: int, is_cold: bool) -> Case:
    x, weight = make_random_tensor(row_count, k), convert_weight(make_random_weight(n, k), format_name)
    copies = cycle_weight(weight, is_cold)
    dequantized_copies = cycle_weight(convert_to_float(weight, x.dtype), is_cold)
    bandwidth_target = require_bandwidth_fraction(0.85)
    return Case(
        treadle=Implementation.from_callable(TREADLE, lambda: treadle.linear(x, *next(copies))),
        baselines=[
            Implementation.from_callable("cuBLAS on bf16", lambda: F.linear(x, *next(dequantized_copies))),
            Implementation.from_callable(
                "dequantize, then cuBLAS", lambda: F.linear(x, convert_to_float(*next(copies), x.dtype))
            ),
        ],
        compute_expected=lambda: (
            x.double() @ convert_to_float(weight, torch.float32)[-SAMPLED_COLUMNS:].double().T
        ),
        sample=sample_columns,
        flops=2.0 * row_count * n * k,
        traffic=count_bytes(*list_tensors(weight)) + row_count * (n + k) * x.itemsize,
        target=bandwidth_target if row_count == 1 else bandwidth_target | require_peak_fraction(0.6),
    )


def run_grouped_mm_layer(layer: moe.Layer, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """The expert layer on bf16 weights in plain PyTorch. Nothing in it synchronizes with the host."""
    experts, order = indices.flatten().sort()
    expert_range = torch.arange(layer.shape.expert_count, dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, expert_range, right=True, out_int32=True)

    def project(rows: Tensor, index: int) -> Tensor:
        out, bias = F.grouped_mm(rows, layer.bf16_weights[index].mT, offs=ends), layer.biases[index]
        return out if bias is None else out.add_(bias[experts])

    rows = project(moe.apply_activation(project(x[order // indices.shape[1]], 0), layer.shape.activation), 1)
    slots = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, indices.shape)
    return torch.bmm(weights[:, None].to(x.dtype), slots)[:, 0]


def make_moe_case(shape: ExpertShape, format_name: str, token_count: int) -> Case:
    layer = get_shared_inputs(moe.Layer, shape, format_name)
    x, routing = make_random_tensor(token_count, shape.hidden_size), moe.Routing(shape, token_count)
    _ = layer.bf16_weights  # Builds them here, where the GPU is the default device.

    def run_treadle(*inputs: Tensor) -> Tensor:
        return treadle.apply_moe(*inputs, *layer.weights, *layer.biases, activation=shape.activation)

    weight_bytes = count_bytes(*list_tensors(*layer.weights)) * routing.active_count / shape.expert_count
    return Case(
        treadle=Implementation.from_callable(TREADLE, moe.bind_routing(run_treadle, x, routing)),
        baselines=[
            Implementation.from_callable(
                GROUPED_MM_LAYER, moe.bind_routing(partial(run_grouped_mm_layer, layer), x, routing)
            )
        ],
        compute_expected=lambda: moe.compute_first_token(layer, x, routing),
        sample=lambda out: out[0],
        tolerance=LAYER_TOLERANCE,
        flops=2.0 * token_count * shape.slot_count * shape.parameters_per_expert,
        traffic=weight_bytes + 2 * x.nbytes,
        target=require_speedup(1.5, GROUPED_MM_LAYER),
    )


def make_rows(size_divisor: int) -> Iterator[Row]:
    """`size_divisor` divides the widths, and the row and token counts."""
    for (widths, row_counts), format_name in itertools.product(ROW_COUNTS.items(), QUANTIZED_FORMATS):
        n, k = (scale_width(width, size_divisor) for width in widths)
        for row_count in scale_counts(row_counts, size_divisor):
            build = partial(make_linear_case, n, k, format_name, row_count, is_cold=size_divisor == 1)
            yield Row(f"linear, {n}x{k}, {format_name}, {row_count} row{'s' * (row_count > 1)}", build)
    for (name, full_shape), format_name in itertools.product(moe.SHAPES.items(), ("bf16", "mxfp4")):
        shape = replace(
            full_shape,
            hidden_size=scale_width(full_shape.hidden_size, size_divisor),
            intermediate_size=scale_width(full_shape.intermediate_size, size_divisor),
        )
        for token_count in scale_counts(TOKEN_COUNTS, size_divisor):
            build = partial(make_moe_case, shape, format_name, token_count)
            yield Row(
                f"apply_moe, {name}, {format_name}, {token_count} token{'s' * (token_count > 1)}", build
            )
