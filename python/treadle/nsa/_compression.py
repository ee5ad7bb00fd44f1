"""Compression of token windows into the entries of NSA's compressed branch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._cache import unpack_cache
from treadle._library import Operator
from treadle._quantized import QuantizedTensor
from treadle._tensors import reject_gradients, require_rank, require_storage
from treadle.nsa._config import Config, pack_config

_INPUT_SCHEMA = "Tensor x, Tensor? weight, Tensor? cu_seqlens, int[] cfg"


def _allocate(
    x: Tensor, _weight: Tensor | None, cu_seqlens: Tensor | None, cfg: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    block, stride = cfg[:2]
    *batch, tokens, heads, dim = x.shape
    if cu_seqlens is not None:
        return x.new_empty((*batch, tokens // stride, heads, dim)), cu_seqlens.new_empty(cu_seqlens.shape)
    return x.new_empty((*batch, torch.sym_max(0, (tokens - block) // stride + 1), heads, dim)), None


_compress = Operator(f"compress({_INPUT_SCHEMA}) -> (Tensor, Tensor?)", _core.compress, _allocate)
_backward = Operator(
    f"compress_backward(Tensor dy, {_INPUT_SCHEMA}) -> (Tensor, Tensor?)",
    _core.compress_backward,
    lambda _dy, x, weight, *_: (torch.empty_like(x), None if weight is None else torch.empty_like(weight)),
)
_append = Operator(
    "append_compressed(Tensor(a!) cache_cmp, Tensor cache, Tensor? weight, Tensor start, Tensor seqlens, "
    "Tensor? block_table, Tensor? block_table_cmp, Tensor? cache_scales, Tensor(b!)? cache_cmp_scales, "
    "int[] cfg) -> ()",
    _core.append_compressed,
)
_compress.register_backward(lambda _needs_input_grad, gradients, *args: _backward(gradients[0], *args))


def compress(x: Tensor, weight: Tensor | None, cfg: Config, *, cu_seqlens: Tensor | None = None) -> Any:
    """Compresses each window of `cfg.compress_block` tokens into one entry. Differentiable.

    Args:
        x: `(B, S, H, D)`, or packed `(T, H, D)`.
        weight: `(compress_block, H)` weights of the sum over a window, or `None` for the mean.
        cfg: The block sizes.
        cu_seqlens: `(B + 1,)` sequence offsets of a packed `x`.

    Returns:
        `(B, C, H, D)`, with `C = max(0, (S - compress_block) // compress_stride + 1)`. For packed input, the
        entries `(T // compress_stride, H, D)`, zero where unused, and their `(B + 1,)` offsets.

    Example:
        >>> cfg = treadle.nsa.Config(compress_block=4, compress_stride=2)
        >>> treadle.nsa.compress(torch.arange(8.0).view(1, 8, 1, 1), None, cfg).flatten().tolist()
        [1.5, 3.5, 5.5]
    """
    require_rank("compress", "x", x, 3, 4)
    y, offsets = _compress(x, weight, cu_seqlens, pack_config(cfg))
    return y if cu_seqlens is None else (y, offsets)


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
    """Writes the entries completed by newly cached tokens into `cache_cmp`, in place. Not differentiable.

    Either cache may be quantized, as for `treadle.append_kv`.

    Args:
        cache_cmp: The entry cache: `(B, capacity, H, D)`, or a page pool with `block_table_cmp`.
        cache: The token cache, already updated: `(B, capacity, H, D)`, or a page pool with `block_table`.
        weight, cfg: As for `treadle.nsa.compress`.
        start, seqlens: `(B,)` token counts before and after the update.
        block_table, block_table_cmp: `(B, max_pages)` page indices of `cache` and `cache_cmp`.

    Example:
        >>> cfg = treadle.nsa.Config(compress_block=4, compress_stride=2)
        >>> entries, tokens = torch.zeros(1, 3, 1, 1), torch.arange(8.0).view(1, 8, 1, 1)
        >>> start, seqlens = torch.tensor([5]), torch.tensor([6])
        >>> treadle.nsa.append_compressed(entries, tokens, None, cfg, start=start, seqlens=seqlens)
        >>> entries.flatten().tolist()
        [0.0, 3.5, 0.0]
    """
    name = "append_compressed"
    cache_cmp, entry_scales = unpack_cache(name, "cache_cmp", cache_cmp)
    cache, scales = unpack_cache(name, "cache", cache)
    reject_gradients(
        name,
        cache_cmp=cache_cmp,
        cache=cache,
        weight=weight,
        cache_scales=scales,
        cache_cmp_scales=entry_scales,
    )
    tables = block_table, block_table_cmp
    _append(cache_cmp, cache, weight, start, seqlens, *tables, scales, entry_scales, pack_config(cfg))


def compute_entry_offsets(cu_seqlens: Tensor, cfg: Config) -> Tensor:
    """Returns the offsets of the packed entries that `compress` produces from `cu_seqlens`."""
    require_storage("nsa.attention", cu_seqlens=cu_seqlens)
    entries = ((cu_seqlens.diff() - cfg.compress_block) // cfg.compress_stride + 1).clamp(min=0)
    return torch.nn.functional.pad(entries.cumsum(0), (1, 0))
