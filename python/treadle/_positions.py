"""Position encodings: rotary and ALiBi."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._library import Gradients, Operator
from treadle._tensors import require_real, require_tensor

_ROTATION_SCHEMA = (
    "Tensor cos, Tensor sin, Tensor? offset, Tensor? positions, Tensor? cu_seqlens, SymInt first, "
    "bool interleaved, bool inverse"
)


def _allocate_fp32(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


_rotary = Operator(
    f"rotary(Tensor x, {_ROTATION_SCHEMA}) -> Tensor", _core.rotary, lambda x, *_: torch.empty_like(x)
)
_rotary_in_place = Operator(
    f"rotary_in_place(Tensor(a!) x, {_ROTATION_SCHEMA}) -> ()",
    lambda x, *rotation_args: _core.rotary(x, x, *rotation_args),
    get_caller_name=lambda _: "rotary",
)
_tables = Operator(
    "rotary_tables(SymInt length, SymInt dim, float base) -> (Tensor, Tensor)",
    lambda cos, sin, _length, _dim, base: _core.rotary_tables(cos, sin, base),
    lambda length, dim, _: (_allocate_fp32(length, dim // 2), _allocate_fp32(length, dim // 2)),
)
_slopes = Operator(
    "alibi_slopes(SymInt heads) -> Tensor", lambda slopes, _: _core.alibi_slopes(slopes), _allocate_fp32
)


def _rotate_inverse(_needs_input_grad: object, gradients: Sequence[Tensor], *rotation_args: Any) -> Gradients:
    return (_rotary(gradients[0], *rotation_args[:-1], not rotation_args[-1]),)


_rotary.register_backward(_rotate_inverse, select_saved=lambda args, _: args[1:])


def rotary_tables(
    length: int, dim: int, *, base: float = 10000.0, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """Computes the cosine and sine tables for `treadle.rotary`, from fp64 angles.

    Args:
        length: The number of positions.
        dim: The number of rotated channels, which must be even.
        base: Pair `i` at `position` has the angle `position * base ** (-2 * i / dim)`.
        device: Where to copy the tables, which are computed on the CPU.

    Returns:
        `(cos, sin)`, each fp32 `(length, dim // 2)`.

    Example:
        >>> cos, sin = treadle.rotary_tables(16, 8)
        >>> cos.shape, cos[0]
        (torch.Size([16, 4]), tensor([1., 1., 1., 1.]))
    """
    if length < 0:
        raise ValueError(f"rotary_tables: length must not be negative, but is {length}")
    if dim < 0 or dim % 2:
        raise ValueError(f"rotary_tables: dim must be even and not negative, but is {dim}")
    require_real("rotary_tables", "base", base)
    cos, sin = _tables(length, dim, float(base))
    return cos.to(device), sin.to(device)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    offset: int | Tensor = 0,
    positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Applies rotary position embeddings to the first `R` channels of `x`. Differentiable in `x`.

    Args:
        x: `(B, S, H, D)`, or packed `(T, H, D)`.
        cos, sin: `(length, R // 2)`, with `R <= D`, as from `treadle.rotary_tables`.
        offset: The position of each sequence's first token: an int or `(B,)`.
        positions: `(B, S)` or packed `(T,)`: every token's position, instead of `offset` plus its index.
        interleaved: Pairs channels `2 * i` and `2 * i + 1`, instead of `i` and `i + R // 2`.
        cu_seqlens: `(B + 1,)` sequence offsets of a packed `x`.
        inplace: Overwrites and returns `x`.

    Returns:
        A tensor like `x`, with each pair `(a, b)` mapped to `(a * cos - b * sin, b * cos + a * sin)`.

    Example:
        >>> x = torch.tensor([[[[1.0, 0.0]]]])
        >>> treadle.rotary(x, *treadle.rotary_tables(4, 2), offset=1)
        tensor([[[[0.5403, 0.8415]]]])
    """
    require_tensor("rotary", "x", x)
    is_grad_enabled = torch.is_grad_enabled()
    if is_grad_enabled and (getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False)):
        raise ValueError("rotary: cos or sin requires a gradient, but only x is differentiable; detach them")
    is_scalar = type(offset) is not Tensor and isinstance(offset, (int, torch.SymInt, Integral))
    offsets, scalar_offset = (None, offset) if is_scalar else (offset, 0)
    rotation_args = (cos, sin, offsets, positions, cu_seqlens, scalar_offset, bool(interleaved), False)
    if inplace and not (is_grad_enabled and x.requires_grad):
        _rotary_in_place(x, *rotation_args)
        return x
    out: Tensor = _rotary(x, *rotation_args)
    return x.copy_(out) if inplace else out


def alibi_slopes(heads: int) -> Tensor:
    """Computes the standard ALiBi slopes.

    Args:
        heads: The number of query heads.

    Returns:
        fp32 `(heads,)` on the CPU. If `heads` is a power of two, slope `h` is `2 ** (-8 * (h + 1) / heads)`.

    Example:
        >>> treadle.alibi_slopes(2).tolist()
        [0.0625, 0.00390625]
    """
    if heads < 1:
        raise ValueError(f"alibi_slopes: heads must be at least 1, but is {heads}")
    slopes: Tensor = _slopes(heads)
    return slopes
