"""Conversion between padded batches and the packed tokens that the varlen functions take."""

import torch
from torch import Tensor

from treadle._compat import translate_errors
from treadle._tensors import require_storage

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Gathers rows along the first axis.

    Args:
        input: `(N, ...)`.
        indices: `(T,)` row indices.

    Returns:
        `(T, ...)`.

    Example:
        >>> treadle.flash_attn.index_first_axis(torch.tensor([[1], [2], [3]]), torch.tensor([2, 0])).tolist()
        [[3], [1]]
    """
    require_storage("index_first_axis", input=input, indices=indices)
    return input.index_select(0, indices)


@translate_errors()
def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the non-padding tokens of a batch.

    Args:
        hidden_states: `(B, S, ...)`.
        attention_mask: `(B, S)`, nonzero for the tokens in use.
        unused_mask: `(B, S)`, nonzero for additional tokens that are packed but not counted as used.

    Returns:
        The tokens `(T, ...)`, their indices `(T,)` among the `B * S`, int32 `cu_seqlens` `(B + 1,)`, the
        longest packed length as an int, and the int32 `(B,)` counts of used tokens.

    Example:
        >>> mask = torch.tensor([[1, 1, 0], [1, 0, 0]])
        >>> tokens, indices, cu_seqlens, *_ = treadle.flash_attn.unpad_input(torch.randn(2, 3, 8), mask)
        >>> indices.tolist(), cu_seqlens.tolist()
        ([0, 1, 3], [0, 2, 3])
    """
    require_storage(
        "unpad_input", hidden_states=hidden_states, attention_mask=attention_mask, unused_mask=unused_mask
    )
    used = _convert_mask("attention_mask", attention_mask, hidden_states)
    stored = used if unused_mask is None else used | _convert_mask("unused_mask", unused_mask, hidden_states)
    indices = stored.flatten().nonzero().squeeze(1)
    lengths = torch.nn.functional.pad(stored.sum(1), (1, 0))
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        lengths.cumsum(0, dtype=torch.int32),
        int(lengths.max()),
        used.sum(1, dtype=torch.int32),
    )


@translate_errors()
def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Scatters packed tokens into a padded batch: the inverse of `unpad_input`.

    Args:
        hidden_states: `(T, ...)`.
        indices: `(T,)`, as from `unpad_input`.
        batch, seqlen: The leading sizes of the result.

    Returns:
        `(batch, seqlen, ...)`, with zeros as padding.

    Example:
        >>> treadle.flash_attn.pad_input(torch.tensor([7, 8, 9]), torch.tensor([0, 1, 3]), 2, 3).tolist()
        [[7, 8, 0], [9, 0, 0]]
    """
    if indices.ndim != 1 or indices.shape != hidden_states.shape[:1]:
        raise ValueError(
            f"indices must have one entry for each row of hidden_states {tuple(hidden_states.shape)}, "
            f"but has shape {tuple(indices.shape)}"
        )
    require_storage("pad_input", hidden_states=hidden_states, indices=indices)
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    try:
        padded.index_copy_(0, indices.long(), hidden_states)
    except IndexError:
        raise ValueError(
            f"indices must lie in 0..{batch * seqlen - 1}, but span {indices.min()}..{indices.max()}"
        ) from None
    return padded.view(batch, seqlen, *padded.shape[1:])


def _convert_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must be the (batch, seq) of hidden_states {tuple(hidden_states.shape)}, "
            f"but has shape {tuple(mask.shape)}"
        )
    return mask.bool()
