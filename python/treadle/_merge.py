"""Merges attention results that were computed over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle import _core
from treadle._library import Gradients, Operator
from treadle._tensors import allocate_row_stats, require_rank

_forward = Operator(
    "merge_attention(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    _core.merge_attention,
    lambda outs, _: (torch.empty_like(outs[0]), allocate_row_stats(outs[0])),
)
_backward = Operator(
    "merge_attention_backward(Tensor dout, Tensor dlse, Tensor[] outs, Tensor[] lses)"
    " -> (Tensor[], Tensor[])",
    _core.merge_attention_backward,
    lambda _dout, _dlse, *parts: tuple([torch.empty_like(x) for x in tensors] for tensors in parts),
)


def _compute_gradients(_needs_input_grad: object, gradients: Sequence[Tensor], *saved: Tensor) -> Gradients:
    count = len(saved) // 2
    douts, dlses = _backward(*gradients, list(saved[:count]), list(saved[count:]))
    return list(douts), list(dlses)


_forward.register_backward(_compute_gradients, select_saved=lambda args, _: (*args[0], *args[1]))


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merges attention results over disjoint sets of keys. Differentiable.

    Args:
        outs: Each part's output, `(B, Sq, Hq, Dv)` or packed `(T, Hq, Dv)`. At most one part may have been
            computed with sinks.
        lses: Each part's fp32 lse, `(B, Hq, Sq)` or packed `(Hq, T)`. An infinite lse marks an empty row.

    Returns:
        `(out, lse)` over the union of the keys, shaped like one part.

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 8)
        >>> parts = [treadle.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(2), slice(2, 6))]
        >>> out, lse = treadle.merge_attention(*zip(*parts))
        >>> torch.testing.assert_close(out, treadle.attention(q, k, v))
    """
    if len(outs) == 0:
        raise ValueError("merge_attention: outs must hold at least one part, but is empty")
    require_rank("merge_attention", "each of outs", outs[0], 3, 4)
    out, lse = _forward(list(outs), list(lses))
    return out, lse
