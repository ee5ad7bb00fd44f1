"""Conversion of operands to autocast's dtype."""

from typing import Any

import torch
from torch import Tensor

from treadle._tensors import KERNEL_DTYPES, raise_if_out_of_memory, require_storage

# Above this many stored keys per query, converting K and V costs about as much as the attention itself.
_MAX_CONVERTED_KEYS_PER_QUERY = 16


def autocast_operands(*tensors: Any) -> tuple[Any, ...]:
    """Returns `tensors` in autocast's dtype if autocast is enabled, and otherwise unchanged."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple([_convert(tensor, _get_autocast_dtype(tensor)) for tensor in tensors])


def autocast_attention(
    q: Tensor, k: Tensor, v: Tensor, block_table: Tensor | None, seqused_k: Tensor | None, is_masked: bool
) -> tuple[Tensor, Tensor, Tensor, torch.dtype | None]:
    """Like `autocast_operands`, but a KV cache keeps its dtype: a call may read only a small part of it.

    Returns `q`, `k`, `v` and the dtype to convert the output to, or `None` if it needs no conversion.
    `is_masked` says whether an option other than `seqused_k` can exclude stored keys.
    """
    dtype = _get_autocast_dtype(k)
    if dtype not in (None, k.dtype) and v.dtype == k.dtype and q.dtype in KERNEL_DTYPES:
        is_cache = block_table is not None or seqused_k is not None
        # Only dense shapes describe one sequence, and the choice must not depend on the rest of the batch.
        if block_table is None and q.ndim == k.ndim == 4:
            is_cache = (is_cache or is_masked) and k.shape[1] > _MAX_CONVERTED_KEYS_PER_QUERY * q.shape[1]
        if is_cache:
            return _convert(q, k.dtype), k, v, dtype
    q, k, v = autocast_operands(q, k, v)
    return q, k, v, None


def _get_autocast_dtype(tensor: Any) -> torch.dtype | None:
    if (
        torch._C._is_any_autocast_enabled()
        and isinstance(tensor, Tensor)
        and tensor.dtype in KERNEL_DTYPES
        and torch.is_autocast_enabled(tensor.device.type)
    ):
        return torch.get_autocast_dtype(tensor.device.type)
    return None


def _convert(tensor: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None or tensor.dtype == dtype:
        return tensor
    require_storage("autocast", operand=tensor)
    try:
        return tensor.to(dtype)
    except RuntimeError as error:
        raise_if_out_of_memory("autocast", error)
        raise
