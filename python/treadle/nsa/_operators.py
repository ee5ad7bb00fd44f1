"""Compressed attention with top-k block selection, and the gated sum of NSA's three branches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _attention, _core
from treadle._autocast import autocast_attention
from treadle._autograd import needs_gradient
from treadle._cache import unpack_cache
from treadle._library import Operator
from treadle._quantized import QuantizedTensor
from treadle._tensors import (
    allocate_residual,
    allocate_row_stats,
    allocate_rows_like,
    require_rank,
    require_real,
    require_tensor,
)
from treadle.nsa._compression import compute_entry_offsets
from treadle.nsa._config import Config, pack_config

_INPUT_SCHEMA = (
    "Tensor q, Tensor k_cmp, Tensor v_cmp, Tensor? seqlens, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? k_scales, Tensor? v_scales, int[] cfg, float? scale"
)
_BRANCH_SCHEMA = "Tensor compressed, Tensor selected, Tensor local, Tensor gates"


def _allocate(q: Tensor, k_cmp: Tensor, v_cmp: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    cfg, _, score_count, for_backward = options[-4:]
    out = allocate_rows_like(q, v_cmp.shape[-1])
    kv_head_shape = (*q.shape[:-2], k_cmp.shape[-2])
    return (
        out,
        q.new_empty((*kv_head_shape, cfg[3]), dtype=torch.int32),
        None if score_count is None else q.new_empty((*kv_head_shape, score_count), dtype=torch.float32),
        allocate_row_stats(q, 2),
        allocate_residual(out) if for_backward else None,
    )


_compressed = Operator(
    f"compressed_attention({_INPUT_SCHEMA}, SymInt? score_count, bool for_backward)"
    " -> (Tensor, Tensor, Tensor?, Tensor, Tensor?)",
    lambda *args: _core.compressed_attention(*args[:-2]),
    _allocate,
)
_compressed_backward = Operator(
    f"compressed_attention_backward(Tensor dout, Tensor out, Tensor stats, Tensor? residual, {_INPUT_SCHEMA})"
    " -> (Tensor, Tensor, Tensor)",
    lambda *args: _core.compressed_attention_backward(torch.are_deterministic_algorithms_enabled(), *args),
    lambda *args: tuple(torch.empty_like(x) for x in args[4:7]),
)
_compressed.register_backward(
    lambda _needs_input_grad, gradients, *saved: (
        () if gradients[0] is None else _compressed_backward(gradients[0], *saved)
    ),
    select_saved=lambda args, result: (result[0], *result[3:], *args[:-2]),
    allows_none_gradients=True,
)

_gated_sum = Operator(
    f"gated_sum({_BRANCH_SCHEMA}) -> Tensor",
    _core.gated_sum,
    lambda first, *_: torch.empty_like(first),
    get_caller_name=lambda _: "nsa.attention",
)
_gated_sum_backward = Operator(
    f"gated_sum_backward(Tensor dout, {_BRANCH_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    _core.gated_sum_backward,
    lambda _dout, *args: tuple(torch.empty_like(x) for x in args),
)
_gated_sum.register_backward(
    lambda _needs_input_grad, gradients, *args: _gated_sum_backward(*gradients, *args)
)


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
) -> Any:
    """Attention over compressed entries, fused with the top-k selection of key blocks.

    The queries are the last tokens of their sequences. An entry is visible if it ends at or before the query.

    Args:
        q: `(B, Sq, Hq, D)`, or packed `(T, Hq, D)`.
        k_cmp, v_cmp: Entries `(B, C, Hkv, D)` from `treadle.nsa.compress`. They may be packed, paged or
            quantized, as for `treadle.attention`.
        cfg: The block sizes.
        seqlens: `(B,)` lengths in uncompressed tokens. The default is the query counts, and then `k_cmp` must
            not store more entries than those produce.
        scale, cu_seqlens_q, cu_seqlens_k, block_table: As for `treadle.attention`, with entries as keys.
        return_scores: Also returns the block scores.
        max_seqlen: The largest of `seqlens`. It sets the shape of `scores` without reading `seqlens`.

    Returns:
        `(out, block_indices)`, followed by `scores` with `return_scores`. `out` is differentiable, and shaped
        like `q` with a last axis of `Dv`. `block_indices` is int32 `(..., Hkv, select_count)`, ascending and
        padded with -1. `scores` is fp32 `(..., Hkv, ceil(max_seqlen / select_block))`.

    Example:
        >>> cfg = treadle.nsa.Config(select_count=4)
        >>> q, k, v = torch.randn(3, 1, 128, 1, 8)
        >>> k_cmp, v_cmp = treadle.nsa.compress(k, None, cfg), treadle.nsa.compress(v, None, cfg)
        >>> out, block_indices = treadle.nsa.compressed_attention(q, k_cmp, v_cmp, cfg)
        >>> block_indices[0, -1, 0].tolist()
        [0, 1, -1, -1]
    """
    k_cmp, k_scales = unpack_cache("compressed_attention", "k_cmp", k_cmp)
    v_cmp, v_scales = unpack_cache("compressed_attention", "v_cmp", v_cmp)
    for name, tensor in (("q", q), ("k_cmp", k_cmp), ("v_cmp", v_cmp)):
        require_rank("compressed_attention", name, tensor, 3, 4)
    packed_config = pack_config(cfg)
    score_count = None
    if return_scores:
        max_length = _get_max_seqlen(q, seqlens, cu_seqlens_q) if max_seqlen is None else max_seqlen
        score_count = torch.sym_max(0, (max_length + cfg.select_block - 1) // cfg.select_block)
    require_real("compressed_attention", "scale", scale)
    q, k_cmp, v_cmp, out_dtype = autocast_attention(q, k_cmp, v_cmp, block_table, seqlens, is_masked=False)
    inputs = q, k_cmp, v_cmp
    out, block_indices, scores, *_ = _compressed(
        *inputs,
        seqlens,
        cu_seqlens_q,
        cu_seqlens_k,
        block_table,
        k_scales,
        v_scales,
        packed_config,
        scale,
        score_count,
        needs_gradient(*inputs),
    )
    if out_dtype is not None:
        out = out.to(out_dtype)
    return (out, block_indices, scores.detach()) if return_scores else (out, block_indices)


def _get_max_seqlen(q: Tensor, seqlens: Tensor | None, cu_seqlens_q: Tensor | None) -> int:
    """Returns the longest sequence length. This synchronizes with a GPU, which `max_seqlen` avoids."""
    if seqlens is None:
        if cu_seqlens_q is None:
            return q.shape[-3]
        require_rank("compressed_attention", "cu_seqlens_q", cu_seqlens_q, 1)
        seqlens = cu_seqlens_q.diff()
    require_tensor("compressed_attention", "seqlens", seqlens)
    return int(seqlens.max()) if seqlens.numel() else 0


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
) -> Any:
    """Native Sparse Attention: the gated sum of the compressed, selected and local branches.

    Args:
        q: `(B, Sq, Hq, D)`, or packed `(T, Hq, D)`.
        compressed: The `(k, v)` entries from `treadle.nsa.compress`.
        selected, local: A `(k, v)` pair each, shaped as for `treadle.attention`. Any of the three pairs may
            be quantized.
        gates: `(..., Hq, 3)` weights of the three branches, in that order. No sigmoid is applied.
        cfg: The block sizes.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        cu_seqlens: `(B + 1,)` token offsets of packed sequences.
        seqlens: `(B,)` sequence lengths, for decoding. The default is the length of `selected`.
        block_tables: One `(B, max_pages)` table per branch, if the pairs are page pools. Requires `seqlens`.
        return_indices: Also returns the selected blocks, int32 `(..., Hkv, select_count)`.

    Returns:
        `out`, shaped like `q` with a last axis of `Dv`, or `(out, block_indices)`.

    Example:
        >>> cfg = treadle.nsa.Config()
        >>> q, k, v = torch.randn(3, 1, 64, 2, 8)
        >>> compressed = [treadle.nsa.compress(x, None, cfg) for x in (k, v)]
        >>> treadle.nsa.attention(q, compressed, (k, v), (k, v), torch.rand(1, 64, 2, 3), cfg).shape
        torch.Size([1, 64, 2, 8])
    """
    keys = []
    for name, pair in (("compressed", compressed), ("selected", selected), ("local", local)):
        if len(pair) != 2:
            raise ValueError(f"nsa.attention: {name} must be a pair (k, v), but has {len(pair)} members")
        keys.append(unpack_cache("nsa.attention", name, pair[0])[0])
        require_rank("nsa.attention", name, keys[-1], 3, 4)
    if block_tables is not None and (seqlens is None or len(block_tables) != 3):
        raise ValueError("nsa.attention: block_tables must hold three tables, and needs seqlens")
    tables = block_tables or (None, None, None)
    cu_keys = cu_seqlens if selected[0].ndim == 3 else None
    _check_entry_count(keys[0], keys[1], keys[2], cfg, has_seqlens=seqlens is not None)
    if seqlens is None:
        seqlens = _get_full_lengths(q, keys[1], keys[2], cu_keys)

    compressed_out, block_indices = _run_branch(
        "compressed",
        compressed_attention,
        q,
        *compressed,
        cfg,
        seqlens=seqlens,
        scale=scale,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=None if cu_keys is None else compute_entry_offsets(cu_keys, cfg),
        block_table=tables[0],
    )
    shared_options = {
        "scale": scale,
        "causal": True,
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_keys,
        "seqused_k": seqlens,
    }
    selected_out = _run_branch(
        "selected",
        _attention.sparse_attention,
        q,
        *selected,
        block_indices,
        cfg.select_block,
        block_table=tables[1],
        **shared_options,
    )
    local_out = _run_branch(
        "local",
        _attention.attention,
        q,
        *local,
        window=(cfg.window - 1, 0),
        block_table=tables[2],
        **shared_options,
    )
    out = _gated_sum(compressed_out, selected_out, local_out, gates)
    return (out, block_indices) if return_indices else out


def _run_branch(name: str, operator: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return operator(*args, **options)
    except (ValueError, TypeError) as error:
        raise type(error)(
            f"nsa.attention: the branch over {name}, with cu_seqlens, seqlens and block_tables, "
            f"failed in {error}"
        ) from None


def _check_entry_count(
    compressed: Tensor, selected: Tensor, local: Tensor, cfg: Config, *, has_seqlens: bool
) -> None:
    """Rejects `compressed` keys that have more rows than `compress` would return.

    With `seqlens` they are a cache, which may have any capacity but must not be another branch's keys.
    """
    block, stride, *_ = pack_config(cfg)
    if has_seqlens and compressed is not selected and compressed is not local:
        return
    token_count = (compressed if has_seqlens else selected).shape[-3]
    entry_count = token_count // stride if selected.ndim == 3 else max(0, (token_count - block) // stride + 1)
    if compressed.shape[-3] > entry_count:
        raise ValueError(
            f"nsa.attention: compressed holds {compressed.shape[-3]} entries, but {token_count} tokens give "
            f"{entry_count}. Pass the result of nsa.compress, or a cache of entries with seqlens"
        )


def _get_full_lengths(q: Tensor, selected: Tensor, local: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    """Returns the lengths of sequences that fill their storage, or `None` for the query lengths."""
    if cu_seqlens is not None:
        require_rank("nsa.attention", "cu_seqlens", cu_seqlens, 1)
        return None
    if local.shape[-3] != selected.shape[-3]:
        raise ValueError(
            f"nsa.attention: local must hold the {selected.shape[-3]} tokens of selected, "
            f"but holds {local.shape[-3]}"
        )
    return torch.full((selected.shape[0],), selected.shape[1], device=q.device)
