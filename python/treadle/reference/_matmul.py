"""Batched GEMM."""

from __future__ import annotations

import torch
from torch import Tensor


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Reference for `treadle.baddbmm`, with the same arguments, shapes and result.

    A term whose factor is zero is omitted, so its NaNs do not propagate.

    Example:
        >>> treadle.reference.baddbmm(torch.tensor(torch.nan), *torch.ones(2, 1, 1, 1), beta=0)
        tensor([[[1.]]])
    """
    out_dtype = out_dtype or batch1.dtype
    dtype = torch.promote_types(batch1.dtype, out_dtype)
    result = batch1.new_zeros(*batch1.shape[:2], batch2.shape[2], dtype=dtype)
    if alpha != 0 and batch1.shape[2] != 0:
        result = result + alpha * (batch1.to(dtype) @ batch2.to(dtype))
    if beta != 0:
        result = result + beta * input.to(dtype)
    return result.to(out_dtype) if out is None else out.copy_(result)


def bmm(
    batch1: Tensor, batch2: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Reference for `treadle.bmm`, with the same arguments, shapes and result.

    Example:
        >>> treadle.reference.bmm(torch.ones(1, 1, 3), torch.ones(1, 3, 2))
        tensor([[[3., 3.]]])
    """
    return baddbmm(batch1.new_empty(()), batch1, batch2, beta=0, out=out, out_dtype=out_dtype)
