"""FlashAttention-2's attention functions, with its argument order and defaults, plus `sinks`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle._compat import translate_errors
from treadle.flash_attn._attend import attend
from treadle.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_ARGUMENT_NAMES = {"scale": "softmax_scale", "window": "window_size"}


@translate_errors(**_ARGUMENT_NAMES)
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """FlashAttention-2's attention over dense tensors.

    Args:
        q: `(B, Sq, Hq, D)`.
        k, v: `(B, Sk, Hkv, D)`. The head dimension `Dv` of `v` may differ.
        dropout_p, causal, alibi_slopes, deterministic, sinks: As for `treadle.attention`.
        softmax_scale: Multiplies the scores. The default is `D ** -0.5`.
        window_size: `(left, right)`, where -1 is unbounded.
        softcap: As for `treadle.attention`, with 0 for no capping.
        return_attn_probs: Also returns the lse. The probabilities are never materialized.

    Returns:
        `out` `(B, Sq, Hq, Dv)`, or `(out, lse, None)` with `return_attn_probs`. `lse` is fp32 `(B, Hq, Sq)`,
        with +inf in fully masked rows.

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 8)
        >>> treadle.flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(3, 0)).shape
        torch.Size([1, 6, 2, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    return attend((q, k, v), deterministic, *options)


@translate_errors(**_ARGUMENT_NAMES)
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with stacked keys and values, and otherwise the same arguments and result.

    Args:
        q: `(B, Sq, Hq, D)`.
        kv: `(B, Sk, 2, Hkv, D)`.

    Example:
        >>> q, kv = torch.randn(1, 3, 4, 8), torch.randn(1, 6, 2, 1, 8)
        >>> treadle.flash_attn.flash_attn_kvpacked_func(q, kv).shape
        torch.Size([1, 3, 4, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    return attend((q, *_unpack("kv", kv, rank=5)), deterministic, *options)


@translate_errors(**_ARGUMENT_NAMES)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with stacked inputs, and otherwise the same arguments and result.

    Args:
        qkv: `(B, S, 3, H, D)`.

    Example:
        >>> treadle.flash_attn.flash_attn_qkvpacked_func(torch.randn(1, 6, 3, 2, 8), causal=True).shape
        torch.Size([1, 6, 2, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    return attend(_unpack("qkv", qkv, rank=5), deterministic, *options)


@translate_errors(**_ARGUMENT_NAMES, seqused_k="cu_seqlens_k.diff()")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """FlashAttention-2's attention over packed sequences.

    The other arguments are those of `flash_attn_func`.

    Args:
        q: `(T, Hq, D)`.
        k, v: `(Tk, Hkv, D)`, or page pools `(pages, page_size, Hkv, D)` with `block_table`.
        cu_seqlens_q, cu_seqlens_k: `(B + 1,)` cumulative sequence lengths.
        max_seqlen_q, max_seqlen_k: Ignored.
        block_table: `(B, max_pages)` page indices.

    Returns:
        `out` `(T, Hq, Dv)`, or `(out, lse, None)` with `return_attn_probs`, where `lse` is `(Hq, T)`.

    Example:
        >>> q, k, v = torch.randn(3, 6, 2, 8)
        >>> offsets = torch.tensor([0, 2, 6])
        >>> treadle.flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, 4, 4).shape
        torch.Size([6, 2, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    layout_options: dict[str, Any] = {"cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        layout_options = {"seqused_k": cu_seqlens_k.diff(), "block_table": block_table}
    return attend((q, k, v), deterministic, *options, cu_seqlens_q=cu_seqlens_q, **layout_options)


@translate_errors(**_ARGUMENT_NAMES)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with stacked keys and values, and otherwise the same arguments and result.

    Args:
        q: `(T, Hq, D)`.
        kv: `(Tk, 2, Hkv, D)`. Page pools are not supported.

    Example:
        >>> q, kv, offsets = torch.randn(6, 4, 8), torch.randn(6, 2, 1, 8), torch.tensor([0, 2, 6])
        >>> treadle.flash_attn.flash_attn_varlen_kvpacked_func(q, kv, offsets, offsets, 4, 4).shape
        torch.Size([6, 4, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    k, v = _unpack("kv", kv, rank=4)
    return attend((q, k, v), deterministic, *options, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


@translate_errors(**_ARGUMENT_NAMES, cu_seqlens_q="cu_seqlens", cu_seqlens_k="cu_seqlens")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with stacked inputs, and otherwise the same arguments and result.

    Args:
        qkv: `(T, 3, H, D)`.
        cu_seqlens: `(B + 1,)` cumulative lengths of both queries and keys.
        max_seqlen: Ignored.

    Example:
        >>> qkv = torch.randn(6, 3, 2, 8)
        >>> treadle.flash_attn.flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 2, 6]), 4).shape
        torch.Size([6, 2, 8])
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks
    return attend(
        _unpack("qkv", qkv, rank=4), deterministic, *options, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens
    )


def _unpack(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Returns views of the tensors stacked in `packed`, one for each letter of `name`."""
    if packed.ndim != rank or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} must have {rank} axes, ending in ({len(name)}, heads, dim), "
            f"but has shape {tuple(packed.shape)}"
        )
    return packed.unbind(-3)
