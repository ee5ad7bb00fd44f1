"""Overrides the CPU kernels behind `scaled_dot_product_attention` and `varlen_attn` with Treadle's.

PyTorch keeps its own autograd formulas and shape functions for these operators, so each kernel here returns
the same shapes and strides as the original: compiled graphs rely on them. CUDA kernels are not overridden.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle._attention import attention_backward, attention_forward
from treadle._compat import ArgumentError, convert_flash_window, convert_to_flash_lse
from treadle.sdpa._function import has_kernel, make_top_left_causal_options

# Up to this magnitude, an fp32 lse and the probabilities recomputed from it have an error below 4e-6.
_MAX_PRECISE_LSE = 128.0


class KernelOverrides:
    """Dispatches PyTorch's flash attention on the CPU to Treadle, from construction until `remove`."""

    _library: Any

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._override("_scaled_dot_product_flash_attention_for_cpu", _sdpa_forward, query_index=0)
            self._override(
                "_scaled_dot_product_flash_attention_for_cpu_backward", _sdpa_backward, query_index=1
            )
        # These three have no CPU kernel in PyTorch.
        self._library.impl("_flash_attention_forward", _flash_forward, "CPU")
        self._library.impl("_flash_attention_forward_no_dropout_inplace", _flash_forward_into, "CPU")
        self._library.impl("_flash_attention_backward", _flash_backward, "CPU")

    def remove(self) -> None:
        """Restores PyTorch's kernels: a library's registrations end when its last reference is dropped."""
        self._library = None

    def _override(self, name: str, replacement: Callable[..., Any], query_index: int) -> None:
        original = torch.library.get_kernel(f"aten::{name}", "CPU")

        def run_kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            query, _, value = args[query_index : query_index + 3]
            if has_kernel(query, value):
                return replacement(*args, **kwargs)
            return original.call_boxed(keys, *args, **kwargs)

        self._library.impl(name, run_kernel, "CPU", with_keyset=True)


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    _reject_dropout(dropout_p)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask_options = make_top_left_causal_options(q, k) if is_causal else {}
    out, lse, _ = attention_forward(q, k, v, scale=scale, bias=attn_mask, **mask_options)
    # PyTorch's backward kernel may receive this lse, and expects 0 for a fully masked row.
    if attn_mask is not None:
        lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0.0)
    if not query.is_contiguous():
        out = _match_strides(q, out)
    return out.transpose(1, 2), _make_token_major(lse)


def _sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    _reject_dropout(dropout_p)
    grad_out, q, k, v, out = (tensor.transpose(1, 2) for tensor in (grad_out, query, key, value, out))
    mask_options = make_top_left_causal_options(q, k) if is_causal else {}
    grads = _compute_gradients(
        grad_out, None, q, k, v, out, logsumexp, scale=scale, bias=attn_mask, **mask_options
    )
    return tuple(grad.contiguous().transpose(1, 2) for grad in grads)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **scale_and_window: Any,
) -> tuple[Tensor, ...]:
    _reject_dropout(dropout_p)
    if return_debug_mask:
        raise ArgumentError("_flash_attention_forward: return_debug_mask must be False with Treadle")
    forward_only = {"seqused_k": seqused_k, "alibi_slopes": alibi_slopes, "block_table": block_table}
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        _reject_forward_only_arguments(forward_only)
    # block_table locates the keys, so cum_seq_k only provides their counts.
    if block_table is not None and cum_seq_k is not None:
        forward_only["seqused_k"] = cum_seq_k.diff() if seqused_k is None else seqused_k
        cum_seq_k = None
    options = _convert_flash_options(cum_seq_q, cum_seq_k, is_causal, **scale_and_window)
    out, lse, _ = attention_forward(query, key, value, **options, **forward_only)
    rng_state, unused = (query.new_zeros(shape, dtype=torch.uint64) for shape in (2, ()))
    return out, convert_to_flash_lse(lse), rng_state, unused, query.new_empty(0)


def _flash_forward_into(out: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    result, lse, *_ = _flash_forward(*args, **kwargs)
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ArgumentError(
            f"varlen_attn_out: out must be {result.dtype} of shape {tuple(result.shape)}, "
            f"but is {out.dtype} of shape {tuple(out.shape)}"
        )
    out.copy_(result)
    return lse


def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **scale_and_window: Any,
) -> tuple[Tensor, ...]:
    _reject_dropout(dropout_p)
    options = _convert_flash_options(cum_seq_q, cum_seq_k, is_causal, **scale_and_window)
    lse = logsumexp.nan_to_num(nan=math.nan, posinf=0.0)
    grads = _compute_gradients(grad_out, grad_logsumexp, query, key, value, out, lse, **options)
    return tuple(map(_match_strides, (query, key, value), grads))


def _convert_flash_options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> dict[str, Any]:
    return {
        "scale": scale,
        "causal": is_causal,
        "window": convert_flash_window(window_size_left, window_size_right),
        "cu_seqlens_q": cum_seq_q,
        "cu_seqlens_k": cum_seq_k,
    }


def _compute_gradients(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Returns `dq`, `dk` and `dv` from `lse`, the only softmax statistic that PyTorch saves."""
    if (lse.abs() > _MAX_PRECISE_LSE).any():
        # With a large row maximum, as under a mask of -1e9, lse has lost the log-sum to rounding. Recompute
        # both.
        _, _, stats = attention_forward(q, k, v, **options)
    else:
        stats = torch.stack((lse, torch.zeros_like(lse)), dim=-1)
    return attention_backward(grad_out, grad_lse, q, k, v, out, stats, **options)[:3]


def _match_strides(like: Tensor, result: Tensor) -> Tensor:
    """Returns `result` with the strides of `torch.empty_like(like)`, copying only if they differ."""
    if result.stride() == like.stride():
        return result
    expected = torch.empty_like(like)
    return result if result.stride() == expected.stride() else expected.copy_(result)


def _make_token_major(lse: Tensor) -> Tensor:
    """Returns `lse` `(batch, heads, seq)` with the memory order `(batch, seq, heads)`."""
    return lse if lse.shape[2] == 1 else lse.mT.contiguous().mT


def _reject_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise ArgumentError(f"PyTorch's flash attention on a CPU: dropout_p must be 0, but is {dropout_p}")


def _reject_forward_only_arguments(arguments: dict[str, Tensor | None]) -> None:
    for name, argument in arguments.items():
        if argument is not None:
            raise ArgumentError(
                f"_flash_attention_forward: {name} must be None when gradients are needed, "
                "since PyTorch does not pass it to the backward kernel"
            )
