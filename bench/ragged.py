"""A serving step: one packed call over a paged cache, in which some sequences prefill and some decode."""

import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.attention import compute_expected_sample, sample_queries
from bench.baselines import pytorch
from bench.case import Case, Implementation, Run
from bench.shapes import Inputs, Shape, make_paged_cache
from bench.targets import TREADLE, Target


def prepare_packed(sequences: Sequence[Inputs], page_size: int) -> Run:
    keys, values = [inputs.k[0] for inputs in sequences], [inputs.v[0] for inputs in sequences]
    k_pool, v_pool, table = make_paged_cache(keys, values, page_size)
    offsets = [0, *itertools.accumulate(inputs.shape.queries for inputs in sequences)]
    return partial(
        treadle.attention,
        torch.cat([inputs.q[0] for inputs in sequences]),
        k_pool,
        v_pool,
        cu_seqlens_q=torch.tensor(offsets, dtype=torch.int32),
        seqused_k=torch.tensor([len(k) for k in keys], dtype=torch.int32),
        block_table=table,
        **sequences[0].get_options(),
    )


def make_per_sequence_baseline(
    sequences: Sequence[Inputs], prefill_method: pytorch.Method, decode_method: pytorch.Method
) -> Implementation:
    implementations = [
        pytorch.make_baseline(
            prefill_method if inputs.shape.queries > pytorch.MAX_DECODE_QUERIES else decode_method, inputs
        )
        for inputs in sequences
    ]

    def prepare_calls() -> Run:
        runs = [implementation.prepare() for implementation in implementations]
        return lambda: [run() for run in runs]

    def unpack(outs: list[Tensor]) -> list[Tensor]:
        return [implementation.unpack(out) for implementation, out in zip(implementations, outs, strict=True)]

    return Implementation(f"{prefill_method.name}, then {decode_method.name}", prepare_calls, unpack)


def make_ragged_case(model: Shape, lengths: Sequence[tuple[int, int]], target: Target | None) -> Case:
    """`lengths` holds each sequence's (query count, key count), with the prefill sequences first."""
    sequences = [Inputs(dataclasses.replace(model, queries=queries, keys=keys)) for queries, keys in lengths]
    for inputs in sequences:
        inputs.sinks = sequences[0].sinks
    query_counts = [queries for queries, _ in lengths]
    methods = itertools.product(pytorch.select_methods(sequences[0].shape), (pytorch.FOLDED, pytorch.MATMULS))
    return Case(
        treadle=Implementation(
            TREADLE,
            partial(prepare_packed, sequences, model.page_size),
            unpack=lambda out: out[None].split(query_counts, dim=1),
        ),
        baselines=[make_per_sequence_baseline(sequences, *pair) for pair in methods],
        compute_expected=lambda: torch.cat([compute_expected_sample(inputs) for inputs in sequences], dim=1),
        sample=lambda outs: torch.cat([sample_queries(out) for out in outs], dim=1),
        flops=sum(inputs.shape.flops for inputs in sequences),
        target=target,
        native_arguments=model.make_native_arguments(
            "attention", queries=query_counts, keys=[keys for _, keys in lengths]
        ),
    )
