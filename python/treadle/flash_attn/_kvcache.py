"""`flash_attn_with_kvcache`: rotary embedding, `append_kv` and attention, without copying the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle._cache import append_kv
from treadle._compat import translate_errors
from treadle._positions import rotary
from treadle._tensors import can_read_values, require_storage, require_tensor
from treadle.flash_attn._attend import attend


@translate_errors(
    scale="softmax_scale",
    window="window_size",
    cos="rotary_cos",
    sin="rotary_sin",
    start="cache_seqlens",
    offset="cache_seqlens",
    seqused_k="cache_seqlens",
    key_range="cache_leftpad",
    x="q or k",
)
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Appends `k` and `v` to a KV cache in place, and attends to the cache. Not differentiable.

    The other arguments are those of `flash_attn_func`. A rejected call leaves the cache unchanged.

    Args:
        q: `(B, Sq, Hq, D)`.
        k_cache, v_cache: `(rows, capacity, Hkv, D)`, or page pools with `block_table`.
        k, v: New tokens `(B, S, Hkv, D)`, written from position `cache_seqlens`.
        rotary_cos, rotary_sin: Tables with which `q` and `k` are rotated first, as by `treadle.rotary`.
        cache_seqlens: The cached lengths before the call: an int or `(B,)`. The default is the capacity.
        cache_batch_idx: `(B,)` cache row of each sequence. Not allowed with `block_table`.
        cache_leftpad: `(B,)` counts of leading cache slots to mask.
        block_table: `(B, max_pages)` page indices.
        rotary_interleaved: The `interleaved` option of `treadle.rotary`.
        num_splits: Ignored. Treadle chooses the key splits.
        return_softmax_lse: Also returns the fp32 `(B, Hq, Sq)` lse.

    Returns:
        `out` `(B, Sq, Hq, Dv)`, or `(out, lse)`.

    Example:
        >>> k_cache, v_cache = torch.zeros(2, 1, 16, 2, 8)
        >>> q, k, v = torch.randn(3, 1, 1, 2, 8)
        >>> out = treadle.flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5)
        >>> torch.equal(k_cache[:, 5:6], k)
        True
    """
    _check_dependent_arguments(k, v, rotary_cos, rotary_sin, cache_seqlens)
    require_tensor("flash_attn_with_kvcache", "k_cache", k_cache)
    if q.ndim != 4 or k_cache.ndim != 4:
        raise ValueError(f"q and k_cache must have 4 axes, but have {q.ndim} and {k_cache.ndim}")
    batch = q.shape[0]
    if cache_batch_idx is not None:
        block_table = _convert_to_block_table(cache_batch_idx, block_table, batch, k_cache.shape[0])
    elif block_table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    lengths = _get_cache_lengths(cache_seqlens, batch, k_cache, block_table)
    key_range = _make_leftpad_key_range(cache_leftpad, q)

    options = False, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse, sinks
    layout_options: dict[str, Any] = {
        "seqused_k": lengths,
        "block_table": block_table,
        "key_range": key_range,
    }

    with torch.set_grad_enabled(False):
        if k is not None and v is not None:
            if rotary_cos is not None and rotary_sin is not None:
                has_query_positions = causal or max(window_size) >= 0
                q, k = _apply_rotary(
                    q, k, (rotary_cos, rotary_sin), lengths, rotary_interleaved, has_query_positions
                )
            layout_options["seqused_k"] = lengths + k.shape[1]
            start = attend((q, k_cache, v_cache), *options, append_start=lengths, **layout_options)
            try:
                append_kv(k_cache, v_cache, k, v, start=start, block_table=block_table)
            except ValueError as error:
                if cache_batch_idx is None:
                    raise
                message = str(error).replace("block_table", "cache_batch_idx").replace(" page ", " row ")
                raise ValueError(message) from None
        result = attend((q, k_cache, v_cache), *options, **layout_options)
    return result[:2] if return_softmax_lse else result


def _check_dependent_arguments(
    k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None, cache_seqlens: object
) -> None:
    if (k is None) != (v is None):
        raise ValueError(f"k and v must be given together, but {'k' if k is None else 'v'} is None")
    if (cos is None) != (sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together, but one is None")
    if k is None and cos is not None:
        raise ValueError("rotary_cos and rotary_sin need new k and v to rotate, but those are None")
    if k is not None and cache_seqlens is None:
        raise ValueError("appending k and v needs cache_seqlens, but it is None")


def _check_one_per_sequence(name: str, values: Tensor, batch: int) -> None:
    if values.shape != (batch,) or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} must be int32 or int64 of shape ({batch},), "
            f"but is {values.dtype} of shape {tuple(values.shape)}"
        )
    require_storage("flash_attn_with_kvcache", **{name: values})


def _read_host_values(values: Tensor) -> list[int]:
    return values.tolist() if can_read_values(values) else []


def _convert_to_block_table(
    cache_batch_idx: Tensor, block_table: Tensor | None, batch: int, row_count: int
) -> Tensor:
    """Treats a dense cache as a pool with one page per row, so that selecting rows needs no copy."""
    if block_table is not None:
        raise ValueError("cache_batch_idx must be None when there is a block_table")
    _check_one_per_sequence("cache_batch_idx", cache_batch_idx, batch)
    for sequence, row in enumerate(
        _read_host_values(cache_batch_idx)
    ):  # Checked here, because the operators' error would name block_table.
        if not 0 <= row < row_count:
            raise ValueError(f"cache_batch_idx[{sequence}] is {row}, but the cache has {row_count} rows")
    return cache_batch_idx.unsqueeze(1)


def _get_cache_lengths(
    cache_seqlens: int | Tensor | None, batch: int, k_cache: Tensor, block_table: Tensor | None
) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        _check_one_per_sequence("cache_seqlens", cache_seqlens, batch)
        return cache_seqlens
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    return torch.full((batch,), cache_seqlens, device=k_cache.device)


def _make_leftpad_key_range(cache_leftpad: Tensor | None, q: Tensor) -> Tensor | None:
    """Returns the `key_range` that masks each sequence's left padding."""
    if cache_leftpad is None:
        return None
    batch, query_count, _, _ = q.shape
    _check_one_per_sequence("cache_leftpad", cache_leftpad, batch)
    if min(_read_host_values(cache_leftpad), default=0) < 0:
        raise ValueError(f"cache_leftpad must not be negative, but is {cache_leftpad.tolist()}")
    unbounded = torch.iinfo(torch.int32).max
    bounds = torch.nn.functional.pad(cache_leftpad.view(batch, 1, 1), (0, 1), value=unbounded)
    return bounds.expand(batch, query_count, 2)


def _apply_rotary(
    q: Tensor,
    k: Tensor,
    tables: tuple[Tensor, Tensor],
    start: Tensor,
    interleaved: bool,
    has_query_positions: bool,
) -> tuple[Tensor, Tensor]:
    """Rotates keys at consecutive positions from `start`.

    So are the queries if `has_query_positions`. Otherwise every query is at position `start`.
    """
    if has_query_positions or q.shape[1] == 1:
        q = rotary(q, *tables, offset=start, interleaved=interleaved)
    else:
        q = rotary(q, *tables, positions=start.unsqueeze(1).expand(q.shape[:2]), interleaved=interleaved)
    return q, rotary(k, *tables, offset=start, interleaved=interleaved)
