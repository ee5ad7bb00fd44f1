"""Batched GEMM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._autocast import autocast_operands
from treadle._library import Gradients, Operator
from treadle._tensors import KERNEL_DTYPES, reject_gradients, require_constant, require_rank, require_tensor

_OPERAND_SCHEMA = "Tensor? input, Tensor batch1, Tensor batch2, float beta, float alpha"
_NUMBER_TYPES = (int, float)


def _allocate(_input: Tensor | None, batch1: Tensor, batch2: Tensor, *options: Any) -> Tensor:
    return batch1.new_empty((*batch1.shape[:2], batch2.shape[2]), dtype=options[-1])


_baddbmm = Operator(
    f"baddbmm({_OPERAND_SCHEMA}, ScalarType? out_dtype) -> Tensor",
    lambda *args: _core.baddbmm(*args[:-1]),
    _allocate,
    get_caller_name=lambda args: "bmm" if args[0] is None else "baddbmm",
)
_baddbmm_into = Operator(
    f"baddbmm_into(Tensor(a!) out, {_OPERAND_SCHEMA}) -> ()",
    _core.baddbmm,
    get_caller_name=lambda args: "bmm" if args[1] is None else "baddbmm",
)


def _compute_gradients(
    needs_input_grad: Sequence[bool],
    gradients: Sequence[Tensor],
    input_shape: Sequence[int],
    batch1: Tensor,
    batch2: Tensor,
    beta: float,
    alpha: float,
) -> Gradients:
    (grad,) = gradients
    rounded = grad.to(batch1.dtype)

    def compute_operand_gradient(a: Tensor, b: Tensor, operand: Tensor) -> Any:
        if operand.stride(1) == 1:  # a transposed operand gets a gradient in its own layout
            return _baddbmm(None, b.mT, a.mT, 0.0, alpha, None).mT
        return _baddbmm(None, a, b, 0.0, alpha, None)

    dinput = None
    if needs_input_grad[0]:
        dinput = beta * (grad if grad.shape == input_shape else grad.float().sum_to_size(input_shape))
    return (
        dinput,
        compute_operand_gradient(rounded, batch2.mT, batch1) if needs_input_grad[1] else None,
        compute_operand_gradient(batch1.mT, rounded, batch2) if needs_input_grad[2] else None,
    )


_baddbmm.register_backward(
    _compute_gradients, select_saved=lambda args, _: (None if args[0] is None else args[0].shape, *args[1:5])
)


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
    """Computes `beta * input + alpha * batch1 @ batch2`, like `torch.baddbmm`.

    Args:
        input: Broadcasts to `(B, M, N)`.
        batch1: `(B, M, K)`. Dtypes other than fp32, bf16 and fp16 fall back to PyTorch.
        batch2: `(B, K, N)`.
        beta: If 0, neither `input` nor `out` is read.
        alpha: If 0, neither `batch1` nor `batch2` is read.
        out: `(B, M, N)` destination, which may be `input`. The call is differentiable only without it.
        out_dtype: `torch.float32` returns the accumulators of 16-bit operands without rounding.

    Returns:
        `(B, M, N)`, which is `out` if that was passed.

    Example:
        >>> treadle.baddbmm(torch.ones(1, 1, 2), torch.ones(1, 1, 3), torch.ones(1, 3, 2), alpha=2)
        tensor([[[7., 7.]]])
    """
    require_tensor("baddbmm", "input", input)
    if not (type(beta) in _NUMBER_TYPES and type(alpha) in _NUMBER_TYPES):
        require_constant("baddbmm", "beta", beta)
        require_constant("baddbmm", "alpha", alpha)
    if _needs_pytorch_fallback("baddbmm", batch1, batch2, out_dtype):
        return torch.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha, out=out)
    return _run_gemm("baddbmm", input, batch1, batch2, beta, alpha, out, out_dtype)


def bmm(
    batch1: Tensor, batch2: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Computes `batch1 @ batch2`, like `torch.bmm`.

    Args:
        batch1: `(B, M, K)`.
        batch2: `(B, K, N)`.
        out, out_dtype: As for `treadle.baddbmm`.

    Returns:
        `(B, M, N)`.

    Example:
        >>> x = torch.ones(1, 1, 257, dtype=torch.bfloat16)
        >>> treadle.bmm(x, x.mT, out_dtype=torch.float32)
        tensor([[[257.]]])
    """
    if _needs_pytorch_fallback("bmm", batch1, batch2, out_dtype):
        return torch.bmm(batch1, batch2, out=out)
    return _run_gemm("bmm", None, batch1, batch2, 0, 1, out, out_dtype)


def _needs_pytorch_fallback(
    operator: str, batch1: Tensor, batch2: Tensor, out_dtype: torch.dtype | None
) -> bool:
    require_rank(operator, "batch1", batch1, 3)
    require_rank(operator, "batch2", batch2, 3)
    if batch1.dtype in KERNEL_DTYPES:
        return False
    if out_dtype not in (None, batch1.dtype):
        raise TypeError(f"{operator}: out_dtype must be {batch1.dtype} as batch1 is, but is {out_dtype}")
    return True


def _run_gemm(
    operator: str,
    input: Tensor | None,
    batch1: Tensor,
    batch2: Tensor,
    beta: float,
    alpha: float,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    if out is None:
        result: Tensor = _baddbmm(
            *autocast_operands(input, batch1, batch2), float(beta), float(alpha), out_dtype
        )
        return result
    require_tensor(operator, "out", out)
    if out.dtype != (out_dtype or batch1.dtype):
        raise TypeError(
            f"{operator}: out must be {out_dtype or batch1.dtype} (see out_dtype), but is {out.dtype}"
        )
    reject_gradients(operator, out=out, input=input, batch1=batch1, batch2=batch2)
    _baddbmm_into(out, input, batch1, batch2, float(beta), float(alpha))
    return out
