"""Native Sparse Attention with all three branches, against the dense attention that it replaces."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.attention import get_sample_ranges, make_baselines, sample_queries
from bench.baselines import pytorch
from bench.case import Case, Implementation, Row
from bench.machine import count_bytes, count_copies, cycle_copies
from bench.shapes import Inputs, Shape, make_decode_shape, make_prefill_shape
from bench.targets import TREADLE, Target, require_speedup
from treadle import reference

CONFIG = treadle.nsa.Config()
DENSE_SDPA = "dense SDPA"
#: A step reads a small fraction of the uncompressed cache, so keeping that part cold takes many copies.
DECODE_COPIES = 64


class Problem:
    """The selected and local branches share one cache, and compression is the mean."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.gates = torch.rand(*inputs.q.shape[:-1], 3).to(inputs.q.dtype)
        self.raw = (inputs.k, inputs.v)

    def compress_cache(self) -> tuple[Tensor, ...]:
        return tuple(treadle.nsa.compress(x, None, CONFIG) for x in self.raw)

    def attend(self, compressed: tuple[Tensor, ...], raw: tuple[Tensor, ...], **options: bool) -> Tensor:
        return treadle.nsa.attention(self.inputs.q, compressed, raw, raw, self.gates, CONFIG, **options)

    def compute_expected_sample(self) -> Tensor:
        """Returns the fp64 sample for the blocks that Treadle selected, since rounding decides near ties."""
        shape, compressed = self.inputs.shape, self.compress_cache()
        _, indices = self.attend(compressed, self.raw, return_indices=True)
        compressed_fp64 = [x[-1:].double() for x in compressed]
        parts = []
        for start, end in get_sample_ranges(shape.queries):
            raw = [x[-1:, : shape.get_key_range(start, end)[1]].double() for x in self.raw]
            q, gates = (x[-1:, start:end].double() for x in (self.inputs.q, self.gates))
            selected = indices[-1:, start:end]
            parts.append(
                reference.nsa.attention(q, compressed_fp64, raw, raw, gates, CONFIG, block_indices=selected)
            )
        return torch.cat(parts, dim=1)


def count_keys_read(tokens: int) -> int:
    """Returns the number of keys that the last of `tokens` queries reads in the three branches."""
    entries = max(0, (tokens - CONFIG.compress_block) // CONFIG.compress_stride + 1)
    selected = (CONFIG.select_count - 1) * CONFIG.select_block + (tokens - 1) % CONFIG.select_block + 1
    return entries + min(tokens, selected) + min(tokens, CONFIG.window)


def count_sparse_flops(shape: Shape) -> float:
    pairs = sum(count_keys_read(shape.keys - offset) for offset in range(shape.queries))
    return 4.0 * shape.batch * shape.heads * shape.dim * pairs


def make_prefill_case(shape: Shape, target: Target | None = None, single_call: bool = False) -> Case:
    problem = Problem(Inputs(shape))
    dense = pytorch.make_baseline(pytorch.SDPA, problem.inputs, same_result=False, single_call=single_call)
    return Case(
        treadle=Implementation.from_callable(
            TREADLE, lambda: problem.attend(problem.compress_cache(), problem.raw)
        ),
        baselines=[dataclasses.replace(dense, name=DENSE_SDPA)],
        compute_expected=problem.compute_expected_sample,
        sample=sample_queries,
        flops=count_sparse_flops(shape),
        target=target,
        native_arguments=shape.make_native_arguments("nsa"),
    )


def make_decode_case(shape: Shape, target: Target | None) -> Case:
    problem = Problem(Inputs(shape, cold=True))
    compressed = cycle_copies(*problem.compress_cache())
    min_copy_count = DECODE_COPIES // shape.batch
    raw = cycle_copies(*problem.raw, min_count=min_copy_count)
    dense = make_baselines(problem.inputs)
    return Case(
        treadle=Implementation.from_callable(TREADLE, lambda: problem.attend(next(compressed), next(raw))),
        baselines=[
            dataclasses.replace(implementation, name=f"dense {implementation.name}", same_result=False)
            for implementation in dense
        ],
        compute_expected=problem.compute_expected_sample,
        sample=sample_queries,
        flops=count_sparse_flops(shape),
        traffic=count_bytes(*problem.raw) * count_keys_read(shape.keys) / shape.keys,
        target=target,
        native_arguments=shape.make_native_arguments(
            "nsa", copies=count_copies(*problem.raw, min_count=min_copy_count)
        ),
    )


def make_rows() -> Iterator[Row]:
    """`nsa.attention` with the default configuration, against dense causal attention. Prefill includes
    compressing k and v; dense baselines above 16k tokens are timed once. Decode reads from DRAM.
    Throughput counts only the keys that NSA reads."""
    for tokens, target in (
        (8192, None),
        (16384, require_speedup(3.5, DENSE_SDPA)),
        (65536, require_speedup(11, DENSE_SDPA)),
    ):
        shape = make_prefill_shape(16, 1, tokens, 128)
        large = tokens > 16384
        yield Row(
            f"prefill, {shape.name}", partial(make_prefill_case, shape, target, single_call=large), large
        )
    for batch, keys, target in (
        (1, 16384, None),
        (1, 65536, require_speedup(12)),
        (4, 65536, require_speedup(12)),
    ):
        shape = make_decode_shape(16, 1, keys, 128, batch=batch)
        yield Row(f"decode, {shape.name}", partial(make_decode_case, shape, target), large=batch > 1)
