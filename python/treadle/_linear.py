"""Linear layers on float or quantized weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._autocast import autocast_operands
from treadle._grouped import grouped_bias_add_grad
from treadle._library import Gradients, Operator
from treadle._matmul import bmm
from treadle._quantized import QuantizedTensor, get_logical_shape, unpack_weight
from treadle._tensors import require_storage, require_tensor


def encode_activation_format(operator: str, activation_format: str | None) -> int:
    """Returns the value of the C++ enumerator of `activation_format`."""
    if activation_format is None:
        return 0
    if activation_format == "int8":
        return 1
    raise ValueError(f"{operator}: activation_format must be None or 'int8', but is {activation_format!r}")


def _flatten_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def _run_linear(out: Tensor, x: Tensor, *args: Any) -> None:
    if x.ndim > 2 and (x.ndim > 4 or not x.is_contiguous()):  # the binding flattens the other cases itself
        require_storage("linear", x=x)
        out, x = _flatten_rows(out), _flatten_rows(x)
    _core.linear(out, x, *args[:-1])


_linear = Operator(
    "linear(Tensor x, Tensor weight, Tensor? scales, Tensor? bias, int[]? block_shape, "
    "int activation_format, ScalarType? out_dtype) -> Tensor",
    _run_linear,
    lambda x, weight, *args: x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=args[-1]),
)
_linear_backward = Operator(
    "linear_backward(Tensor dout, Tensor weight, Tensor? scales, int[]? block_shape) -> Tensor",
    _core.linear_backward,
    lambda dout, weight, *_: dout.new_empty((dout.shape[0], get_logical_shape(weight)[1])),
)


def _select_saved(args: Sequence[Any], _out: Tensor) -> Sequence[Any]:
    x, weight, scales, bias, block_shape = args[:5]
    saved_x = x if scales is None and weight.requires_grad else None  # a frozen layer retains no activation
    return saved_x, x.dtype, weight, scales, None if bias is None else bias.dtype, block_shape


def _compute_gradients(
    needs_input_grad: Sequence[bool],
    gradients: Sequence[Tensor],
    x: Tensor | None,
    x_dtype: torch.dtype,
    weight: Tensor,
    scales: Tensor | None,
    bias_dtype: torch.dtype | None,
    block_shape: Sequence[int] | None,
) -> Gradients:
    dout = _flatten_rows(gradients[0])
    rounded = dout.to(x_dtype)
    dx = dweight = dbias = None
    if needs_input_grad[0]:
        dx = _linear_backward(rounded, weight, scales, block_shape)
        dx = dx.view(*gradients[0].shape[:-1], dx.shape[1])
    if x is not None:  # dweight gets the same memory layout as weight.
        a, b = rounded[None], _flatten_rows(x)[None]
        dweight = bmm(b.mT, a)[0].mT if weight.stride(0) == 1 else bmm(a.mT, b)[0]
    if needs_input_grad[3]:
        dbias = grouped_bias_add_grad(dout[None], out_dtype=bias_dtype)[0]
    return dx, dweight, None, dbias


_linear.register_backward(_compute_gradients, _select_saved)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation_format: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `x @ weight.T + bias`, like `torch.nn.functional.linear`.

    Differentiable in `x`, `bias` and a float `weight`. A quantized weight is frozen.

    Args:
        x: `(..., K)`.
        weight: `(N, K)`: a `QuantizedTensor`, or a tensor in the dtype of `x`.
        bias: `(N,)`, in any float dtype.
        activation_format: `"int8"` rounds `x` to int8 in blocks of 32. Gradients pass straight through.
        out_dtype: `torch.float32` returns the accumulators of a 16-bit `x` without rounding.

    Returns:
        `(..., N)`.

    Example:
        >>> weight = treadle.quantize_tensor(torch.full((2, 32), 1.5), "mxfp4")
        >>> treadle.linear(torch.ones(32), weight, torch.tensor([0.0, 1.0]))
        tensor([48., 49.])
    """
    require_tensor("linear", "x", x)
    if x.ndim == 0:
        raise ValueError("linear: x must have at least 1 axis, but has shape ()")
    data, scales, block_shape = unpack_weight("linear", "weight", weight, 2)
    x, data = autocast_operands(x, data)
    encoded_format = encode_activation_format("linear", activation_format)
    out: Tensor = _linear(x, data, scales, bias, block_shape, encoded_format, out_dtype)
    return out
