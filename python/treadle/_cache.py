"""Writes to a KV cache, and the unpacking of a quantized one."""

from torch import Tensor

from treadle import _core
from treadle._library import Operator
from treadle._quantized import QuantizedTensor
from treadle._tensors import reject_gradients

_append_kv = Operator(
    "append_kv(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor start, "
    "Tensor? block_table, Tensor? cu_seqlens, Tensor(c!)? k_scales, Tensor(d!)? v_scales) -> ()",
    _core.append_kv,
)


def unpack_cache(operator: str, name: str, cache: Tensor | QuantizedTensor) -> tuple[Tensor, Tensor | None]:
    """Returns the elements of `cache` and, if it is quantized, its scales. The C++ operator checks both."""
    if not isinstance(cache, QuantizedTensor):
        return cache, None
    if cache.format not in ("int8", "fp8"):
        raise ValueError(f"{operator}: {name} must have the format 'int8' or 'fp8', but has {cache.format!r}")
    return cache.data, cache.scales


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
    """Writes new keys and values into a KV cache, in place. Not differentiable.

    Args:
        k_cache, v_cache: Dense `(B, capacity, H, D)`, or page pools `(pages, page_size, H, D)`. If they are
            `"int8"` or `"fp8"` `QuantizedTensor`s, each head of each token is stored as `quantize_tensor`
            rounds it.
        k, v: The new tokens: `(B, S, H, D)`, or packed `(T, H, D)`.
        start: `(B,)` cache position of each sequence's first new token.
        block_table: `(B, max_pages)` page indices, if the caches are page pools.
        cu_seqlens: `(B + 1,)` sequence offsets, if `k` and `v` are packed.

    Example:
        >>> k_cache, v_cache = torch.zeros(2, 1, 4, 1, 1)
        >>> new = torch.ones(1, 2, 1, 1)
        >>> treadle.append_kv(k_cache, v_cache, new, new, start=torch.tensor([1]))
        >>> k_cache.flatten()
        tensor([0., 1., 1., 0.])
    """
    k_scales = v_scales = None
    if not (isinstance(k_cache, Tensor) and isinstance(v_cache, Tensor)):
        k_cache, k_scales = unpack_cache("append_kv", "k_cache", k_cache)
        v_cache, v_scales = unpack_cache("append_kv", "v_cache", v_cache)
        reject_gradients("append_kv", k_scales=k_scales, v_scales=v_scales)
    reject_gradients("append_kv", k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    _append_kv(k_cache, v_cache, k, v, start, block_table, cu_seqlens, k_scales, v_scales)
