"""Switches linear and experts modules, in place, to Treadle's operators and to quantized weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle import QuantizedTensor

from . import _saving
from ._experts import experts_forward, get_moe_arguments, select_matrix
from ._weights import WeightModule

__all__ = [
    "Linear",
    "convert_experts",
    "convert_linear",
    "get_moe_arguments",
    "get_weight_names",
    "is_experts_module",
    "is_linear_module",
]

_EXPERTS_FLAGS = ("has_gate", "has_bias", "is_transposed", "has_post_expert_norm")


class Linear(WeightModule, nn.Linear):
    """An `nn.Linear` that calls `treadle.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # avoids __getattr__
        return treadle.linear(input, self.get_weight(), bias, activation_format=self.activation_format)


class GroupedLinear(WeightModule, nn.Linear):
    """DeepSeek-V4's block-diagonal layer: `(..., n_groups, K)` gives `(..., n_groups, N / n_groups)`."""

    n_groups: int

    def forward(self, x: Tensor) -> Tensor:
        weight, shape = self.get_weight(), (self.n_groups, -1)
        if isinstance(weight, QuantizedTensor):
            data, scales = weight.data.unflatten(0, shape), weight.scales.unflatten(0, shape)
            weight = QuantizedTensor(data, scales, weight.format, weight.block_shape)
        else:
            weight = weight.unflatten(0, shape)
        outputs = [
            treadle.linear(rows, select_matrix(weight, group), activation_format=self.activation_format)
            for group, rows in enumerate(x.unbind(-2))
        ]
        return torch.stack(outputs, dim=-2)


class Experts(WeightModule):
    """The first base of a converted experts module's class. The second, the model's own, defines the gate."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _allocate_experts, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _make_experts_class(base: type) -> type:
    return type(base.__name__, (Experts, base), {})


def _allocate_experts(base: type) -> Any:
    return object.__new__(_make_experts_class(base))


def is_experts_module(module: nn.Module) -> bool:
    """Whether `module` holds stacked experts that transformers dispatches through `ExpertsInterface`."""
    return all(flag in module.__dict__ for flag in _EXPERTS_FLAGS)


def is_linear_module(module: nn.Module) -> bool:
    """Whether `convert_linear` supports `module`. Another subclass of `nn.Linear` may compute anything."""
    return type(module) in (nn.Linear, Linear) or _is_grouped_linear(module)


def _is_grouped_linear(module: nn.Module) -> bool:
    is_grouped = type(module).__name__.endswith("GroupedLinear") and hasattr(module, "n_groups")
    return is_grouped and isinstance(module, nn.Linear) and module.bias is None


def get_weight_names(module: nn.Module) -> tuple[str, ...]:
    """Returns the names of the weights that Treadle can keep quantized in `module`."""
    if is_experts_module(module):
        return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return ("weight",) if is_linear_module(module) else ()


def convert_linear(module: nn.Linear, format: str | None, activation_format: str | None) -> None:
    """Switches `module` to `treadle.linear`, and quantizes a float weight if `format` is given.

    A weight that is tied to another module's is untied by quantization.
    """
    if not is_linear_module(module):
        raise TypeError(f"treadle.transformers: module must be an nn.Linear, but is {type(module).__name__}")
    _convert(module, GroupedLinear if _is_grouped_linear(module) else Linear, format, activation_format)


def convert_experts(module: nn.Module, format: str | None, activation_format: str | None) -> None:
    """Switches `module` to Treadle's experts function, and quantizes float weights if `format` is given."""
    if not is_experts_module(module):
        raise TypeError(
            f"treadle.transformers: module must call ExpertsInterface, but is {type(module).__name__}"
        )
    module_class: type = type(module)
    converted_class = module_class if isinstance(module, Experts) else _make_experts_class(module_class)
    _convert(module, converted_class, format, activation_format)


def _convert(module: Any, converted_class: type, format: str | None, activation_format: str | None) -> None:
    quantized = {}  # computed first, so that an error leaves the module unchanged
    for name in get_weight_names(module):
        if format is not None and name not in getattr(module, "quantized_weights", ()):
            _saving.install()
            weight = getattr(module, name).detach()
            is_transposed = getattr(module, "is_transposed", False)
            quantized[name] = treadle.quantize_tensor(weight.mT if is_transposed else weight, format)
    module.__class__ = converted_class
    module.activation_format = activation_format
    if "_old_forward" in module.__dict__:  # accelerate's device hook calls the method that it bound
        module._old_forward = type(module).forward.__get__(module)
    for name, weight in quantized.items():
        module.set_quantized_weight(name, weight)
