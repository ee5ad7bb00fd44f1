"""CANN's `grouped_bias_add_grad`."""

from torch import Tensor

from treadle import _grouped
from treadle._compat import translate_errors


@translate_errors(grad="grad_y", ends="group_idx", sizes="group_idx")
def grouped_bias_add_grad(grad_y: Tensor, group_idx: Tensor | None = None, group_idx_type: int = 0) -> Tensor:
    """CANN's `grouped_bias_add_grad`: sums each group of consecutive rows.

    Args:
        grad_y: `(T, H)`, or `(G, C, H)` without `group_idx`.
        group_idx: `(G,)` group boundaries, which must cover every row.
        group_idx_type: 0 if `group_idx` holds exclusive ends, or 1 if it holds sizes.

    Returns:
        `(G, H)`.

    Example:
        >>> treadle.cann.grouped_bias_add_grad(torch.ones(5, 1), torch.tensor([2, 5])).flatten()
        tensor([2., 3.])
    """
    if group_idx is None and grad_y.ndim != 3:
        raise ValueError(f"grad_y must have 3 axes without group_idx, but has shape {tuple(grad_y.shape)}")
    if group_idx_type == 0:
        return _grouped.grouped_bias_add_grad(grad_y, ends=group_idx)
    if group_idx_type == 1:
        return _grouped.grouped_bias_add_grad(grad_y, sizes=group_idx)
    raise ValueError(f"group_idx_type must be 0 (each group's end) or 1 (its size), but is {group_idx_type}")
