"""Attention with a materialized score matrix, one sequence at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle._quantized import QuantizedTensor

from ._cache import read_cache
from ._masked import compute_masked_dots, sum_visible_rows
from ._sequences import Span, gather_tokens, get_spans, promote_to_fp32


def attention(
    q: Tensor,
    k: Tensor | QuantizedTensor,
    v: Tensor | QuantizedTensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_range: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Reference for `treadle.attention`, with the same arguments, shapes and result.

    Example:
        >>> qkv = torch.randn(3, 1, 6, 2, 8)
        >>> expected = treadle.reference.attention(*qkv.double(), causal=True)
        >>> torch.testing.assert_close(treadle.attention(*qkv, causal=True), expected.float())
    """
    k, v = read_cache(k, q.dtype), read_cache(v, q.dtype)
    out, lse = allocate_results(q, v)
    sequences = zip(get_spans(q, cu_seqlens_q, seqused_q), get_spans(k, cu_seqlens_k, seqused_k), strict=True)
    for b, (rows, keys) in enumerate(sequences):
        p, j = get_positions(rows, keys, q.device)
        visible = _make_window_mask(p, j, causal, window)
        if key_mask is not None:
            visible = visible & key_mask[keys.index]
        if key_range is not None:
            bounds = key_range[rows.index]
            visible = visible & (bounds[:, :1] <= j) & (j < bounds[:, 1:])

        score_terms = []
        if bias is not None:
            sequence_bias = bias.expand(
                q.shape[0], q.shape[2], q.shape[1], bias.shape[-1] if bias.ndim else 1
            )
            sequence_bias = sequence_bias[b, :, : rows.length, : keys.length]
            if bias.dtype == torch.bool:
                visible = visible & sequence_bias
            else:
                visible = visible & (sequence_bias != -math.inf)
                score_terms.append(sequence_bias)
        if alibi_slopes is not None:
            slopes = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[b]
            score_terms.append(-slopes[:, None, None] * (p - j).abs().to(lse.dtype))

        sequence_k, sequence_v = (
            gather_tokens(k, block_table, b, keys),
            gather_tokens(v, block_table, b, keys),
        )
        out[rows.index], lse[rows.index], _ = attend(
            q[rows.index],
            sequence_k,
            sequence_v,
            visible,
            scale=scale,
            softcap=softcap,
            score_terms=score_terms,
            sinks=sinks,
        )
    return (out, lse.mT) if return_lse else out


