"""Operators on groups of consecutive rows, as in a mixture of experts."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    ends: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    """Reference for `treadle.grouped_matmul`, with the same arguments, shapes and result.

    Example:
        >>> x, weight = torch.ones(3, 4), torch.ones(2, 4, 5)
        >>> treadle.reference.grouped_matmul(x, weight, sizes=torch.tensor([1, 2])).shape
        torch.Size([3, 5])
    """
    out = x.new_zeros(len(x), weight.shape[2])
    for group, rows in enumerate(_get_group_slices(ends, sizes)):
        product = x[rows] @ weight[group]
        out[rows] = product if bias is None else product + bias[group]
    return out


def grouped_bias_add(
    x: Tensor, bias: Tensor, *, ends: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    """Reference for `treadle.grouped_bias_add`, with the same arguments, shapes and result.

    Example:
        >>> treadle.reference.grouped_bias_add(torch.zeros(3, 2), torch.eye(2), sizes=torch.tensor([1, 2]))[2]
        tensor([0., 1.])
    """
    out = torch.zeros_like(x)
    for group, rows in enumerate(_get_group_slices(ends, sizes)):
        out[rows] = x[rows] + bias[group]
    return out


def grouped_bias_add_grad(
    grad: Tensor,
    *,
    ends: Tensor | None = None,
    sizes: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Reference for `treadle.grouped_bias_add_grad`, with the same arguments, shapes and result.

    Example:
        >>> treadle.reference.grouped_bias_add_grad(torch.ones(2, 3, 1)).flatten()
        tensor([3., 3.])
    """
    out_dtype = out_dtype or grad.dtype
    grad = grad.to(torch.promote_types(grad.dtype, out_dtype))
    if ends is None and sizes is None:
        return grad.sum(1).to(out_dtype)
    groups = _get_group_slices(ends, sizes)
    out = grad.new_zeros(len(groups), grad.shape[1], dtype=out_dtype)
    for group, rows in enumerate(groups):
        out[group] = grad[rows].sum(0)
    return out


def _get_group_slices(ends: Tensor | None, sizes: Tensor | None) -> list[slice]:
    if ends is None:
        assert sizes is not None, "groups are given by either ends or sizes"
        ends = sizes.cumsum(0)
    return [slice(start, end) for start, end in pairwise([0, *ends.tolist()])]
