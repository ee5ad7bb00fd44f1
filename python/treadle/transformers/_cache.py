"""KV cache layers that append in place, and the hook that puts them in a model's `DynamicCache`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

import treadle
from treadle import QuantizedTensor
from treadle._library import advise_huge_pages
from treadle._tensors import KERNEL_DTYPES, PLAIN_TYPES

from ._lazy import LazyTensor, allocate_lazy

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_MIN_SPARE_SLOTS = 64

# The keys, the values and, if they are quantized, the scales of each. All are `(B, capacity, H, width)`.
Buffers = tuple[Any, Any, Any, Any]
# The batch size, the head count, the head dimensions of the keys and of the values, the dtype and the device.
Layout = tuple[int, int, int, int, torch.dtype, torch.device]


class QuantizedStates(LazyTensor):
    """`(B, H, S, D)` keys or values that are dequantized only if code outside Treadle uses them."""

    quantized: QuantizedTensor  # (B, S, H, D)


def _dequantize_states(states: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return treadle.dequantize_tensor(states, dtype).transpose(1, 2)


def _get_layout(keys: Tensor, values: Tensor) -> Layout | None:
    """Returns the layout of `(B, H, S, D)` states, or `None` if `treadle.append_kv` does not take them."""
    is_supported = (
        type(keys) in PLAIN_TYPES
        and type(values) in PLAIN_TYPES
        and keys.ndim == 4
        and keys.shape[:-1] == values.shape[:-1]
        and keys.dtype in KERNEL_DTYPES
        and values.dtype in KERNEL_DTYPES
    )
    if not is_supported:
        return None
    dtype = torch.promote_types(keys.dtype, values.dtype)  # they differ under autocast
    return keys.shape[0], keys.shape[1], keys.shape[3], values.shape[3], dtype, keys.device


class InPlaceLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A `DynamicLayer` whose tokens are slots `[begin, end)` of token-major buffers with spare capacity.

    Assigning `keys` or `values` releases the buffers, and the layer then holds the float tensors of its base
    class, which it never writes to. That is how an update with gradients, and any inherited method, works.
    The next update without gradients copies them to new buffers.
    """

    def __init__(self, source: DynamicLayer, kv_format: str | None) -> None:
        self.kv_format = kv_format
        self.buffers: Buffers | None = None
        self.begin = self.end = self._capacity = 0
        self._layout: Any = None
        self._states: list[Any] = [None, None]
        for name, value in source.__dict__.items():
            setattr(self, name, value)

    def _get_states(self, index: int) -> Any:
        if self.buffers is None:
            return self._states[index]
        states = self._view_slots(index, self.begin, self.end)
        return (
            states.transpose(1, 2) if self.kv_format is None else _dequantize_states(states, self._layout[4])
        )

    def _set_states(self, index: int, states: Tensor | None) -> None:
        if self.buffers is not None:
            self._states, self.buffers = [self.keys, self.values], None
        self._states[index] = states

    @property
    def keys(self) -> Any:
        return self._get_states(0)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._set_states(0, states)

    @property
    def values(self) -> Any:
        return self._get_states(1)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._set_states(1, states)

    def _view_slots(self, index: int, begin: int, end: int) -> Any:
        buffers: Any = self.buffers
        data = buffers[index][:, begin:end]
        if self.kv_format is None:
            return data
        return QuantizedTensor(data, buffers[index + 2][:, begin:end], self.kv_format)

    def _get_visible_begin(self) -> int:
        """Returns the first slot that the next token attends to."""
        return self.begin

    def reserve_slots(self, count: int, layout: Layout) -> tuple[Buffers, int, int]:
        """Ensures `count` free slots. Returns the buffers, and the slots that new tokens attend to."""
        buffers = self.buffers
        if buffers is None or layout != self._layout or self.end + count > self._capacity:
            buffers = self._reallocate(count, layout)
        return buffers, self._get_visible_begin(), self.end

    def commit_slots(self, count: int) -> None:
        """Adds the `count` tokens that have been written to the reserved slots."""
        self.end += count

    def _reallocate(self, count: int, layout: Layout) -> Buffers:
        batch, heads, key_dim, value_dim, dtype, device = layout
        old_buffers = self.buffers if layout == self._layout else None
        has_states = old_buffers is None and self.is_initialized and self.keys.numel() > 0
        states = (self.keys, self.values) if has_states else None
        if states is not None and (states[0].shape[0], states[0].shape[1]) != (batch, heads):
            raise ValueError(
                f"treadle.transformers: the cache has keys of shape {tuple(states[0].shape)}, but the new "
                f"keys have a batch size of {batch} and {heads} heads"
            )
        length = self.end - self.begin if old_buffers is not None else states[0].shape[2] if states else 0
        # Geometric growth amortizes the copies. A compiled graph gets no spare slots, so it has one branch.
        spare_count = 0 if torch.compiler.is_compiling() else max(_MIN_SPARE_SLOTS, length // 4)
        shape = (batch, length + count + spare_count, heads)
        data_dtype = dtype if self.kv_format is None else KV_DTYPES[self.kv_format]
        k, v = [
            torch.empty((*shape, width), dtype=data_dtype, device=device) for width in (key_dim, value_dim)
        ]
        k_scales = v_scales = None
        if self.kv_format is not None:
            k_scales, v_scales = [torch.empty((*shape, 1), dtype=torch.float32, device=device) for _ in "kv"]
        buffers = k, v, k_scales, v_scales
        if not torch.compiler.is_compiling():
            advise_huge_pages(k)
            advise_huge_pages(v)
        for new, old in zip(buffers, old_buffers or (), strict=False):
            if new is not None:
                new[:, :length] = old[:, self.begin : self.end]
        self.buffers, self._layout, self._capacity, self._states = buffers, layout, shape[1], [None, None]
        self.begin, self.end, self.device, self.is_initialized = 0, length, device, True
        if states is not None:
            self._write_slots(0, *states)
        return buffers

    def _write_slots(self, begin: int, keys: Tensor, values: Tensor) -> None:
        batch, *_, dtype, device = self._layout
        caches = [self._view_slots(index, 0, self._capacity) for index in (0, 1)]
        k, v = [states.transpose(1, 2).to(device, dtype) for states in (keys, values)]
        treadle.append_kv(caches[0], caches[1], k, v, start=torch.full((batch,), begin, device=device))

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        # Autograd may save the returned tensors, and a compiler fuses the concatenation of float ones.
        is_functional = torch.is_grad_enabled() or (torch.compiler.is_compiling() and self.kv_format is None)
        layout = None if is_functional else _get_layout(key_states, value_states)
        if layout is None:
            return super().update(key_states, value_states, *args, **kwargs)
        count = key_states.shape[2]
        _, begin, end = self.reserve_slots(count, layout)
        self._write_slots(end, key_states, value_states)
        keys, values = [self._view_slots(index, begin, end + count) for index in (0, 1)]
        self.commit_slots(count)
        return self._wrap_states(keys, key_states.dtype), self._wrap_states(values, value_states.dtype)

    def _wrap_states(self, states: Tensor | QuantizedTensor, dtype: torch.dtype) -> Tensor:
        if isinstance(states, Tensor):
            return states.transpose(1, 2).to(dtype)
        if torch.compiler.is_compiling():
            return _dequantize_states(states, dtype)
        batch, length, heads, width = states.shape
        lazy = allocate_lazy(QuantizedStates, (batch, heads, length, width), dtype, states.device)
        lazy.quantized, lazy.build = states, functools.partial(_dequantize_states, states, dtype)
        return lazy

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.buffers is None else self.end - self.begin

    def reset(self) -> None:
        self.buffers = None
        super().reset()

    def crop(self, tokens_to_remove: int) -> None:
        if self.buffers is None or tokens_to_remove > 0:
            return super().crop(tokens_to_remove)
        self.commit_slots(max(tokens_to_remove, self.begin - self.end))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.buffers is None:
            return super().batch_select_indices(indices)
        rows = torch.arange(self._layout[0], device=self.device)[indices]
        selected: Any = []
        for buffer in self.buffers:
            selected.append(None if buffer is None else buffer.new_empty((len(rows), *buffer.shape[1:])))
            if buffer is not None:
                # As bytes, since PyTorch does not index fp8.
                source, target = [
                    x[:, self.begin : self.end].view(torch.uint8) for x in (buffer, selected[-1])
                ]
                torch.index_select(source, 0, rows, out=target)
        self.buffers, self._layout = tuple(selected), (len(rows), *self._layout[1:])

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.get_seq_length() > 0:
            self.batch_select_indices(beam_idx.to(self.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.buffers is None:
            return super().batch_repeat_interleave(repeats)
        self.batch_select_indices(
            torch.arange(self._layout[0], device=self.device).repeat_interleave(repeats)
        )


class InPlaceSlidingWindowLayer(InPlaceLayer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    """The window moves through the buffers. At their end, it is copied to the start of new ones."""

    def _get_visible_begin(self) -> int:
        return max(self.begin, self.end - self.sliding_window + 1)

    def commit_slots(self, count: int) -> None:
        self.end += count
        self.cumulative_length += count
        if not self.record_past:
            self.begin = self._get_visible_begin()
            if count > self.sliding_window + _MIN_SPARE_SLOTS:  # releases the memory of a long prompt
                self._reallocate(0, self._layout)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        if self.cumulative_length >= self.sliding_window and not self.record_past:
            return DynamicSlidingWindowLayer.crop(self, tokens_to_remove)  # raises
        super().crop(tokens_to_remove)
        if self.buffers is not None:
            self.begin = self._get_visible_begin()


LAYER_CLASSES: dict[type, type[InPlaceLayer]] = {
    DynamicLayer: InPlaceLayer,
    DynamicSlidingWindowLayer: InPlaceSlidingWindowLayer,
}


def convert_layer(cache: DynamicCache, index: int, kv_format: str | None) -> None:
    """Replaces layer `index` of `cache` with one that appends in place, if its class has a counterpart."""
    layers: list[Any] = cache.layers
    while len(layers) <= index and cache.layer_class_to_replicate is not None:
        layers.append(cache.layer_class_to_replicate())
    if index < len(layers) and type(layers[index]) in LAYER_CLASSES:
        layers[index] = LAYER_CLASSES[type(layers[index])](layers[index], kv_format)


class CacheHook:
    """The forward pre-hook of a module with a `layer_idx`. It converts that layer of the cache argument."""

    def __init__(self, kv_format: str | None) -> None:
        self.kv_format = kv_format

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.kv_format is None and torch.compiler.is_compiling():
            return
        for argument in (*args, *kwargs.values()):
            cache = argument.self_attention_cache if isinstance(argument, EncoderDecoderCache) else argument
            if isinstance(cache, DynamicCache) and not cache.offloading:
                convert_layer(cache, module.layer_idx, self.kv_format)  # type: ignore[arg-type]
            elif (
                self.kv_format is not None
                and cache is not None
                and (isinstance(cache, Cache) or argument is kwargs.get("cache"))
            ):
                raise ValueError(
                    f"treadle.transformers: kv_format={self.kv_format!r} requires a DynamicCache without "
                    f"offloading, but the cache is a {type(cache).__name__}"
                )