def sparse_attention(
    q: Tensor,
    k: Tensor | QuantizedTensor,
    v: Tensor | QuantizedTensor,
    block_indices: Tensor,
    block_size: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Reference for `treadle.sparse_attention`, with the same arguments, shapes and result.

    Example:
        >>> q, k, v = torch.zeros(1, 1, 1, 1), torch.zeros(1, 4, 1, 1), torch.arange(4.0).view(1, 4, 1, 1)
        >>> treadle.reference.sparse_attention(q, k, v, torch.tensor([[[[1]]]]), block_size=2).item()
        2.5
    """
    k, v = read_cache(k, q.dtype), read_cache(v, q.dtype)
    out, lse = allocate_results(q, v)
    sequences = zip(get_spans(q, cu_seqlens_q, seqused_q), get_spans(k, cu_seqlens_k, seqused_k), strict=True)
    for b, (rows, keys) in enumerate(sequences):
        p, j = get_positions(rows, keys, q.device)
        lists = block_indices[rows.index].transpose(0, 1)
        is_selected = _make_membership_mask(lists, -(-keys.length // block_size))[..., j // block_size]
        visible = is_selected.repeat_interleave(q.shape[-2] // len(lists), dim=0) & _make_window_mask(
            p, j, causal
        )
        sequence_k, sequence_v = (
            gather_tokens(k, block_table, b, keys),
            gather_tokens(v, block_table, b, keys),
        )
        out[rows.index], lse[rows.index], _ = attend(
            q[rows.index], sequence_k, sequence_v, visible, scale=scale, sinks=sinks
        )
    return (out, lse.mT) if return_lse else out


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Reference for `treadle.merge_attention`, with the same arguments, shapes and result.

    Example:
        >>> outs, lses = [torch.zeros(1, 1, 1), torch.ones(1, 1, 1)], [torch.zeros(1, 1)] * 2
        >>> treadle.reference.merge_attention(outs, lses)
        (tensor([[[0.5000]]]), tensor([[0.6931]]))
    """
    part_lses = torch.stack(list(lses), dim=-1)
    is_empty = part_lses.isinf()  # FlashAttention gives a row with no keys +inf
    weights, lse = _softmax(part_lses.masked_fill(is_empty, -math.inf))
    parts = torch.stack(list(outs), dim=-1).masked_fill(is_empty.transpose(-3, -2).unsqueeze(-2), 0)
    out = (parts * weights.transpose(-3, -2).unsqueeze(-2)).sum(-1)
    return out.to(outs[0].dtype), lse


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    *,
    scale: float | None,
    softcap: float | None = None,
    score_terms: Sequence[Tensor] = (),
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns one sequence's output `(Lq, Hq, Dv)`, lse `(Lq, Hq)` and probabilities `(Hq, Lq, Lk)`.

    `visible` and each of `score_terms`, which are added to the scores, broadcast to `(Hq, Lq, Lk)`.
    """
    (query_count, heads, dim), (key_count, kv_heads, _) = q.shape, k.shape

    def group_rows(x: Tensor) -> Tensor:
        """`(Hq, Lq, n)` to `(Hkv, rows of a KV head, n)`."""
        return x.reshape(kv_heads, heads // kv_heads * query_count, x.shape[-1])

    grouped_visible = group_rows(visible.expand(heads, query_count, key_count))
    scores = compute_masked_dots(group_rows(q.transpose(0, 1)), k.transpose(0, 1), grouped_visible)
    scores = scores.reshape(heads, query_count, key_count)
    scores = scores * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    for term in score_terms:
        scores = scores + term
    scores = scores.masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(heads, query_count, 1)], dim=-1)

    weights, lse = _softmax(scores)
    probabilities = weights[..., :key_count]
    out = sum_visible_rows(group_rows(probabilities), v.transpose(0, 1), grouped_visible)
    return out.reshape(heads, query_count, v.shape[-1]).transpose(0, 1), lse.T, probabilities


def allocate_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `out` and `lse`, token-major, filled with the values of padding rows: 0 and -inf."""
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    return out, q.new_full(q.shape[:-1], -math.inf, dtype=promote_to_fp32(q.dtype))


def get_positions(rows: Span, keys: Span, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns a column of query positions, aligned bottom-right, and a row of key positions."""
    p = torch.arange(rows.length, device=device) + keys.length - rows.length
    return p[:, None], torch.arange(keys.length, device=device)


def _make_window_mask(
    p: Tensor, j: Tensor, causal: bool, window: tuple[int | None, int | None] = (None, None)
) -> Tensor:
    left, right = window
    distance = j - p
    visible = distance <= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)
    return visible


def _make_membership_mask(lists: Tensor, count: int) -> Tensor:
    """Returns bool `(..., count)`: whether each index below `count` occurs in the last axis of `lists`."""
    overflow_column = count
    columns = torch.where((lists >= 0) & (lists < count), lists, overflow_column).long()
    member = lists.new_zeros(*lists.shape[:-1], count + 1, dtype=torch.bool)
    return member.scatter(-1, columns, True)[..., :count]


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and logsumexp of the last axis. A row of `-inf` gives zeros and `-inf`, and no gradient."""
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.to(promote_to_fp32(scores.dtype)).logsumexp(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(empty, 0), lse.masked_fill(empty, -math.inf).squeeze(-1)
