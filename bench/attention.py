"""The benchmark case of a forward attention call, shared by several suites and the demo."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import treadle
from bench.baselines import make_runtime_baselines, pytorch
from bench.case import Case, Implementation, Run
from bench.machine import count_copies, cycle_copies
from bench.shapes import Inputs, make_paged_cache
from bench.targets import TREADLE
from treadle import reference

DENSE = "dense Treadle"
SAMPLE_LENGTH = 8


def get_sample_ranges(queries: int) -> list[tuple[int, int]]:
    """Returns the half-open query ranges that are checked against fp64: the first, middle and last."""
    if queries <= 3 * SAMPLE_LENGTH:
        return [(0, queries)]
    return [
        (start, start + SAMPLE_LENGTH)
        for start in (0, (queries - SAMPLE_LENGTH) // 2, queries - SAMPLE_LENGTH)
    ]


def sample_queries(out: Tensor) -> Tensor:
    """Returns the sampled queries of the last sequence of `out`, which is (batch, seq, heads, dim)."""
    return torch.cat([out[-1:, start:end] for start, end in get_sample_ranges(out.shape[1])], dim=1)


def compute_expected_sample(inputs: Inputs) -> Tensor:
    parts = []
    for start, end in get_sample_ranges(inputs.shape.queries):
        keys = slice(*inputs.shape.get_key_range(start, end))
        tensors = (inputs.q[-1:, start:end], inputs.k[-1:, keys], inputs.v[-1:, keys])
        parts.append(reference.attention(*(tensor.double() for tensor in tensors), **inputs.get_options()))
    return torch.cat(parts, dim=1)


def prepare_dense(inputs: Inputs) -> Run:
    q, caches, options = inputs.q, inputs.cycle_caches(), inputs.get_options()
    return lambda: treadle.attention(q, *next(caches), **options)


def prepare_paged(inputs: Inputs) -> Run:
    shape = inputs.shape
    k_pool, v_pool, table = make_paged_cache(list(inputs.k), list(inputs.v), shape.page_size)
    lengths = torch.full((shape.batch,), shape.keys, dtype=torch.int32)
    q, pools, options = inputs.q, cycle_copies(k_pool, v_pool, cold=inputs.cold), inputs.get_options()
    return lambda: treadle.attention(q, *next(pools), block_table=table, seqused_k=lengths, **options)


def make_dense_implementation(inputs: Inputs, name: str) -> Implementation:
    return Implementation(name, functools.partial(prepare_dense, inputs))


def make_treadle_implementation(inputs: Inputs) -> Implementation:
    return Implementation(
        TREADLE, functools.partial(prepare_paged if inputs.shape.page_size else prepare_dense, inputs)
    )


def make_baselines(inputs: Inputs) -> list[Implementation]:
    """Baselines read a dense KV cache even where Treadle reads a paged one, so no gather is timed."""
    return [*pytorch.make_baselines(inputs), *make_runtime_baselines(inputs)]


def make_attention_case(
    inputs: Inputs,
    baselines: Sequence[Implementation],
    treadle_implementation: Implementation | None = None,
    **fields: Any,
) -> Case:
    return Case(
        treadle=treadle_implementation or make_treadle_implementation(inputs),
        baselines=baselines,
        compute_expected=functools.partial(compute_expected_sample, inputs),
        sample=sample_queries,
        flops=inputs.shape.flops,
        traffic=inputs.shape.traffic if inputs.cold else 0,
        native_arguments=inputs.shape.make_native_arguments(
            "attention", copies=count_copies(inputs.k, inputs.v, cold=inputs.cold)
        ),
        **fields,
    )
