"""Matrix multiplications that skip masked terms in both passes, since `0 * NaN` and `0 * inf` are NaN."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor


def compute_masked_dots(left: Tensor, right: Tensor, visible: Tensor) -> Tensor:
    """`left @ right.mT` where `visible`, and 0 elsewhere. All three have a leading batch axis."""
    return cast(Tensor, _MaskedDots.apply(left.to(right.dtype), right, visible))


def sum_visible_rows(weights: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
    """`weights @ rows` without the terms that are not `visible`, whose weights must be 0 or not finite."""
    return cast(Tensor, _MaskedSum.apply(weights.to(rows.dtype), rows, visible))


class _MaskedMatmul(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor) -> Tensor:
        """Applies the product rule, since both subclasses are bilinear."""
        first, second, visible = ctx.saved_tensors
        return cast(Tensor, cls.apply(tangents[0], second, visible) + cls.apply(first, tangents[1], visible))

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[int | None, ...], *inputs: Tensor) -> tuple[Tensor, int]:
        """Folds the mapped axis into the batch axis."""
        mapped = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(inputs, in_dims, strict=True)
        ]
        return cls.apply(*(x.flatten(0, 1) for x in mapped)).unflatten(0, mapped[0].shape[:2]), 0


class _MaskedDots(_MaskedMatmul):
    @staticmethod
    def forward(left: Tensor, right: Tensor, visible: Tensor) -> Tensor:
        return (left @ right.mT).masked_fill_(~visible, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right, visible = ctx.saved_tensors
        return (
            sum_visible_rows(gradient, right, visible),
            sum_visible_rows(gradient.mT, left, visible.mT),
            None,
        )


class _MaskedSum(_MaskedMatmul):
    @staticmethod
    def forward(weights: Tensor, rows: Tensor, visible: Tensor) -> Tensor:
        result = weights @ rows
        if result.isfinite().all():
            return result
        weights, is_finite = weights.masked_fill(~visible, 0), rows.isfinite()
        result = weights @ rows.masked_fill(~is_finite, 0)
        is_read = visible.any(dim=1)
        for batch, index in (is_read & ~is_finite.all(dim=-1)).nonzero().tolist():
            terms = weights[batch, :, index, None] * rows[batch, index]
            result[batch] += terms.where(visible[batch, :, index, None] & ~is_finite[batch, index], 0)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, rows, visible = ctx.saved_tensors
        return (
            compute_masked_dots(gradient, rows, visible),
            sum_visible_rows(weights.mT, gradient, visible.mT),
            None,
        )
