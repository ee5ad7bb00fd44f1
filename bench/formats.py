"""Weights in any storage format: float tensors and `QuantizedTensor`s."""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import treadle
from bench.machine import count_copies
from treadle import QuantizedTensor

Weight = Tensor | QuantizedTensor

#: Table labels by `activation_format`.
ACTIVATION_LABELS = {None: "exact activations", "int8": "int8 activations"}
#: Rounding normal values to int8 in blocks of 32 gives a relative L2 error of about 5e-3 per GEMM.
INT8_ACTIVATION_TOLERANCE = 1e-2
FP8_BLOCK_SHAPE = (128, 128)


def convert_weight(weight: Tensor, format_name: str) -> Weight:
    """Returns the bf16 `weight` in "bf16", "mxfp4", "fp8" with 128x128 blocks, or "int8" with row scales."""
    if format_name == "bf16":
        return weight
    return treadle.quantize_tensor(
        weight, format_name, block_shape=FP8_BLOCK_SHAPE if format_name == "fp8" else None
    )


def convert_to_float(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype) if isinstance(weight, Tensor) else treadle.dequantize_tensor(weight, dtype)


def list_tensors(*weights: Weight) -> list[Tensor]:
    groups = ([weight] if isinstance(weight, Tensor) else [weight.data, weight.scales] for weight in weights)
    return list(itertools.chain.from_iterable(groups))


def map_tensors(function: Callable[..., Tensor], *weights: Weight) -> Weight:
    """Applies `function` to float `weights`, or to the data and then to the scales of quantized ones."""
    first = weights[0]
    if isinstance(first, Tensor):
        return function(*weights)
    data, scales = (function(*tensors) for tensors in zip(*map(list_tensors, weights), strict=True))
    return QuantizedTensor(data, scales, first.format, first.block_shape)


def cycle_weight_copies(*weights: Weight) -> Iterator[tuple[Weight, ...]]:
    """As `cycle_copies`, for weights in any format."""
    count = count_copies(*list_tensors(*weights))
    return itertools.cycle(
        [tuple(map_tensors(torch.clone, weight) for weight in weights) for _ in range(count)]
    )
