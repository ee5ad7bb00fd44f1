"""Conversions between floats and block-scaled formats."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle._quantized import QuantizedTensor

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MAX_ELEMENTS = {"fp8": 448, "int8": 127}


def quantize_tensor(
    x: Tensor,
    format: str,
    *,
    block_shape: Sequence[int] | None = None,
    scale_dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """Reference for `treadle.quantize_tensor`, with the same arguments and bits. It computes in fp32.

    Example:
        >>> treadle.reference.quantize_tensor(torch.tensor([[-254.0, 5.0]]), "int8").data.tolist()
        [[-127, 2]]
    """
    x = x.detach().float()
    blocks = (1, 32) if format == "mxfp4" else block_shape
    max_abs = _compute_block_maxima(x.abs(), blocks)
    if format == "mxfp4":
        floor_log2 = torch.frexp(max_abs).exponent - 1
        scales = _encode_e8m0(floor_log2 - 2, max_abs).view(scale_dtype or torch.uint8)
    else:
        # A tensor as the divisor, because CUDA divides by a scalar through its reciprocal.
        scales = (max_abs / torch.full_like(max_abs, _MAX_ELEMENTS[format])).clamp(min=torch.finfo().tiny)
        scales = scales.masked_fill(max_abs == 0, 0).masked_fill(~max_abs.isfinite(), math.nan)
        if scale_dtype == torch.float8_e8m0fnu:
            mantissa, exponent = torch.frexp(scales)
            scales = _encode_e8m0(exponent - (mantissa == 0.5).int(), max_abs).view(scale_dtype)
    divisors = _expand_scales(scales, blocks, x.shape)
    scaled = x / divisors.masked_fill(divisors == 0, 1)
    if format == "mxfp4":
        codes = _round_to_e2m1(scaled)
        data = codes[..., ::2] | codes[..., 1::2] << 4
    elif format == "fp8":
        data = scaled.clamp(-448, 448).masked_fill(scaled.isnan(), math.nan).to(torch.float8_e4m3fn)
    else:
        data = scaled.nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
    return QuantizedTensor(data.contiguous(), scales.contiguous(), format, block_shape)


def dequantize_tensor(x: QuantizedTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Reference for `treadle.dequantize_tensor`, with the same arguments, shapes and result.

    Example:
        >>> data, scales = torch.tensor([1, -2], dtype=torch.int8), torch.tensor([0.5])
        >>> treadle.reference.dequantize_tensor(treadle.QuantizedTensor(data, scales, "int8"))
        tensor([ 0.5000, -1.0000])
    """
    elements, blocks = x.data.detach(), x.block_shape
    if x.format == "mxfp4":
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=x.device)
        codes = torch.stack([elements & 15, elements >> 4], dim=-1).flatten(-2)
        elements, blocks = torch.cat([magnitudes, -magnitudes])[codes.int()], (1, 32)
    compute_dtype = torch.promote_types(dtype, torch.float32)
    return (elements.to(compute_dtype) * _expand_scales(x.scales.detach(), blocks, x.shape)).to(dtype)


def _compute_block_maxima(magnitudes: Tensor, block_shape: Sequence[int] | None) -> Tensor:
    if block_shape is None:
        return pad(magnitudes, (0, 1)).amax(-1, keepdim=True)
    for axis, extent in zip((-1, -2)[: magnitudes.ndim], block_shape[::-1], strict=False):
        rows = magnitudes.transpose(axis, -1)
        length = min(extent, max(rows.shape[-1], 1))
        block_count = math.ceil(rows.shape[-1] / length)
        padded = pad(rows, (0, -rows.shape[-1] % length))
        magnitudes = padded.unflatten(-1, (block_count, length)).amax(-1).transpose(axis, -1)
    return magnitudes


def _expand_scales(scales: Tensor, block_shape: Sequence[int] | None, shape: Sequence[int]) -> Tensor:
    """Returns the fp32 scale of each element of a tensor of `shape`, or a tensor that broadcasts to that."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    for axis, extent in zip((-1, -2)[: len(shape)], (block_shape or ())[::-1], strict=False):
        scales = scales.index_select(axis, torch.arange(shape[axis], device=scales.device) // extent)
    return scales


def _encode_e8m0(exponent: Tensor, max_abs: Tensor) -> Tensor:
    """Returns the bytes of the scales `2 ** exponent`, of blocks whose largest magnitudes are `max_abs`."""
    biased = (exponent + 127).clamp(min=0)
    return biased.masked_fill(max_abs == 0, 0).masked_fill(~max_abs.isfinite(), 255).to(torch.uint8)


def _round_to_e2m1(x: Tensor) -> Tensor:
    """Returns the code of the nearest value, which for a tie is the even code. NaN gives a zero."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=x.device)
    midpoints, absolute = (magnitudes[:-1] + magnitudes[1:]) / 2, x.nan_to_num(0).abs().contiguous()
    lower, upper = (torch.bucketize(absolute, midpoints, right=right) for right in (False, True))
    return (torch.where(lower % 2 == 0, lower, upper) + 8 * x.signbit()).to(torch.uint8)
