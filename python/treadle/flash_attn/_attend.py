"""Translates flash-attn's options to those of `treadle.attention`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from treadle._attention import attention, validate_attention
from treadle._compat import convert_flash_window, convert_to_flash_lse


def attend(
    qkv: Sequence[Tensor],
    deterministic: bool,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
    sinks: Tensor | None,
    append_start: Tensor | None = None,
    **layout_options: Any,
) -> Any:
    """Returns `out`, or `(out, lse, None)`. `layout_options` are the length and paging options.

    With `append_start`, the positions of a pending cache write, it only validates: see `validate_attention`.
    """
    if len(window_size) != 2:
        raise ValueError(f"window_size must be (left, right), but is {window_size}")
    q, k, v = qkv
    options: dict[str, Any] = {
        "scale": softmax_scale,
        "causal": causal,
        "window": convert_flash_window(*window_size),
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "softcap": softcap or None,
        "dropout_p": dropout_p,
        **layout_options,
    }
    if append_start is not None:
        return validate_attention(append_start, q, k, v, options)
    result = attention(q, k, v, deterministic=deterministic, return_lse=return_attn_probs, **options)
    return (result[0], convert_to_flash_lse(result[1]), None) if return_attn_probs else result
