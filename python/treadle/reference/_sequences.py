"""Indexing of each sequence's tokens in dense, packed and paged storage."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """The used tokens of one sequence. `x[span.index]` is `(length, ...)` in a dense or packed `x`."""

    index: tuple[int | slice, ...]
    length: int


def get_spans(x: Tensor, cu_seqlens: Tensor | None = None, seqused: Tensor | None = None) -> list[Span]:
    """Returns one span per sequence. For a page pool, they index the logical `(batch, token)` axes."""
    if cu_seqlens is None:
        lengths = [x.shape[1]] * x.shape[0] if seqused is None else seqused.tolist()
        return [Span((b, slice(length)), length) for b, length in enumerate(lengths)]
    starts = cu_seqlens.tolist()
    lengths = [end - start for start, end in pairwise(starts)] if seqused is None else seqused.tolist()
    return [Span((slice(starts[b], starts[b] + length),), length) for b, length in enumerate(lengths)]


def get_slots(cache: Tensor, block_table: Tensor | None, b: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index of the `tokens` of sequence `b` in a dense cache or a page pool."""
    if block_table is None:
        return torch.full_like(tokens, b), tokens
    page_count, page_size = cache.shape[:2]
    # Entries of fully masked pages may be out of range. Clamping is safe, since their contents are masked.
    return block_table[b, tokens // page_size].long().clamp(0, page_count - 1), tokens % page_size


def gather_tokens(x: Tensor, block_table: Tensor | None, b: int, span: Span) -> Tensor:
    """Returns the `(length, heads, dim)` tokens of sequence `b`."""
    if block_table is None:
        return x[span.index]
    return x[get_slots(x, block_table, b, torch.arange(span.length, device=x.device))]


def promote_to_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
