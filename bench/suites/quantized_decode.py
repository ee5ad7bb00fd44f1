"""Decode from int8 and fp8 KV caches."""

from collections.abc import Iterator
from functools import partial

import torch

import treadle
from bench.attention import make_treadle_implementation
from bench.case import Case, CaseGroup, Implementation, Row
from bench.formats import cycle_weight_copies, list_tensors
from bench.machine import count_bytes
from bench.shapes import Inputs, Shape, make_decode_shape, make_paged_cache, transpose_heads
from bench.targets import TREADLE, require_speedup
from treadle import QuantizedTensor, reference

BF16_CACHE = "the bf16 cache"


def quantize_cache(cache: torch.Tensor, format_name: str, layout: str) -> QuantizedTensor:
    """Returns `cache` with one scale per token and head. The data and the scales keep its `layout`."""
    if layout == "BSND":
        return treadle.quantize_tensor(cache, format_name)
    quantized = treadle.quantize_tensor(transpose_heads(cache), format_name)
    return QuantizedTensor(transpose_heads(quantized.data), transpose_heads(quantized.scales), format_name)


def make_case(inputs: Inputs, format_name: str, baseline: Implementation) -> Case:
    shape, options = inputs.shape, inputs.get_options()
    dense = caches = [quantize_cache(cache, format_name, shape.layout) for cache in (inputs.k, inputs.v)]
    paging = {}
    if shape.page_size:
        *pools, table = make_paged_cache(list(inputs.k), list(inputs.v), shape.page_size)
        caches = [treadle.quantize_tensor(pool, format_name) for pool in pools]
        paging = {
            "block_table": table,
            "seqused_k": torch.full((shape.batch,), shape.keys, dtype=torch.int32),
        }
    copies = cycle_weight_copies(*caches)
    return Case(
        treadle=Implementation.from_callable(
            TREADLE, lambda: treadle.attention(inputs.q, *next(copies), **options, **paging)
        ),
        baselines=[baseline],
        compute_expected=lambda: reference.attention(
            inputs.q[-1:].double(),
            *(treadle.dequantize_tensor(cache)[-1:].double() for cache in dense),
            **options,
        ),
        sample=lambda out: out[-1:],
        flops=shape.flops,
        traffic=count_bytes(*list_tensors(*dense)),
        target=require_speedup(1.6, BF16_CACHE),
    )


def make_cases(shape: Shape) -> CaseGroup:
    inputs = Inputs(shape, cold=True)
    baseline = Implementation(BF16_CACHE, make_treadle_implementation(inputs).prepare, same_result=False)
    return {format_name: make_case(inputs, format_name, baseline) for format_name in ("int8", "fp8")}


def make_rows() -> Iterator[Row]:
    """Decode from a quantized KV cache in DRAM, against Treadle on the bf16 cache in the same layout.
    The error is against fp64 on the dequantized cache."""
    for shape in (
        make_decode_shape(32, 8, 8192, 128),
        make_decode_shape(32, 8, 8192, 128, layout="BNSD"),
        make_decode_shape(32, 8, 8192, 128, page_size=16),
        make_decode_shape(32, 32, 2048, 128),
        make_decode_shape(64, 8, 8192, 64, sinks=True),
        make_decode_shape(9, 3, 2048, 64),
    ):
        yield Row(shape.name, partial(make_cases, shape))
