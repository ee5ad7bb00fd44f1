"""Quantized weights as module state."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import treadle
from treadle import QuantizedTensor


class WeightModule(nn.Module):
    """A module in which a weight `name` is a parameter, or the buffers `{name}_data` and `{name}_scales`.

    The buffers hold the logical shape `(..., N, K)`, and keep their dtypes in `to(dtype)`. Reading the
    attribute `name` then gives a `DequantizedView`, and assigning a parameter to it removes the buffers.
    """

    activation_format: str | None = None
    compute_dtype: torch.dtype  # of the views; PEFT also reads it, for the dtype of an adapter
    is_transposed = False  # whether a float weight is `(..., K, N)`
    # Replaced and never mutated, so that shallow copies of a module stay independent.
    quantized_weights: dict[str, QuantizedTensor] = {}  # noqa: RUF012

    def get_weight(self, name: str = "weight") -> Tensor | QuantizedTensor:
        """Returns the weight `name` as the operators take it, without a copy."""
        cached = self.quantized_weights.get(name)
        if cached is None:
            parameter = self._parameters.get(name)
            weight: Tensor = getattr(self, name) if parameter is None else parameter
            return weight.mT if self.is_transposed else weight
        data: Any = self._buffers[name + "_data"]
        scales: Any = self._buffers[name + "_scales"]
        if torch.compiler.is_compiling() or data is not cached.data or scales is not cached.scales:
            return QuantizedTensor(data, scales, cached.format, cached.block_shape)
        return cached

    def set_quantized_weight(self, name: str, weight: QuantizedTensor) -> None:
        """Replaces the parameter or the quantized weight `name`."""
        if name not in self.quantized_weights:
            self.compute_dtype = getattr(self, name).dtype
            delattr(self, name)
        self.register_buffer(name + "_data", weight.data)
        self.register_buffer(name + "_scales", weight.scales)
        self.quantized_weights = {**self.quantized_weights, name: weight}

    def __getattr__(self, name: str) -> Any:
        if name not in self.quantized_weights:
            return super().__getattr__(name)
        weight: Any = self.get_weight(name)
        if torch.compiler.is_compiling():  # eliminated as dead code if only its metadata is read
            return _dequantize(weight, self.compute_dtype, self.is_transposed)
        return DequantizedView(weight, self.compute_dtype, self.is_transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.quantized_weights:
            if isinstance(value, DequantizedView):  # PEFT assigns a layer its own weight when it unloads
                return self.set_quantized_weight(name, value.quantized)
            if not isinstance(value, nn.Parameter):
                _reject_write(f"assigning a {type(value).__name__} to {name}")
            self.quantized_weights = {k: v for k, v in self.quantized_weights.items() if k != name}
            del self._buffers[name + "_data"], self._buffers[name + "_scales"]
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = [
            self._buffers[name + part] for name in self.quantized_weights for part in ("_data", "_scales")
        ]

        def apply_without_cast(tensor: Tensor) -> Tensor:
            if any(tensor is buffer for buffer in packed):  # `to(dtype)` does not cast integers
                return fn(tensor.view(torch.uint8)).view(tensor.dtype)
            return fn(tensor)

        super()._apply(apply_without_cast, recurse)  # type: ignore[no-untyped-call]
        if packed:
            self.compute_dtype = fn(torch.empty(0, dtype=self.compute_dtype)).dtype
            self.quantized_weights = {name: self.get_weight(name) for name in self.quantized_weights}  # type: ignore[misc]
        return self


class DequantizedView(Tensor):
    """A read-only float tensor without storage, which each operator that reads it dequantizes.

    Code that bypasses a module's `forward`, such as DoRA or a router that upcasts its weight, would otherwise
    compute on codes without their scales.
    """

    quantized: QuantizedTensor
    is_transposed: bool
    _is_hf_initialized = True  # transformers' initializers skip it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, quantized: QuantizedTensor, dtype: torch.dtype, is_transposed: bool) -> Self:
        *batch, rows, columns = quantized.shape
        shape = (*batch, columns, rows) if is_transposed else (*batch, rows, columns)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=quantized.device)
        view.quantized, view.is_transposed = quantized, is_transposed
        return view

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, _: Tensor) -> None:
        _reject_write("assigning to its data")

    def dequantize(self) -> Tensor:
        return _dequantize(self.quantized, self.dtype, self.is_transposed)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for index, argument in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            if argument.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(value)):
                _reject_write(str(func))
        if func is torch.ops.aten.detach.default:
            return cls(args[0].quantized, args[0].dtype, args[0].is_transposed)
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _dequantize(weight: QuantizedTensor, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    value = treadle.dequantize_tensor(weight, dtype)
    return value.mT.contiguous() if is_transposed else value


def _reject_write(operation: str) -> NoReturn:
    raise ValueError(
        f"treadle.transformers: a quantized weight is read-only, but {operation} writes to it. To merge an "
        "adapter, load it on the float model, or call dequantize() on a model from a quantized checkpoint."
    )


def find_quantized_weights(model: nn.Module) -> dict[str, Any]:
    """Maps the parameter name that each quantized weight of `model` replaces to its `QuantizedTensor`."""
    return {
        f"{prefix}.{name}".removeprefix("."): module.get_weight(name)
        for prefix, module in model.named_modules()
        if isinstance(module, WeightModule)
        for name in module.quantized_weights
    }
