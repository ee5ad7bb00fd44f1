"""Rotary embeddings and ALiBi slopes."""

from __future__ import annotations

import torch
from torch import Tensor

from ._sequences import get_spans


def rotary_tables(
    length: int, dim: int, *, base: float = 10000.0, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """Reference for `treadle.rotary_tables`, with the same arguments, shapes and result.

    Example:
        >>> torch.testing.assert_close(treadle.rotary_tables(4, 8), treadle.reference.rotary_tables(4, 8))
    """
    pair = torch.arange(dim // 2, dtype=torch.float64)
    angles = torch.arange(length, dtype=torch.float64)[:, None] * base ** (-2 * pair / dim)
    return angles.cos().to(device, torch.float32), angles.sin().to(device, torch.float32)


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
    """Reference for `treadle.rotary`, with the same arguments, shapes and result.

    Example:
        >>> x, tables = torch.randn(1, 4, 2, 8), treadle.rotary_tables(4, 8)
        >>> torch.testing.assert_close(treadle.rotary(x, *tables), treadle.reference.rotary(x, *tables))
    """
    if x.ndim == 3 and cu_seqlens is None:
        cu_seqlens = torch.tensor([0, len(x)])
    out = torch.zeros_like(x)
    for b, tokens in enumerate(get_spans(x, cu_seqlens)):
        if positions is None:
            first = int(offset[b] if isinstance(offset, Tensor) and offset.ndim else offset)
            token_positions = torch.arange(first, first + tokens.length, device=x.device)
        else:
            token_positions = positions.expand(x.shape[:-2])[tokens.index]
        out[tokens.index] = _rotate_pairs(
            x[tokens.index], cos[token_positions, None], sin[token_positions, None], interleaved
        )
    return x.copy_(out) if inplace else out


def alibi_slopes(heads: int) -> Tensor:
    """Reference for `treadle.alibi_slopes`, with the same argument and result.

    Example:
        >>> treadle.reference.alibi_slopes(3).tolist()
        [0.0625, 0.00390625, 0.25]
    """
    m = 2 ** (heads.bit_length() - 1)
    exponents = [-8 * (h + 1) / m for h in range(m)] + [-4 * (2 * t + 1) / m for t in range(heads - m)]
    return torch.tensor([2**exponent for exponent in exponents], dtype=torch.float32)


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pair_count = cos.shape[-1]
    rotated, unrotated = x[..., : 2 * pair_count], x[..., 2 * pair_count :]
    pair_axis, shape = (-1, (pair_count, 2)) if interleaved else (-2, (2, pair_count))
    a, b = torch.unflatten(rotated, -1, shape).unbind(pair_axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=pair_axis).flatten(-2)
    return torch.cat([rotated.to(x.dtype), unrotated], dim=-1)
