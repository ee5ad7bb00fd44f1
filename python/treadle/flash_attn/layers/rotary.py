"""flash-attn's rotary embedding, translated to `treadle.rotary`."""

from torch import Tensor

from treadle._compat import translate_errors
from treadle._positions import rotary

__all__ = ["apply_rotary_emb"]


@translate_errors(offset="seqlen_offsets")
def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """flash-attn's rotary embedding.

    Args:
        x: `(B, S, H, D)`, or `(T, H, D)` with `cu_seqlens`.
        cos, sin, interleaved, inplace, cu_seqlens: As for `treadle.rotary`.
        seqlen_offsets: The position of each sequence's first token: an int or `(B,)`.
        max_seqlen: Ignored.

    Returns:
        A tensor like `x`, with its first `2 * cos.shape[1]` channels rotated.

    Example:
        >>> x = torch.tensor([[[[1.0, 0.0]]]])
        >>> treadle.flash_attn.apply_rotary_emb(x, *treadle.rotary_tables(4, 2), seqlen_offsets=1)
        tensor([[[[0.5403, 0.8415]]]])
    """
    return rotary(
        x, cos, sin, offset=seqlen_offsets, interleaved=interleaved, cu_seqlens=cu_seqlens, inplace=inplace
    )
