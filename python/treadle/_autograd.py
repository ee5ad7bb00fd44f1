"""Autograd helpers, which raise an error where autograd would silently produce a zero gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def needs_gradient(*inputs: object) -> bool:
    """Whether grad mode is enabled and one of `inputs` is a tensor that requires a gradient."""
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


class NonDifferentiable(torch.autograd.Function):
    """Attaches `value` to the graph of `_sources`. Its backward pass raises `error_message`."""

    @staticmethod
    def forward(ctx: Any, error_message: str, value: Tensor, *_sources: Tensor | None) -> Tensor:
        ctx.error_message = error_message
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError(ctx.error_message)


def reject_second_derivative(operator: str, gradients: Any, sources: tuple[Tensor | None, ...]) -> Any:
    """Makes a backward pass through `gradients`, a tensor, `None` or a nested list of those, raise."""
    if isinstance(gradients, list):
        return [reject_second_derivative(operator, gradient, sources) for gradient in gradients]
    error_message = f"{operator}: a second derivative (double backward) is not supported"
    return None if gradients is None else NonDifferentiable.apply(error_message, gradients, *sources)
