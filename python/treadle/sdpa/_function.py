"""`torch.nn.functional.scaled_dot_product_attention` translated to `treadle.attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._attention import attention
from treadle._autocast import autocast_operands
from treadle._compat import translate_errors
from treadle._tensors import KERNEL_DTYPES, PLAIN_TYPES

_MAX_CPU_HEAD_DIM = 1024
_MAX_CUDA_HEAD_DIM = 256 if "cuda" in _core.get_backends() else 0


@translate_errors(q="query", k="key", v="value", bias="attn_mask")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`, with the same semantics.

    Inputs that Treadle has no kernel for fall back to PyTorch.

    Args:
        query: `(..., Hq, Sq, D)`. The leading axes of all three inputs broadcast.
        key: `(..., Hkv, Sk, D)`.
        value: `(..., Hkv, Sk, Dv)`.
        attn_mask: Broadcasts to `(..., Hq, Sq, Sk)`. Added to the scores if float, and a keep mask if bool.
        dropout_p: The probability of dropping an attention weight.
        is_causal: Keeps keys `0..i` for query `i`: aligned top-left, unlike `treadle.attention`.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        enable_gqa: Allows any `Hkv` that divides `Hq`.

    Returns:
        `(..., Hq, Sq, Dv)`.

    Example:
        >>> qkv = torch.randn(3, 1, 2, 6, 8)
        >>> expected = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        >>> torch.testing.assert_close(treadle.scaled_dot_product_attention(*qkv, is_causal=True), expected)
    """
    if not (_are_plain_tensors(query, key, value, attn_mask) and has_kernel(query, value) and dropout_p != 1):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None:
        query, attn_mask = autocast_operands(
            query, attn_mask
        )  # Unlike the operator, PyTorch casts the mask too.
        _check_mask_dtype(attn_mask, query)
    if _match_without_broadcast(query.shape, key.shape, value.shape, enable_gqa):
        return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale)

    out_shape = _compute_output_shape(query, key, value, enable_gqa)
    batch, heads = out_shape[:-3], out_shape[-3] if len(out_shape) > 2 else 1
    if attn_mask is not None:
        _check_mask_shape(attn_mask, (*out_shape[:-1], key.shape[-2]))
        attn_mask = _broadcast_to_4d(attn_mask, batch, _count_heads(attn_mask))
    kv_heads = math.lcm(_count_heads(key), _count_heads(value))
    inputs = (
        _broadcast_to_4d(query, batch, heads),
        _broadcast_to_4d(key, batch, kv_heads),
        _broadcast_to_4d(value, batch, kv_heads),
    )
    return _attend(*inputs, attn_mask, dropout_p, is_causal, scale).reshape(out_shape)


def has_kernel(query: Tensor, value: Tensor) -> bool:
    """Whether Treadle supports this device, dtype and head dimension. False for empty inputs."""
    limit = _get_max_head_dim(query)
    return (
        query.dtype in KERNEL_DTYPES
        and query.numel() > 0
        and value.numel() > 0
        and query.ndim > 1
        and value.ndim > 1
        and query.shape[-1] <= limit
        and value.shape[-1] <= limit
    )


def _get_max_head_dim(query: Tensor) -> int:
    if query.is_cpu:
        return _MAX_CPU_HEAD_DIM
    return _MAX_CUDA_HEAD_DIM if query.is_cuda else 0


def make_top_left_causal_options(q: Tensor, k: Tensor) -> dict[str, Any]:
    """Returns the options that make keys `0..i` visible to query `i`, for `(B, S, H, D)` tensors."""
    batch, query_count, _, _ = q.shape
    extra_queries = query_count - k.shape[1]
    if extra_queries > 0:
        return {"window": (None, extra_queries)}
    # Later keys are masked for all queries, and with equal lengths both alignments agree.
    if extra_queries < 0:
        return {"causal": True, "seqused_k": torch.full((batch,), query_count, device=q.device)}
    return {"causal": True}


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask_options = make_top_left_causal_options(q, k) if is_causal else {}
    out: Tensor = attention(q, k, v, scale=scale, bias=attn_mask, dropout_p=dropout_p, **mask_options)
    return out.transpose(1, 2)


def _are_plain_tensors(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None) -> bool:
    return (
        type(query) in PLAIN_TYPES
        and type(key) in PLAIN_TYPES
        and type(value) in PLAIN_TYPES
        and (attn_mask is None or type(attn_mask) in PLAIN_TYPES)
        and not query.is_nested
        and not torch._C._are_functorch_transforms_active()  # These wrap tensors without changing their type.
    )


def _match_without_broadcast(query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool) -> bool:
    """Whether the shapes can be passed to `treadle.attention` without broadcasting: the fast path."""
    return (
        len(query) == len(key) == len(value) == 4
        and query[0] == key[0] == value[0]
        and key[1] == value[1]
        and key[2] == value[2]
        and query[3] == key[3]
        and (enable_gqa or key[1] in (query[1], 1))
    )


def _count_heads(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


def _compute_output_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    matrix_shape = value.shape[-2], query.shape[-1]
    if key.shape[-2:] != matrix_shape:
        raise ValueError(
            f"key must end in value's length and query's dim, {matrix_shape}, "
            f"but has shape {tuple(key.shape)}"
        )
    leading = [query.shape[:-2]]
    for name, tensor in (("key", key), ("value", value)):
        if enable_gqa and tensor.ndim > 2:
            if _count_heads(tensor) == 0 or _count_heads(query) % _count_heads(tensor):
                raise ValueError(
                    f"{name} has {_count_heads(tensor)} heads, "
                    f"which must divide query's {_count_heads(query)}"
                )
            leading.append(torch.Size((*tensor.shape[:-3], 1)))
        else:
            leading.append(tensor.shape[:-2])
    try:
        shape = torch.broadcast_shapes(*leading)
    except RuntimeError:
        raise ValueError(
            "the axes before the last two must broadcast (grouped heads need enable_gqa=True), but query, "
            f"key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}"
        ) from None
    return *shape, query.shape[-2], value.shape[-1]


def _broadcast_to_4d(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """Broadcasts to `(*batch, heads, rows, columns)` and flattens `batch`, as a view if strides allow."""
    if _count_heads(tensor) not in (1, heads):
        tensor = tensor.repeat_interleave(heads // _count_heads(tensor), dim=-3)
    matrix_shape = (1, 1, *tensor.shape)[-2:]
    return tensor.expand(*batch, heads, *matrix_shape).reshape(math.prod(batch), heads, *matrix_shape)


def _check_mask_dtype(attn_mask: Tensor, query: Tensor) -> None:
    if attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attn_mask must be bool, float32 or query's {query.dtype}, but is {attn_mask.dtype}")


def _check_mask_shape(attn_mask: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(reversed(attn_mask.shape), reversed(scores), strict=False)
    if attn_mask.ndim > len(scores) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"attn_mask must broadcast to {scores}, but has shape {tuple(attn_mask.shape)}")
