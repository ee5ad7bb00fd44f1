"""The rotary tables of decoding steps, computed for many steps at once."""

from typing import Any

import torch
from torch import Tensor

from ._decoder_layers import is_intercepted

_BLOCK_LENGTH = 128  # positions
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others depend on the sequence length


class RotaryTables:
    """Calls a model's rotary embedding `module`. It is valid until an attribute of that module changes."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.is_static = getattr(module, "rope_type", None) in _STATIC_ROPE_TYPES and not is_intercepted(
            module
        )
        self._block: tuple[Any, list[tuple[Tensor, Tensor]]] = None, []

    def get_tables(self, x: Tensor, positions: Tensor | None, past_length: int) -> tuple[Tensor, Tensor]:
        """Returns contiguous `(B or 1, S, width)` cosines and sines for the embeddings `x`."""
        length = x.shape[1]
        if self.is_static and length == 1:
            if positions is None:
                return self._get_row(x, past_length)
            if positions.is_cpu and positions.numel() == 1 and type(position := positions.item()) is int:
                return self._get_row(x, position)
        if positions is None:
            positions = torch.arange(past_length, past_length + length, device=x.device)[None]
        cos, sin = self._module(x, positions)
        return cos.contiguous(), sin.contiguous()

    def _get_row(self, x: Tensor, position: int) -> tuple[Tensor, Tensor]:
        frequencies, offset = self._module._buffers["inv_freq"], position % _BLOCK_LENGTH
        key = position - offset, x.dtype, 0 if frequencies.is_inference() else frequencies._version
        block = self._block
        if block[0] != key:
            cos, sin = self._module(x, torch.arange(key[0], key[0] + _BLOCK_LENGTH, device=x.device)[None])
            block = self._block = key, list(zip(cos.split(1, dim=1), sin.split(1, dim=1), strict=True))
        return block[1][offset]
