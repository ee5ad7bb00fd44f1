"""Native Sparse Attention (arXiv 2502.11089) in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from treadle._quantized import QuantizedTensor

from . import _attention
from ._cache import read_cache, write_tokens
from ._sequences import Span, gather_tokens, get_slots, get_spans

if TYPE_CHECKING:
    from treadle.nsa import Config

__all__ = ["append_compressed", "attention", "compress", "compressed_attention", "select_blocks"]


def compress(
    x: Tensor, weight: Tensor | None, cfg: Config, *, cu_seqlens: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Reference for `treadle.nsa.compress`, with the same arguments, shapes and result.

    Example:
        >>> treadle.reference.nsa.compress(torch.randn(1, 64, 2, 8), None, treadle.nsa.Config()).shape
        torch.Size([1, 3, 2, 8])
    """
    if cu_seqlens is None:
        entries = torch.arange(int(_count_entries(torch.tensor(x.shape[1]), cfg)), device=x.device)
        return _pool_windows(x[:, _get_window_indices(entries, cfg)], weight)
    y = x.new_zeros(len(x) // cfg.compress_stride, *x.shape[1:])
    cu_entries = _compute_entry_offsets(cu_seqlens, cfg)
    for tokens, stored in zip(get_spans(x, cu_seqlens), get_spans(y, cu_entries), strict=True):
        entries = torch.arange(stored.length, device=x.device)
        y[stored.index] = _pool_windows(x[tokens.index][_get_window_indices(entries, cfg)], weight)
    return y, cu_entries


def append_compressed(
    cache_cmp: Tensor | QuantizedTensor,
    cache: Tensor | QuantizedTensor,
    weight: Tensor | None,
    cfg: Config,
    *,
    start: Tensor,
    seqlens: Tensor,
    block_table: Tensor | None = None,
    block_table_cmp: Tensor | None = None,
) -> None:
    """Reference for `treadle.nsa.append_compressed`, with the same arguments and shapes.

    Example:
        >>> entries, tokens = torch.zeros(1, 2, 1, 1), torch.ones(1, 48, 1, 1)
        >>> lengths = {"start": torch.tensor([47]), "seqlens": torch.tensor([48])}
        >>> treadle.reference.nsa.append_compressed(entries, tokens, None, treadle.nsa.Config(), **lengths)
        >>> entries.flatten()
        tensor([0., 1.])
    """
    cache = read_cache(cache, torch.float64)
    counts = zip(_count_entries(start, cfg).tolist(), _count_entries(seqlens, cfg).tolist(), strict=True)
    for b, (before, after) in enumerate(counts):
        entries = torch.arange(before, after, device=cache.device)
        windows = cache[get_slots(cache, block_table, b, _get_window_indices(entries, cfg))]
        write_tokens(cache_cmp, block_table_cmp, b, entries, _pool_windows(windows, weight))


def compressed_attention(
    q: Tensor,
    k_cmp: Tensor | QuantizedTensor,
    v_cmp: Tensor | QuantizedTensor,
    cfg: Config,
    *,
    seqlens: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    return_scores: bool = False,
    max_seqlen: int | None = None,
) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, Tensor]:
    """Reference for `treadle.nsa.compressed_attention`, with the same arguments, shapes and result.

    Example:
        >>> q, entries = torch.randn(1, 64, 2, 8), torch.randn(2, 1, 3, 1, 8)
        >>> _, indices = treadle.reference.nsa.compressed_attention(q, *entries, treadle.nsa.Config())
        >>> indices.shape
        torch.Size([1, 64, 1, 16])
    """
    k_cmp, v_cmp = read_cache(k_cmp, q.dtype), read_cache(v_cmp, q.dtype)
    queries = get_spans(q, cu_seqlens_q)
    if seqlens is None:
        seqlens = _get_lengths(queries)
    if max_seqlen is None:
        max_seqlen = max(seqlens.tolist(), default=0)
    kv_heads, block_count = k_cmp.shape[-2], -(-max_seqlen // cfg.select_block)
    out, lse = _attention.allocate_results(q, v_cmp)
    scores = lse.new_zeros(*q.shape[:-2], kv_heads, block_count)
    block_indices = q.new_full((*q.shape[:-2], kv_heads, cfg.select_count), -1, dtype=torch.int32)

    sequences = zip(queries, get_spans(k_cmp, cu_seqlens_k, _count_entries(seqlens, cfg)), strict=True)
    for b, (rows, entries) in enumerate(sequences):
        t = torch.arange(rows.length, device=q.device) + int(seqlens[b]) - rows.length
        e = torch.arange(entries.length, device=q.device)
        visible = e * cfg.compress_stride + cfg.compress_block - 1 <= t[:, None]
        sequence_k, sequence_v = (
            gather_tokens(k_cmp, block_table, b, entries),
            gather_tokens(v_cmp, block_table, b, entries),
        )
        out[rows.index], _, p = _attention.attend(q[rows.index], sequence_k, sequence_v, visible, scale=scale)

        group_p = (
            p.detach().to(scores).reshape(kv_heads, len(p) // kv_heads, *p.shape[1:]).sum(1).transpose(0, 1)
        )
        scores[rows.index] = group_p @ _make_score_matrix(entries.length, block_count, cfg).to(scores)
        block_indices[rows.index] = select_blocks(scores[rows.index], t, cfg)
    return (out, block_indices, scores) if return_scores else (out, block_indices)


def select_blocks(scores: Tensor, tokens: Tensor, cfg: Config) -> Tensor:
    """Selects each query's forced blocks and then its top-scoring ones. A tie goes to the lower index.

    Args:
        scores: `(queries, Hkv, blocks)`.
        tokens: `(queries,)` token position of each query. Later blocks are never selected.
        cfg: The block sizes.

    Returns:
        int32 `(queries, Hkv, select_count)` block indices, ascending and padded with -1.

    Example:
        >>> cfg = treadle.nsa.Config(select_count=3, local_blocks=1)
        >>> scores = torch.tensor([[[0.0, 0.1, 0.9, 0.2, 0.0]]])
        >>> treadle.reference.nsa.select_blocks(scores, torch.tensor([300]), cfg).tolist()
        [[[0, 2, 4]]]
    """
    scores = torch.nn.functional.pad(scores, (0, cfg.select_count))  # so that every list can be filled
    block_count = scores.shape[-1]
    block = torch.arange(block_count, device=scores.device)
    current_block = (tokens // cfg.select_block)[:, None, None]
    forced = (block < cfg.first_blocks) | (block > current_block - cfg.local_blocks)
    priority = scores.nan_to_num().masked_fill(forced, math.inf).masked_fill(block > current_block, -math.inf)
    top_blocks = priority.argsort(dim=-1, descending=True, stable=True)[..., : cfg.select_count]
    ascending = top_blocks.sort(dim=-1).values
    return ascending.masked_fill(ascending > current_block, -1).int()


def attention(
    q: Tensor,
    compressed: Sequence[Tensor | QuantizedTensor],
    selected: Sequence[Tensor | QuantizedTensor],
    local: Sequence[Tensor | QuantizedTensor],
    gates: Tensor,
    cfg: Config,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    seqlens: Tensor | None = None,
    block_tables: Sequence[Tensor | None] | None = None,
    return_indices: bool = False,
    block_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Reference for `treadle.nsa.attention`, with the same arguments, shapes and result.

    The additional `block_indices`, `(..., Hkv, select_count)`, overrides the selection. It allows a
    comparison with a kernel that ranked nearly tied scores differently.

    Example:
        >>> q, kv, entries = torch.randn(1, 32, 1, 8), torch.randn(2, 1, 32, 1, 8), torch.randn(2, 1, 1, 1, 8)
        >>> args = q, entries, kv, kv, torch.rand(1, 32, 1, 3), treadle.nsa.Config()
        >>> torch.testing.assert_close(treadle.nsa.attention(*args), treadle.reference.nsa.attention(*args))
    """
    compressed_table, selected_table, local_table = block_tables or (None, None, None)
    cu_keys = cu_seqlens if selected[0].ndim == 3 else None
    if seqlens is None:
        seqlens = _get_lengths(get_spans(read_cache(selected[0], q.dtype), cu_keys))

    compressed_out, selection, *_ = compressed_attention(
        q,
        compressed[0],
        compressed[1],
        cfg,
        seqlens=seqlens,
        scale=scale,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=None if cu_keys is None else _compute_entry_offsets(cu_keys, cfg),
        block_table=compressed_table,
    )
    if block_indices is not None:
        selection = block_indices
    shared_options: dict[str, Any] = {
        "scale": scale,
        "causal": True,
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_keys,
        "seqused_k": seqlens,
    }
    selected_out = _attention.sparse_attention(
        q, selected[0], selected[1], selection, cfg.select_block, block_table=selected_table, **shared_options
    )
    local_out = _attention.attention(
        q, local[0], local[1], window=(cfg.window - 1, 0), block_table=local_table, **shared_options
    )
    branches = torch.stack([compressed_out, cast(Tensor, selected_out), cast(Tensor, local_out)], dim=-1)
    out = (gates.unsqueeze(-2) * branches).sum(-1).to(q.dtype)
    return (out, selection) if return_indices else out


def _get_lengths(sequences: Sequence[Span]) -> Tensor:
    return torch.tensor([sequence.length for sequence in sequences], dtype=torch.int64)


def _count_entries(lengths: Tensor, cfg: Config) -> Tensor:
    counts: Tensor = (lengths - cfg.compress_block) // cfg.compress_stride + 1
    return counts.clamp(min=0)


def _compute_entry_offsets(cu_seqlens: Tensor, cfg: Config) -> Tensor:
    ends = _count_entries(cu_seqlens.diff(), cfg).cumsum(0, dtype=cu_seqlens.dtype)
    return torch.nn.functional.pad(ends, (1, 0))


def _get_window_indices(entries: Tensor, cfg: Config) -> Tensor:
    """Returns the `(entries, compress_block)` indices of the tokens that each entry compresses."""
    return entries[:, None] * cfg.compress_stride + torch.arange(cfg.compress_block, device=entries.device)


def _pool_windows(windows: Tensor, weight: Tensor | None) -> Tensor:
    """Reduces `(..., compress_block, H, D)` to `(..., H, D)` by a weighted sum, or by the mean."""
    if weight is None:
        return windows.mean(-3)
    return (windows * weight.unsqueeze(-1)).sum(-3).to(windows.dtype)


def _make_score_matrix(entry_count: int, block_count: int, cfg: Config) -> Tensor:
    """Returns the banded `(entries, blocks)` matrix that maps entry probabilities to block scores."""
    r, c = cfg.select_block // cfg.compress_stride, cfg.compress_block // cfg.compress_stride
    s = r - 1 if cfg.alignment == "overlap" else r
    # The number of pairs (m, n) with each sum m + n.
    band = (torch.arange(r)[:, None] + torch.arange(c)).flatten().bincount()
    m_plus_n = r * torch.arange(block_count) + s - torch.arange(entry_count)[:, None]
    return band[m_plus_n % len(band)] * ((m_plus_n >= 0) & (m_plus_n < len(band)))
