"""Translates transformers' mask functions to arguments of `treadle.attention`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

MaskFunction = Callable[..., Any]
DYNAMO_READS_CLOSURES = torch.__version__ >= "2.14"


def _get_closure_code(factory_name: str, argument_count: int) -> object:
    """Returns the code object of a factory's closures, or a unique sentinel if this release lacks it."""
    try:
        return getattr(masking_utils, factory_name)(*[None] * argument_count).__code__
    except (AttributeError, TypeError):
        return object()


# Mask functions are closures: the code object identifies the kind, and the cells hold the parameters.
_AND = _get_closure_code("and_masks", 0)
_WINDOW = _get_closure_code("sliding_window_overlay", 1)
_TWO_SIDED_WINDOW = _get_closure_code("sliding_window_bidirectional_overlay", 1)
_CHUNKS = _get_closure_code("chunked_overlay", 2)
_DOCUMENTS = _get_closure_code("packed_sequence_mask_function", 1)
_RESTARTED_POSITIONS = _get_closure_code("remap_positions_for_packed_sequence", 2)


@dataclass
class MaskPattern:
    """An intersection of masks, each of which leaves one interval of keys visible to a query."""

    left: int | None = None  # Window sizes before and after the query; None is unbounded.
    right: int | None = None
    chunk_size: int | None = None
    chunk_origin: torch.Tensor | None = None  # (B,): the position at which a row's first chunk begins.
    documents: torch.Tensor | None = None  # (B, S): non-decreasing document numbers.
    positions: torch.Tensor | None = None  # (B, S): positions within the documents.

    def intersect(self, function: MaskFunction) -> bool:
        """Intersects this pattern with `function`. Returns False if it cannot be represented."""
        if function is masking_utils.causal_mask_function:
            self.right = 0
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        code = getattr(function, "__code__", None)
        if code is _AND:
            return all(self.intersect(part) for part in _read_closure_cell(function, "mask_functions"))
        if code is _RESTARTED_POSITIONS:
            self.positions = _read_closure_cell(function, "position_ids")
            return self.intersect(_read_closure_cell(function, "mask_function"))
        if code is _WINDOW:
            self.left = _tighten_bound(self.left, _read_closure_cell(function, "sliding_window") - 1)
            return self.left >= 0
        if code is _TWO_SIDED_WINDOW:
            radius = _read_closure_cell(function, "sliding_window")
            self.left, self.right = _tighten_bound(self.left, radius), _tighten_bound(self.right, radius)
            return self.left >= 0
        if code is _CHUNKS and self.chunk_size is None:
            self.chunk_size = _read_closure_cell(function, "chunk_size")
            self.chunk_origin = _read_closure_cell(function, "left_padding")
            return True
        if code is _DOCUMENTS and self.documents is None:
            self.documents = _read_closure_cell(function, "packed_sequence_mask")
            return True
        return False

    def make_arguments(
        self,
        batch: int,
        query_count: int,
        key_count: int,
        q_offset: int | torch.Tensor,
        kv_offset: int,
        device: torch.device | str,
    ) -> dict[str, Any]:
        """Returns the cheapest attention options for queries from `q_offset` and keys from `kv_offset`."""
        if self.chunk_size is None and self.documents is None:
            if self.left is None and self.right is None:
                return {}
            if not isinstance(q_offset, torch.Tensor):
                written_count = q_offset - kv_offset + query_count  # Keys up to the last query's position.
                if written_count == key_count:
                    return self._make_window_arguments()
                if 0 <= written_count < key_count and self.right == 0:  # A static cache that is not yet full.
                    return {
                        **self._make_window_arguments(),
                        "seqused_k": torch.full((batch,), written_count, device=device),
                    }
        index = (torch.arange(query_count, device=device) + q_offset).expand(batch, -1)
        return {
            "key_range": (self._compute_key_ranges(index, kv_offset + key_count) - kv_offset).clamp(
                0, key_count
            )
        }

    def _make_window_arguments(self) -> dict[str, Any]:
        if self.right != 0:
            return {"window": (self.left, self.right)}
        return {"causal": True} if self.left is None else {"causal": True, "window": (self.left, 0)}

    def _compute_key_ranges(self, index: torch.Tensor, end: int) -> torch.Tensor:
        """Returns `(B, Sq, 2)`: the half-open interval of key positions visible to each query in `index`."""
        lo = torch.zeros_like(index) if self.left is None else index - self.left
        hi = torch.full_like(index, end) if self.right is None else index + (self.right + 1)
        if self.chunk_size is not None and self.chunk_origin is not None:
            position = index if self.positions is None else self.positions.gather(1, index)
            start = index - (position - self.chunk_origin[:, None]) % self.chunk_size
            lo, hi = lo.maximum(start), hi.minimum(start + self.chunk_size)
        if self.documents is not None:
            documents = self.documents.contiguous()
            query_documents = documents.gather(1, index)
            lo = lo.maximum(torch.searchsorted(documents, query_documents))
            hi = hi.minimum(torch.searchsorted(documents, query_documents, right=True))
        return torch.stack((lo, hi.maximum(lo)), dim=-1)


def parse_mask_function(function: MaskFunction) -> MaskPattern | None:
    """Returns the pattern of `function`, or `None` if its visible keys are not known to be intervals."""
    pattern = MaskPattern()
    try:
        if not pattern.intersect(function):
            return None
    except ValueError:  # a cell is unreadable, or has another name in this release
        return None
    # Documents are guaranteed to be contiguous only if both fields come from a model's position_ids.
    return pattern if (pattern.positions is None) == (pattern.documents is None) else None


def _read_closure_cell(function: Any, name: str) -> Any:
    if torch.compiler.is_dynamo_compiling() and not DYNAMO_READS_CLOSURES:
        raise ValueError(f"this PyTorch cannot trace a read of the closure cell {name}")
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _tighten_bound(bound: int | None, other: int) -> int:
    return other if bound is None else min(bound, other)
