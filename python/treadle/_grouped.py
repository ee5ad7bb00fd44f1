"""Grouped GEMM and bias operators for mixture-of-experts layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._autocast import autocast_operands
from treadle._library import Gradients, Operator
from treadle._tensors import require_rank, require_tensor

_GROUP_SCHEMA = "Tensor? ends, Tensor? sizes"


def _count_groups(grad: Tensor, ends: Tensor | None, sizes: Tensor | None) -> int:
    groups = ends if ends is not None else sizes
    if groups is not None:
        return groups.numel()
    return grad.shape[0] if grad.ndim == 3 else 0


_matmul = Operator(
    f"grouped_matmul(Tensor x, Tensor weight, Tensor? bias, {_GROUP_SCHEMA}) -> Tensor",
    _core.grouped_matmul,
    lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[2])),
)
_weight_grad = Operator(
    f"grouped_matmul_weight_grad(Tensor x, Tensor grad, {_GROUP_SCHEMA}) -> Tensor",
    _core.grouped_matmul_weight_grad,
    lambda x, grad, *groups: x.new_empty((_count_groups(x, *groups), x.shape[1], grad.shape[1])),
)
_bias_add = Operator(
    f"grouped_bias_add(Tensor x, Tensor bias, {_GROUP_SCHEMA}) -> Tensor",
    _core.grouped_bias_add,
    lambda x, *_: torch.empty_like(x),
)
_bias_grad = Operator(
    f"grouped_bias_add_grad(Tensor grad, {_GROUP_SCHEMA}, ScalarType? out_dtype) -> Tensor",
    lambda *args: _core.grouped_bias_add_grad(*args[:-1]),
    lambda grad, ends, sizes, dtype: grad.new_empty(
        (_count_groups(grad, ends, sizes), grad.shape[-1]), dtype=dtype
    ),
)


def _compute_matmul_gradients(
    needs_input_grad: Sequence[bool],
    gradients: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Any,
    *groups: Tensor | None,
) -> Gradients:
    grad = gradients[0].contiguous()
    dweight = None
    if needs_input_grad[1]:  # dweight gets the same memory layout as weight.
        dweight = (
            _weight_grad(grad, x, *groups).mT if weight.stride(1) == 1 else _weight_grad(x, grad, *groups)
        )
    return (
        _matmul(grad, weight.mT, None, *groups) if needs_input_grad[0] else None,
        dweight,
        _bias_grad(grad, *groups, bias.dtype) if needs_input_grad[2] else None,
    )


def _compute_bias_add_gradients(
    needs_input_grad: Sequence[bool], gradients: Sequence[Tensor], bias: Tensor, *groups: Tensor | None
) -> Gradients:
    return gradients[0], _bias_grad(gradients[0], *groups, bias.dtype) if needs_input_grad[1] else None


def _compute_bias_grad_gradients(
    _needs_input_grad: object,
    gradients: Sequence[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    ends: Tensor | None,
    sizes: Tensor | None,
) -> Gradients:
    if ends is None and sizes is None:
        return (gradients[0].to(dtype)[:, None].expand(shape),)
    return (_bias_add(gradients[0].new_zeros((), dtype=dtype).expand(shape), gradients[0], ends, sizes),)


_matmul.register_backward(_compute_matmul_gradients)
_bias_add.register_backward(_compute_bias_add_gradients, select_saved=lambda args, _: args[1:])
_bias_grad.register_backward(
    _compute_bias_grad_gradients, select_saved=lambda args, _: (args[0].shape, args[0].dtype, *args[1:3])
)


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    ends: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    """Grouped GEMM: multiplies each group of consecutive rows by that group's matrix. Differentiable.

    Args:
        x: `(T, K)` rows, sorted by group.
        weight: `(G, K, N)`. A transposed view is not copied.
        bias: `(G, N)`, added to each group's rows.
        ends: `(G,)` exclusive end row of each group. Pass either `ends` or `sizes`.
        sizes: `(G,)` row count of each group. They must sum to `T`.

    Returns:
        `(T, N)`.

    Example:
        >>> weight = torch.tensor([[[2.0]], [[5.0]]])
        >>> treadle.grouped_matmul(torch.ones(3, 1), weight, sizes=torch.tensor([1, 2])).flatten()
        tensor([2., 5., 5.])
    """
    require_rank("grouped_matmul", "x", x, 2)
    require_rank("grouped_matmul", "weight", weight, 3)
    out: Tensor = _matmul(*autocast_operands(x, weight), bias, ends, sizes)
    return out


def grouped_bias_add(
    x: Tensor, bias: Tensor, *, ends: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    """Adds each group's bias to its rows. Differentiable.

    Args:
        x: `(T, H)` rows, sorted by group.
        bias: `(G, H)`.
        ends, sizes: The groups, as for `treadle.grouped_matmul`.

    Returns:
        `(T, H)`.

    Example:
        >>> bias = torch.tensor([[2.0], [5.0]])
        >>> treadle.grouped_bias_add(torch.ones(3, 1), bias, ends=torch.tensor([1, 3])).flatten()
        tensor([3., 6., 6.])
    """
    require_tensor("grouped_bias_add", "x", x)
    out: Tensor = _bias_add(x, bias, ends, sizes)
    return out


def grouped_bias_add_grad(
    grad: Tensor,
    *,
    ends: Tensor | None = None,
    sizes: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Sums each group's rows, which gives the bias gradient of the grouped operators.

    Args:
        grad: `(T, H)` rows, sorted by group. Without `ends` and `sizes`, `(G, C, H)`.
        ends, sizes: The groups, as for `treadle.grouped_matmul`.
        out_dtype: The result's dtype. The default is that of `grad`.

    Returns:
        `(G, H)`, with zeros for an empty group.

    Example:
        >>> treadle.grouped_bias_add_grad(torch.ones(5, 1), sizes=torch.tensor([2, 0, 3])).flatten()
        tensor([2., 0., 3.])
    """
    require_rank("grouped_bias_add_grad", "grad", grad, 2, 3)
    out: Tensor = _bias_grad(grad, ends, sizes, out_dtype)
    return out
