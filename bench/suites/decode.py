"""Decode: attention of a few new tokens over a KV cache."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.attention import DENSE, make_attention_case, make_baselines, make_dense_implementation
from bench.case import Case, Row
from bench.shapes import Inputs, Shape, make_decode_shape
from bench.targets import limit_slowdown, make_memory_bound_target, require_speedup

LARGE_BYTES = 2**26


def make_long_cache_case(shape: Shape) -> Case:
    inputs = Inputs(shape, cold=True)
    if not shape.page_size:
        return make_attention_case(inputs, make_baselines(inputs), target=make_memory_bound_target(0.85))
    target = make_memory_bound_target(0.85) & limit_slowdown(1.1, DENSE)
    return make_attention_case(
        inputs, make_baselines(inputs), target=target, controls=[make_dense_implementation(inputs, DENSE)]
    )


def make_long_cache_rows() -> Iterator[Row]:
    """Decode from DRAM: every implementation cycles through KV caches that together exceed the CPU caches.
    Pages are shuffled. In paged rows the baselines read a dense KV cache, so no gather is timed."""
    for shape in (
        make_decode_shape(32, 8, 8192, 128),
        make_decode_shape(32, 8, 8192, 128, layout="BNSD"),
        make_decode_shape(32, 8, 8192, 128, page_size=16),
        make_decode_shape(32, 8, 8192, 128, page_size=128),
        make_decode_shape(32, 8, 8192, 128, queries=4),
        make_decode_shape(32, 8, 8192, 128, dtype=torch.float16),
        make_decode_shape(32, 8, 8192, 128, dtype=torch.float32),
        make_decode_shape(32, 8, 2000, 128, batch=8),
        make_decode_shape(32, 8, 2000, 128, batch=8, layout="BNSD"),
        make_decode_shape(32, 8, 2000, 128, batch=8, page_size=64),
        make_decode_shape(32, 8, 32768, 128),
        make_decode_shape(32, 32, 2048, 128),
        make_decode_shape(16, 1, 32768, 128),
        make_decode_shape(64, 8, 8192, 64, sinks=True),
        make_decode_shape(64, 8, 8192, 64, sinks=True, page_size=16),
    ):
        yield Row(shape.name, partial(make_long_cache_case, shape), large=shape.traffic > LARGE_BYTES)


def make_short_cache_case(shape: Shape) -> Case:
    inputs = Inputs(shape)
    return make_attention_case(inputs, make_baselines(inputs), target=require_speedup(1))


def make_short_cache_rows() -> Iterator[Row]:
    """Decode over a short, warm KV cache, where the overhead of a Python call is significant."""
    for shape in (
        make_decode_shape(32, 8, 128, 128),
        make_decode_shape(32, 8, 128, 128, layout="BNSD"),
        make_decode_shape(32, 8, 128, 128, page_size=16),
        make_decode_shape(32, 8, 128, 128, dtype=torch.float32),
        make_decode_shape(32, 8, 32, 128),
        make_decode_shape(32, 8, 512, 128),
        make_decode_shape(12, 12, 128, 64),
        make_decode_shape(64, 8, 128, 64, sinks=True),
    ):
        yield Row(shape.name, partial(make_short_cache_case, shape))
