"""Block-scaled tensors, and their conversion from and to floats."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from treadle import _core
from treadle._library import Operator
from treadle._tensors import require_rank, require_tensor

BlockShape = tuple[int, int]

_MXFP4_BLOCK_SHAPE = (1, 32)
_DATA_DTYPES = {"mxfp4": torch.uint8, "fp8": torch.float8_e4m3fn, "int8": torch.int8}
# The first of each pair is the default.
_SCALE_DTYPES = {
    "mxfp4": (torch.uint8, torch.float8_e8m0fnu),
    "fp8": (torch.float32, torch.float8_e8m0fnu),
    "int8": (torch.float32, torch.float8_e8m0fnu),
}


def _validate_blocks(
    operator: str, format: str, block_shape: Sequence[int] | None, width: int
) -> BlockShape | None:
    """Validates a format and a block shape for rows of `width` elements. Returns the latter as a tuple."""
    if not isinstance(format, str) or format not in _DATA_DTYPES:
        raise ValueError(f"{operator}: format must be 'mxfp4', 'fp8' or 'int8', but is {format!r}")
    if format == "mxfp4" and width % 32 != 0:
        raise ValueError(f"{operator}: mxfp4 requires a width that is a multiple of 32, but it is {width}")
    if block_shape is None:
        return None
    if not isinstance(block_shape, (tuple, list)) or [type(size) for size in block_shape] != [int, int]:
        raise TypeError(f"{operator}: block_shape must be None or two integers, but is {block_shape!r}")
    rows, columns = block_shape
    if not (0 < rows < 2**63 and 0 < columns < 2**63):
        raise ValueError(f"{operator}: block_shape must have positive int64 sizes, but is {block_shape}")
    if format == "mxfp4" and (rows, columns) != _MXFP4_BLOCK_SHAPE:
        raise ValueError(f"{operator}: block_shape must be None or (1, 32) for mxfp4, but is {block_shape}")
    return rows, columns


def _require_scale_dtype(operator: str, name: str, dtype: torch.dtype, format: str) -> None:
    if dtype not in _SCALE_DTYPES[format]:
        default, alternative = _SCALE_DTYPES[format]
        raise TypeError(f"{operator}: {name} must be {default} or {alternative} for {format}, but is {dtype}")


def _get_scales_shape(shape: Sequence[int], block_shape: Sequence[int] | None) -> tuple[int, ...]:
    if block_shape is None:
        return (*shape[:-1], 1)
    counts = [
        (size + extent - 1) // extent for size, extent in zip(shape[::-1], block_shape[::-1], strict=False)
    ]
    return (*shape[:-2], *counts[::-1])


def get_logical_shape(data: Tensor) -> tuple[int, ...]:
    """Returns the shape of the value of a float tensor, or of a quantized tensor with this `data`."""
    return (*data.shape[:-1], 2 * data.shape[-1]) if data.dtype == torch.uint8 else data.shape


class QuantizedTensor:
    """A tensor of logical shape `(..., N, K)` whose value is each element times its block's scale.

    It wraps `data` and `scales` without copying them, has 1 to 4 axes, and receives no gradient.

    Args:
        data: For `"mxfp4"`, uint8 `(..., N, K / 2)` with two E2M1 codes per byte, low nibble first. For
            `"fp8"` and `"int8"`, `float8_e4m3fn` and int8 `(..., N, K)`.
        scales: For `"mxfp4"`, `(..., N, K / 32)` exponents as uint8 or `float8_e8m0fnu`. Otherwise fp32 or
            `float8_e8m0fnu`, with one element per block.
        format: `"mxfp4"`, `"fp8"` or `"int8"`.
        block_shape: The rows and columns that share a scale. Blocks at the edges may be partial. The default
            is `(1, 32)` for `"mxfp4"`, which has no other, and otherwise one scale per row: `(..., N, 1)`.

    Example:
        >>> data = torch.tensor([[1, -2], [3, 4]], dtype=torch.int8)
        >>> weight = treadle.QuantizedTensor(data, torch.tensor([[0.5], [2.0]]), "int8")
        >>> weight
        QuantizedTensor(shape=(2, 2), format='int8', block_shape=None, device='cpu')
        >>> treadle.dequantize_tensor(weight).tolist()
        [[0.5, -1.0], [6.0, 8.0]]
    """

    def __init__(
        self, data: Tensor, scales: Tensor, format: str, block_shape: Sequence[int] | None = None
    ) -> None:
        name = "QuantizedTensor"
        require_rank(name, "data", data, 1, 2, 3, 4)
        require_tensor(name, "scales", scales)
        shape = get_logical_shape(data)
        if isinstance(format, str) and data.dtype != _DATA_DTYPES.get(format, data.dtype):
            raise TypeError(f"{name}: data must be {_DATA_DTYPES[format]} for {format}, but is {data.dtype}")
        block_shape = _validate_blocks(name, format, block_shape, shape[-1])
        _require_scale_dtype(name, "scales", scales.dtype, format)
        blocks = _MXFP4_BLOCK_SHAPE if format == "mxfp4" else block_shape
        scales_shape = _get_scales_shape(shape, blocks)
        if scales.shape != scales_shape:
            raise ValueError(
                f"{name}: scales must have shape {scales_shape}, for a logical shape of {tuple(shape)} and "
                f"block_shape={blocks}, but has {tuple(scales.shape)}"
            )
        if scales.device != data.device:
            raise ValueError(f"{name}: scales is on {scales.device}, but data is on {data.device}")
        self.data = data
        self.scales = scales
        self.format = format
        self.block_shape: BlockShape | None = block_shape

    @property
    def shape(self) -> torch.Size:
        """The logical shape, which for `"mxfp4"` is twice as wide as `data`."""
        return torch.Size(get_logical_shape(self.data))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.data.ndim

    @property
    def device(self) -> torch.device:
        """The device of `data` and `scales`."""
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The size of the elements of `data` and `scales` together."""
        return self.data.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedTensor":
        """Returns this tensor on `device`. It shares `data` and `scales` if they are already there.

        Example:
            >>> treadle.quantize_tensor(torch.ones(2, 32), "fp8").to("meta").device
            device(type='meta')
        """
        data, scales = [x.to(device=device, non_blocking=non_blocking) for x in (self.data, self.scales)]
        return QuantizedTensor(data, scales, self.format, self.block_shape)

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={tuple(self.shape)}, format={self.format!r}, "
            f"block_shape={self.block_shape}, device='{self.device}')"
        )


