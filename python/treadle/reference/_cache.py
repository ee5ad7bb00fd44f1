"""Reads and writes of a KV cache, which may be quantized."""

from __future__ import annotations

import torch
from torch import Tensor

from treadle._quantized import QuantizedTensor

from ._quantized import dequantize_tensor, quantize_tensor
from ._sequences import get_slots, get_spans


def append_kv(
    k_cache: Tensor | QuantizedTensor,
    v_cache: Tensor | QuantizedTensor,
    k: Tensor,
    v: Tensor,
    *,
    start: Tensor,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    """Reference for `treadle.append_kv`, with the same arguments and shapes.

    Example:
        >>> caches, new = torch.zeros(2, 1, 3, 1, 1), torch.ones(2, 1, 1, 1, 1)
        >>> treadle.reference.append_kv(*caches, *new, start=torch.tensor([2]))
        >>> caches[0].flatten()
        tensor([0., 0., 1.])
    """
    for b, new in enumerate(get_spans(k, cu_seqlens)):
        tokens = torch.arange(new.length, device=k.device) + int(start[b])
        write_tokens(k_cache, block_table, b, tokens, k[new.index])
        write_tokens(v_cache, block_table, b, tokens, v[new.index])


def read_cache(cache: Tensor | QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Returns the value of a quantized `cache` in `dtype`, and a float one unchanged."""
    return dequantize_tensor(cache, dtype) if isinstance(cache, QuantizedTensor) else cache


def write_tokens(
    cache: Tensor | QuantizedTensor, block_table: Tensor | None, b: int, tokens: Tensor, values: Tensor
) -> None:
    """Stores `values` as the `tokens` of sequence `b`."""
    if isinstance(cache, QuantizedTensor):
        quantized = quantize_tensor(values, cache.format)
        write_tokens(cache.data.view(torch.int8), block_table, b, tokens, quantized.data.view(torch.int8))
        write_tokens(cache.scales, block_table, b, tokens, quantized.scales)
    else:
        cache[get_slots(cache, block_table, b, tokens)] = values.to(cache.dtype)
