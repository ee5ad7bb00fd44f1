"""Attention problems: shapes, FLOP and byte counts, and random inputs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bench.machine import make_copies

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def format_dtype_suffix(dtype: torch.dtype) -> str:
    return "" if dtype == torch.bfloat16 else f", {DTYPE_NAMES[dtype]}"


def make_random_tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    #: The number of visible keys per query, including the key at its own position.
    window: int | None = None
    sinks: bool = False
    #: The head dimension of v, if it differs from `dim`.
    distinct_value_dim: int | None = None
    #: The axis order in memory: BSND or BNSD.
    layout: str = "BSND"
    page_size: int | None = None

    @property
    def value_dim(self) -> int:
        return self.distinct_value_dim or self.dim

    @property
    def group_size(self) -> int:
        return self.heads // self.kv_heads

    def get_key_range(self, first_query: int, end_query: int) -> tuple[int, int]:
        """Returns the half-open interval of the keys visible to any query in [first_query, end_query)."""
        past = self.keys - self.queries
        first = max(0, past + first_query + 1 - self.window) if self.window else 0
        return first, past + end_query if self.causal else self.keys

    def is_visible(self, query: Tensor, key: Tensor) -> Tensor:
        """Returns the causal and window mask for the broadcastable index tensors `query` and `key`."""
        distance = query + (self.keys - self.queries) - key
        return (distance >= 0) & (distance < self.window) if self.window else distance >= 0

    @property
    def flops(self) -> float:
        """The FLOPs of the two forward GEMMs, over visible query-key pairs only."""
        pairs = sum(end - first for first, end in (self.get_key_range(i, i + 1) for i in range(self.queries)))
        return 2.0 * self.batch * self.heads * pairs * (self.dim + self.value_dim)

    @property
    def traffic(self) -> int:
        first, end = self.get_key_range(0, self.queries)
        rows = self.queries * self.heads + (end - first) * self.kv_heads
        return self.batch * rows * (self.dim + self.value_dim) * self.dtype.itemsize

    def make_native_arguments(self, workload: str, **overrides: Any) -> dict[str, Any]:
        """Returns the `Case.native_arguments` of `workload` on this shape."""
        lengths = {"queries": [self.queries] * self.batch, "keys": [self.keys] * self.batch}
        derived = {"dtype": DTYPE_NAMES[self.dtype], "value_dim": self.value_dim, **lengths}
        return {"workload": workload, "copies": 1, **vars(self), **derived, **overrides}

    @property
    def name(self) -> str:
        is_prefill = self.queries == self.keys
        parts = [
            f"{self.heads}/{self.kv_heads} heads",
            self.batch > 1 and f"batch {self.batch}",
            not is_prefill and self.queries > 1 and f"{self.queries} queries",
            f"{self.keys} {'tokens' if is_prefill else 'keys'}",
            f"dim {self.dim}" + (f"/{self.value_dim}" if self.distinct_value_dim else ""),
            not self.causal and "not causal",
            self.sinks and "sinks",
            self.window and f"window {self.window}",
            self.layout != "BSND" and self.layout,
            self.page_size and f"pages of {self.page_size}",
        ]
        return ", ".join(part for part in parts if part) + format_dtype_suffix(self.dtype)


def make_prefill_shape(heads: int, kv_heads: int, tokens: int, dim: int, **options: Any) -> Shape:
    return Shape(heads, kv_heads, tokens, tokens, dim, **options)


def make_decode_shape(
    heads: int, kv_heads: int, keys: int, dim: int, queries: int = 1, **options: Any
) -> Shape:
    return Shape(heads, kv_heads, queries, keys, dim, **options)


def transpose_heads(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2)


class Inputs:
    """Random q, k, v and sinks as (batch, seq, heads, dim). If `cold`, k and v are read from DRAM."""

    def __init__(self, shape: Shape, cold: bool = False) -> None:
        self.shape = shape
        self.cold = cold
        self.q = self._make_tensor(shape.queries, shape.heads, shape.dim)
        self.k = self._make_tensor(shape.keys, shape.kv_heads, shape.dim)
        self.v = self._make_tensor(shape.keys, shape.kv_heads, shape.value_dim)
        self.sinks = torch.randn(shape.heads) if shape.sinks else None
        self._caches = make_copies(self.k, self.v, cold=cold)
        # Shared by all implementations, so that none reads a copy that another has just brought into cache.
        self._cache_indices = itertools.cycle(range(len(self._caches)))

    def _make_tensor(self, length: int, heads: int, dim: int) -> Tensor:
        shape = self.shape
        if shape.layout == "BNSD":
            return transpose_heads(make_random_tensor(shape.batch, heads, length, dim, dtype=shape.dtype))
        return make_random_tensor(shape.batch, length, heads, dim, dtype=shape.dtype)

    def cycle_caches(
        self, view: Callable[[Tensor], Tensor] = torch.detach
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Returns an infinite iterator of `(view(k), view(v))` over the copies of the KV cache."""
        views = [(view(k), view(v)) for k, v in self._caches]
        return map(views.__getitem__, self._cache_indices)

    def get_options(self) -> dict[str, Any]:
        """Returns the keyword arguments of `treadle.attention` that differ from their defaults."""
        shape = self.shape
        window = (shape.window - 1, 0) if shape.window else None
        options = {"causal": shape.causal or None, "window": window, "sinks": self.sinks}
        return {name: value for name, value in options.items() if value is not None}


def make_block_table(page_counts: list[int]) -> Tensor:
    """Returns a block table that assigns a random permutation of `sum(page_counts)` pages."""
    pages = torch.randperm(sum(page_counts), dtype=torch.int32).split(page_counts)
    return torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)


def make_paged_cache(
    keys: list[Tensor], values: list[Tensor], page_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the K pool, the V pool and the block table for sequences of shape (length, heads, dim)."""
    page_counts = [-(-len(sequence) // page_size) for sequence in keys]
    table = make_block_table(page_counts)

    def make_pool(sequences: list[Tensor]) -> Tensor:
        pool = sequences[0].new_zeros(sum(page_counts), page_size, *sequences[0].shape[1:])
        for pages, sequence in zip(table, sequences, strict=True):
            token = torch.arange(len(sequence))
            pool[pages[token // page_size], token % page_size] = sequence
        return pool

    return make_pool(keys), make_pool(values), table