def _unflatten(leaves: Iterable[Any], context: Sequence[Any]) -> QuantizedTensor:
    """Skips validation, because `tree_map` may replace the leaves with any objects."""
    tensor = object.__new__(QuantizedTensor)
    tensor.data, tensor.scales = leaves
    tensor.format, tensor.block_shape = context[0], context[1] and tuple(context[1])
    return tensor


pytree.register_pytree_node(
    QuantizedTensor,
    lambda x: ([x.data, x.scales], [x.format, x.block_shape and list(x.block_shape)]),
    _unflatten,
    serialized_type_name="treadle.QuantizedTensor",
    flatten_with_keys_fn=lambda x: (
        [(pytree.GetAttrKey("data"), x.data), (pytree.GetAttrKey("scales"), x.scales)],
        [x.format, x.block_shape and list(x.block_shape)],
    ),
)
torch.serialization.add_safe_globals([QuantizedTensor])


def unpack_weight(
    operator: str, name: str, weight: Tensor | QuantizedTensor, rank: int
) -> tuple[Tensor, Tensor | None, BlockShape | None]:
    """Returns the data, scales and block shape of a weight of `rank` axes, as the operators take them."""
    if isinstance(weight, QuantizedTensor):
        data, scales, block_shape = weight.data, weight.scales, weight.block_shape
    elif isinstance(weight, Tensor):
        data, scales, block_shape = weight, None, None
    else:
        raise TypeError(
            f"{operator}: {name} must be a tensor or a QuantizedTensor, but is {type(weight).__name__}"
        )
    if data.ndim != rank:
        raise ValueError(f"{operator}: {name} must have {rank} axes, but has shape {tuple(weight.shape)}")
    return data, scales, block_shape


