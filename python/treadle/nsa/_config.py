"""The configuration of Native Sparse Attention."""

from dataclasses import dataclass, fields
from numbers import Integral

import torch

from treadle import _core

_ALIGNMENTS = ("overlap", "cann")


@dataclass(frozen=True)
class Config:
    """The block sizes of Native Sparse Attention. The defaults are the paper's.

    Args:
        compress_block: Tokens per compressed entry.
        compress_stride: Tokens between entries. Must divide `compress_block` and `select_block`.
        select_block: Tokens per selectable block.
        select_count: Blocks that each query selects, including the forced ones.
        first_blocks: Leading blocks that are always selected.
        local_blocks: Most recent blocks that are always selected.
        window: Tokens in the local branch, including the query's own.
        alignment: `"overlap"` or `"cann"`: how entry probabilities map to block scores. See docs/nsa.md.

    Example:
        >>> cfg = treadle.nsa.Config(select_count=8)
        >>> cfg.select_count * cfg.select_block
        512
    """

    compress_block: int = 32
    compress_stride: int = 16
    select_block: int = 64
    select_count: int = 16
    first_blocks: int = 1
    local_blocks: int = 2
    window: int = 512
    alignment: str = "overlap"

    def __post_init__(self) -> None:
        if torch.compiler.is_compiling():  # The operators in the graph validate it at run time.
            return
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and type(value) is not int:
                if not isinstance(value, Integral):
                    raise TypeError(f"nsa.Config: {field.name} must be an int, but is {value!r}")
                object.__setattr__(self, field.name, int(value))
        if self.alignment not in _ALIGNMENTS:
            raise ValueError(f"nsa.Config: alignment must be 'overlap' or 'cann', but is {self.alignment!r}")
        _core.validate_config(pack_config(self))


def pack_config(cfg: Config) -> list[int]:
    """Returns `cfg` as the `int[]` argument of the operators, in the field order of the C++ `nsa::Config`."""
    if not isinstance(cfg, Config):
        raise TypeError(f"nsa: cfg must be a treadle.nsa.Config, but is {type(cfg).__name__}")
    sizes = [cfg.compress_block, cfg.compress_stride, cfg.select_block, cfg.select_count]
    return [*sizes, cfg.first_blocks, cfg.local_blocks, cfg.window, _ALIGNMENTS.index(cfg.alignment)]
