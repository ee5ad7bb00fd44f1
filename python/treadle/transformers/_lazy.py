"""Tensors that Treadle's attention reads in a compact form, and other code as dense tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

# Tensor metadata that models and torch.compile query. None of it requires the values.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad is_leaf _base"
_LAYOUT_FLAGS = "is_nested is_sparse is_mkldnn is_quantized"
_METHODS = "size dim stride storage_offset untyped_storage is_conj is_neg _is_view"
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in f"{_PROPERTIES} {_LAYOUT_FLAGS}".split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}


class LazyTensor(torch.Tensor):
    """A tensor that calls `build` when an operator first reads its values."""

    build: Callable[[], torch.Tensor]
    dense: torch.Tensor | None

    def materialize(self) -> torch.Tensor:
        if self.dense is None:
            self.dense = self.build()
        return self.dense

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Called by generate() and activation checkpointing.
        if func is torch.Tensor.contiguous or func is torch.Tensor.detach:
            return args[0]
        # Called on every argument by device_map's hooks.
        if func is torch.Tensor.to and isinstance(args[0], cls):
            probe = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if probe.to(*args[1:], **kwargs) is probe:
                return args[0]
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs))
        return func(*args, **kwargs)


Lazy = TypeVar("Lazy", bound=LazyTensor)


def allocate_lazy(
    lazy_class: type[Lazy],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
    traced_class: type[Lazy] | None = None,
) -> Lazy:
    """Returns a `lazy_class`, or a `traced_class` for fake tensors, on which `as_subclass` does not work."""
    # NaN makes it obvious if native code ever reads the placeholder.
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device)
    if type(placeholder) is torch.Tensor or traced_class is None:
        lazy = placeholder.expand(shape).as_subclass(lazy_class)
    else:
        strides = [0] * len(shape)
        lazy = traced_class._make_wrapper_subclass(
            traced_class, shape, strides, dtype=dtype, device=placeholder.device
        )
    lazy.dense = None
    return lazy
