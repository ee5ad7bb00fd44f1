"""The mask that a model passes to its attention layers: eager attention's, materialized lazily."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.masking_utils import causal_mask_function, eager_mask

from treadle._tensors import can_read_values

from ._lazy import LazyTensor, allocate_lazy
from ._pattern import MaskFunction, parse_mask_function


class LazyMask(LazyTensor):
    """An additive `(B, 1, Sq, Sk)` mask that is materialized only if code outside Treadle uses its values.

    Treadle reads `arguments`, the equivalent options of `treadle.attention` for `extent = (B, Sq, Sk)`. Model
    code that slices, modifies or adds the mask gets the same values as under eager attention.
    """

    extent: tuple[int, int, int]
    arguments: dict[str, Any]


class _TracedMask(LazyMask):
    """A `LazyMask` without placeholder storage, for tracing."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"treadle.transformers: {func} reads an attention mask that is not materialized")


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> torch.Tensor:
    """The `AttentionMaskInterface` function. Never returns `None`, so the mask alone defines visibility."""
    build: Callable[..., torch.Tensor] = functools.partial(
        eager_mask,
        batch_size,
        q_length,
        kv_length,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        dtype=dtype,
        use_vmap=use_vmap,
        device=device,
    )
    pattern = (
        parse_mask_function(mask_function) if attention_mask is None or attention_mask.ndim == 2 else None
    )
    if torch.compiler.is_compiling() and isinstance(q_offset, torch.Tensor):
        return build(q_offset=q_offset)
    mask = allocate_lazy(LazyMask, (batch_size, 1, q_length, kv_length), dtype, device, _TracedMask)
    mask.extent = (batch_size, q_length, kv_length)
    if pattern is None:  # Still a LazyMask, which unlike a user's mask combines with `cu_seq_lens_q`.
        mask.dense = build(q_offset=q_offset)
        return mask

    # A tensor q_offset is a static cache's counter, which the first layer increments in place.
    if isinstance(q_offset, torch.Tensor):
        q_offset = int(q_offset) if can_read_values(q_offset) else q_offset.clone()
    mask.build = functools.partial(build, q_offset=q_offset)
    mask.arguments = pattern.make_arguments(batch_size, q_length, kv_length, q_offset, kv_offset, device)
    if attention_mask is not None:
        written_count = kv_length
        if pattern.right == 0 and not isinstance(q_offset, torch.Tensor):
            written_count = min(kv_length, q_offset - kv_offset + q_length)
        key_mask = attention_mask[:, kv_offset : kv_offset + kv_length]
        if key_mask.shape[1] < kv_length:  # Mask a static cache's slots beyond attention_mask.
            key_mask = torch.nn.functional.pad(key_mask, (0, kv_length - key_mask.shape[1]))
        if not can_read_values(key_mask) or not key_mask[:, :written_count].all():
            mask.arguments["key_mask"] = key_mask[:batch_size].bool()
    return mask