def _allocate_quantized(
    x: Tensor, block_shape: Sequence[int] | None, dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    is_mxfp4 = dtype == torch.uint8
    data = x.new_empty((*x.shape[:-1], x.shape[-1] // 2) if is_mxfp4 else x.shape, dtype=dtype)
    scales_shape = _get_scales_shape(x.shape, _MXFP4_BLOCK_SHAPE if is_mxfp4 else block_shape)
    return data, x.new_empty(scales_shape, dtype=scale_dtype)


_quantize = Operator(
    "quantize_tensor(Tensor x, int[]? block_shape, ScalarType dtype, ScalarType scale_dtype) "
    "-> (Tensor, Tensor)",
    lambda *args: _core.quantize_tensor(*args[:-2]),
    _allocate_quantized,
)
_dequantize = Operator(
    "dequantize_tensor(Tensor data, Tensor scales, int[]? block_shape, ScalarType dtype) -> Tensor",
    lambda *args: _core.dequantize_tensor(*args[:-1]),
    lambda data, _scales, _block_shape, dtype: data.new_empty(get_logical_shape(data), dtype=dtype),
)


def quantize_tensor(
    x: Tensor,
    format: str,
    *,
    block_shape: Sequence[int] | None = None,
    scale_dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """Divides each element by its block's scale, and rounds to nearest even. Not differentiable.

    With `m` the largest magnitude in a block, the scale is `2 ** (floor(log2(m)) - 2)` for `"mxfp4"`,
    `m / 448` for `"fp8"` and `m / 127` for `"int8"`. A block with a NaN or an infinity has the scale NaN.

    Args:
        x: `(..., N, K)`, with 1 to 4 axes. For `"mxfp4"`, `K` is a multiple of 32.
        format, block_shape: As for `treadle.QuantizedTensor`.
        scale_dtype: The default is uint8 for `"mxfp4"`, and otherwise fp32. `torch.float8_e8m0fnu` rounds
            each scale up to a power of two.

    Returns:
        A `QuantizedTensor` with contiguous `data` and `scales`.

    Example:
        >>> quantized = treadle.quantize_tensor(torch.tensor([[-254.0, 5.0]]), "int8")
        >>> quantized.data.tolist(), quantized.scales.tolist()
        ([[-127, 2]], [[2.0]])
    """
    require_rank("quantize_tensor", "x", x, 1, 2, 3, 4)
    block_shape = _validate_blocks("quantize_tensor", format, block_shape, x.shape[-1])
    if scale_dtype is None:
        scale_dtype = _SCALE_DTYPES[format][0]
    _require_scale_dtype("quantize_tensor", "scale_dtype", scale_dtype, format)
    data, scales = _quantize(x.detach(), block_shape, _DATA_DTYPES[format], scale_dtype)
    return QuantizedTensor(data, scales, format, block_shape)


def dequantize_tensor(x: QuantizedTensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the value of `x`: each element times its block's scale. Not differentiable.

    Args:
        x: A `QuantizedTensor`.
        dtype: fp32, bf16, fp16 or fp64.

    Returns:
        A contiguous tensor of shape `x.shape`.

    Example:
        >>> x = torch.tensor([6.0, 0.7, -2.4, 0.0]).repeat(8)
        >>> treadle.dequantize_tensor(treadle.quantize_tensor(x, "mxfp4"))[:4].tolist()
        [6.0, 0.5, -2.0, 0.0]
    """
    if not isinstance(x, QuantizedTensor):
        raise TypeError(f"dequantize_tensor: x must be a QuantizedTensor, but is {type(x).__name__}")
    out: Tensor = _dequantize(x.data.detach(), x.scales.detach(), x.block_shape, dtype)
    return out
