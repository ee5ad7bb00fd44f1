"""Matches the quantized tensors of a checkpoint to a model's weights, and validates them."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from treadle import QuantizedTensor
from treadle._library import advise_huge_pages
from treadle._quantized import BlockShape

from ._checkpoint_files import CheckpointFiles
from ._models import NAME
from ._modules import get_weight_names

_DATA_DTYPES = {"U8": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}
_SCALE_DTYPES = {
    "U8": torch.uint8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
}
# By quant_method: the format of each data dtype, and the (data, scales) suffixes of a weight's two keys.
_FP8_FORMATS = {"F8_E4M3": "fp8", "I8": "mxfp4"}
_FP8_SUFFIXES = [("", "_scale_inv"), (".weight", ".scale"), (".weight", ".qscale_weight")]
METHODS = {
    "mxfp4": ({"U8": "mxfp4"}, [("_blocks", "_scales")]),
    "fp8": (_FP8_FORMATS, _FP8_SUFFIXES),
    "mxfp8": (_FP8_FORMATS, _FP8_SUFFIXES),
    NAME: ({"U8": "mxfp4", "F8_E4M3": "fp8", "I8": "int8"}, [("", "_scales")]),
}
_EXPERT_INDEX = re.compile(r"(.*\.)(\d+)(\..*)")


@dataclasses.dataclass(frozen=True)
class StoredParts:
    """The checkpoint tensors, of one dtype and shape, whose elements in order are those of a buffer."""

    keys: list[str]
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read_buffer(self, files: CheckpointFiles, like: Tensor, device: Any, use_mmap: bool) -> Tensor:
        """Returns a buffer with the dtype and shape of `like`."""
        parts = torch.empty((len(self.keys), *self.shape), dtype=self.dtype, device=device)
        if parts.is_cpu:
            advise_huge_pages(parts)
        for key, part in zip(self.keys, parts, strict=True):
            files.read_tensor(key, part, use_mmap)
        buffer = _convert_dtype(parts, like.dtype)
        if buffer.itemsize < parts.itemsize:
            for key, part, exponents in zip(self.keys, parts, buffer, strict=True):
                if not torch.equal(part, _convert_dtype(exponents, self.dtype)):
                    raise _make_error(f"{key} scales an FP4 weight, so its elements must be powers of two")
        return buffer.view(like.shape).detach()

    def split_buffer(self, buffer: Tensor) -> dict[str, Tensor]:
        parts = _convert_dtype(buffer, self.dtype).reshape(len(self.keys), *self.shape)
        # DLPack gives each part its own storage object: transformers would copy tensors that share one.
        return {
            key: from_dlpack(part.view(torch.uint8)).view(self.dtype)
            for key, part in zip(self.keys, parts, strict=True)
        }


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    placeholder: QuantizedTensor  # on the meta device
    data: StoredParts
    scales: StoredParts


@dataclasses.dataclass(frozen=True)
class CheckpointLayout:
    """Where a checkpoint stores each parameter, by the parameter's name in the model."""

    weights: dict[str, StoredWeight]
    float_keys: dict[str, tuple[str, str]]  # the key and dtype of each tensor that transformers only renames

    def describes(self, weights: Mapping[str, QuantizedTensor]) -> bool:
        """Whether `weights` have the names, shapes and formats of the checkpoint's quantized weights."""

        def get_type(weight: QuantizedTensor) -> tuple[Any, ...]:
            return weight.shape, weight.format, weight.block_shape, weight.scales.dtype

        expected = {name: get_type(stored.placeholder) for name, stored in self.weights.items()}
        return expected == {name: get_type(weight) for name, weight in weights.items()}

    def pop_float_tensors(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Moves the tensors of `float_keys` out of `state`, and undoes an upcast where that is exact."""
        stored = {}
        for name in self.float_keys.keys() & state.keys():
            key, dtype = self.float_keys[name]
            stored[key] = tensor = state.pop(name)
            if tensor.dtype == torch.float32 and dtype in ("BF16", "F16") and not tensor.is_meta:
                narrowed = tensor.to(_SCALE_DTYPES[dtype])
                if torch.equal(narrowed.float(), tensor):
                    stored[key] = narrowed
        return dict(sorted(stored.items()))

    def split_weights(self, packed: Mapping[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """Returns the checkpoint's tensors for the data and scales of each weight."""
        state: dict[str, Tensor] = {}
        for name, (data, scales) in packed.items():
            state |= self.weights[name].data.split_buffer(data) | self.weights[name].scales.split_buffer(
                scales
            )
        return state


class LayoutParser:
    """Derives a `CheckpointLayout` from the headers of `files`, before any tensor is read.

    The tensors decide which weights are quantized. A config's list of float modules is often incomplete, or
    uses names from before transformers' renaming.
    """

    def __init__(self, model: Any, files: CheckpointFiles, config: dict[str, Any], conversions: Any) -> None:
        self._model, self._files, self._config = model, files, config
        self._method = config["quant_method"]
        self._formats, self._suffixes = METHODS[self._method]
        self._state = model.state_dict()
        self._renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
        self._weight_names = {
            f"{prefix}.{name}"
            for prefix, module in model.named_modules()
            for name in get_weight_names(module)
        }

    def parse_layout(self) -> CheckpointLayout:
        sources: dict[str, dict[str, str | None]] = defaultdict(dict)  # name -> data key -> source pattern
        float_keys = {}
        for key in sorted(self._files.paths, key=dot_natural_key):
            name, pattern = self._rename_key(key)
            dtype = self._files.get_header(key)[0]
            if name in self._state and not (dtype in _DATA_DTYPES and self._state[name].is_floating_point()):
                if pattern is None:
                    float_keys[name] = key, dtype
                continue
            for data_key in self._iterate_data_keys(key):
                name, pattern = self._rename_key(data_key.removesuffix("_blocks"))
                if name in self._weight_names:
                    sources[name][data_key] = pattern
                elif name in self._state and data_key == key:
                    raise _make_error(
                        f"{key} is quantized, but {name} is not the weight of a linear or experts module"
                    )
        weights = {name: self._parse_weight(name, patterns) for name, patterns in sources.items()}
        return CheckpointLayout(weights, float_keys)

    def _rename_key(self, key: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        if self._method != NAME:  # which stores the model's own names
            renamed = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
            if renamed[0] in self._state:
                return renamed
        return rename_source_key(key, [], [], prefix, self._state)

    def _iterate_data_keys(self, key: str) -> Iterator[str]:
        """Yields the key of each weight's data that `key` could be, or could be the scales of."""
        if self._files.get_header(key)[0] in _DATA_DTYPES:
            yield key
        for data_suffix, scales_suffix in self._suffixes:
            if key.endswith(scales_suffix):
                yield key.removesuffix(scales_suffix) + data_suffix

    def _find_scales_key(self, data_key: str) -> str:
        keys = [data_key.removesuffix(data) + scales for data, scales in self._suffixes]
        return next((key for key in keys if key in self._files.paths), keys[0])

    def _parse_weight(self, name: str, patterns: dict[str, str | None]) -> StoredWeight:
        module = self._model.get_submodule(name.rpartition(".")[0])
        float_weight = self._state[name]
        shape = tuple((float_weight.mT if getattr(module, "is_transposed", False) else float_weight).shape)
        keys, part_shape = self._list_parts(name, patterns, shape)
        dtype = self._require_tensors(keys[:1], self._formats)
        format = self._formats[dtype]

        *batch, rows, columns = part_shape
        block_shape = None if format == "mxfp4" else self._get_block_shape(name)
        block_rows, block_columns = (1, 32) if format == "mxfp4" else block_shape or (1, columns)
        if format == "mxfp4" and columns % 32 != 0:
            raise _make_error(f"{keys[0]} has a width of {columns}, but MXFP4 requires a multiple of 32")
        self._require_whole_blocks(keys[0], module, rows, shape[-2], block_rows)
        block_counts = math.ceil(rows / block_rows), math.ceil(columns / block_columns)
        scales_shape = (*batch, *block_counts)
        row_bytes = columns // 2 if format == "mxfp4" else columns
        row_shape = {"mxfp4": (columns // 32, 16), NAME: (1, row_bytes)}.get(self._method, (row_bytes,))
        self._require_tensors(keys, [dtype], (*batch, rows, *row_shape))
        scales_keys = [self._find_scales_key(key) for key in keys]
        scales_dtype = _SCALE_DTYPES[self._require_tensors(scales_keys, _SCALE_DTYPES, scales_shape)]

        def allocate_buffer(part_rows: int, width: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(
                (*shape[:-2], shape[-2] // rows * part_rows, width), dtype=dtype, device="meta"
            )

        memory_dtype = torch.float8_e8m0fnu if scales_dtype.itemsize == 1 else torch.float32
        data = allocate_buffer(rows, row_bytes, torch.uint8 if format == "mxfp4" else _DATA_DTYPES[dtype])
        scales = allocate_buffer(*block_counts, torch.uint8 if format == "mxfp4" else memory_dtype)
        return StoredWeight(
            QuantizedTensor(data, scales, format, block_shape),
            StoredParts(keys, _DATA_DTYPES[dtype], (*batch, rows, *row_shape)),
            StoredParts(scales_keys, scales_dtype, scales_shape),
        )

    def _get_block_shape(self, name: str) -> BlockShape | None:
        if self._method == NAME:
            prefix = f"{self._model.base_model_prefix}."
            shapes = self._config["block_shapes"]
            block_shape = (
                shapes.get(name) or shapes.get(prefix + name) or shapes.get(name.removeprefix(prefix))
            )
        else:
            block_shape = self._config.get("weight_block_size", (128, 128))
        return block_shape and tuple(block_shape)

    def _list_parts(
        self, name: str, patterns: dict[str, str | None], shape: tuple[int, ...]
    ) -> tuple[list[str], tuple[int, ...]]:
        """Returns the required data keys of the weight `name`, in memory order, and their logical shape."""
        first_key, first_pattern = next(iter(patterns.items()))
        if first_pattern is None:
            return [first_key], shape
        converter = next(entry for entry in self._converters if first_pattern in entry.source_patterns)
        operations = [
            (type(operation), getattr(operation, "dim", None)) for operation in converter.operations
        ]
        stack = [(MergeModulelist, 0)] if len(shape) == 3 else []
        if operations not in (stack, [*stack, (Concatenate, len(stack))]):
            raise _make_error(
                f"{first_key} is quantized, so transformers cannot apply {converter.operations} to it. "
                "Load it with a quantization_config that has dequantize=True."
            )
        examples = {pattern: key for key, pattern in patterns.items()}
        for pattern in converter.source_patterns:
            if pattern not in examples:
                raise _make_error(
                    f"the checkpoint has no quantized tensor that matches {pattern}, for {name}"
                )
        keys = [examples[pattern] for pattern in converter.source_patterns]
        if stack:
            keys = [_EXPERT_INDEX.sub(rf"\g<1>{expert}\3", key) for expert in range(shape[0]) for key in keys]
        if extra_keys := patterns.keys() - set(keys):
            raise _make_error(f"the checkpoint has {min(extra_keys)}, but {name} has shape {shape}")
        return keys, (shape[-2] // len(converter.source_patterns), shape[-1])

    def _require_tensors(self, keys: list[str], dtypes: Any, shape: tuple[int, ...] | None = None) -> str:
        """Requires tensors of `shape` that share one of `dtypes`, and returns that dtype."""
        for key in keys:
            if key not in self._files.paths:
                raise _make_error(f"the checkpoint has no tensor {key}")
            dtype, actual_shape = self._files.get_header(key)
            if dtype not in dtypes:
                raise _make_error(f"{key} must have dtype {' or '.join(dtypes)}, but has {dtype}")
            if shape is not None and actual_shape != shape:
                raise _make_error(f"{key} must have shape {shape}, but has {actual_shape}")
            dtypes = [dtype]
        return dtype

    @staticmethod
    def _require_whole_blocks(
        key: str, module: nn.Module, rows: int, total_rows: int, block_rows: int
    ) -> None:
        """Only a matrix can end in a partial block: a concatenated part or a group cannot."""
        rows //= getattr(module, "n_groups", 1)
        if rows < total_rows and rows % block_rows != 0:
            raise _make_error(
                f"{key} holds {rows} of a weight's {total_rows} rows at a time, which must be a multiple of "
                f"the {block_rows} rows of a block"
            )


def _convert_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts values, where a one-byte scale is an E8M0 exponent. Between one-byte dtypes, it is a view."""
    if tensor.itemsize == dtype.itemsize == 1:
        return tensor.view(dtype)
    if tensor.itemsize == 1:
        return tensor.view(torch.float8_e8m0fnu).to(dtype)
    return tensor.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else tensor.to(dtype)


def _make_error(message: str) -> ValueError:
    return ValueError(f"treadle.transformers: {message}")
