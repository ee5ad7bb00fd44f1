"""CANN's `flash_attn` and `flash_attn_metadata`, translated to `treadle.attention`."""

import torch
from torch import Tensor

from treadle._attention import attention
from treadle._compat import convert_flash_window, convert_to_flash_lse, translate_errors
from treadle.cann._triangle import require_triangle

_NO_MASK, _CAUSAL, _WINDOW = 0, 3, 4  # mask_mode

_DENSE_LAYOUTS = ("BSND", "BNSD")
_PAGED_LAYOUTS = ("PA_BBND", "PA_BNBD", "PA_NZ")
_HEAD_MAJOR_LAYOUTS = ("BNSD", "PA_BNBD")
_LAYOUT_RANKS = {"BSND": 4, "BNSD": 4, "TND": 3, "PA_BBND": 4, "PA_BNBD": 4, "PA_NZ": 5}


@translate_errors(scale="softmax_scale", cu_seqlens_k="cu_seqlens_kv", seqused_k="seqused_kv")
def flash_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float = 1.0,
    mask_mode: int = 0,
    attn_mask: Tensor | None = None,
    win_left: int = -1,
    win_right: int = -1,
    max_seqlen_q: int = -1,
    max_seqlen_kv: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    layout_out: str = "BSND",
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """CANN's `flash_attn`.

    Args:
        q, k, v: In `layout_q` and `layout_kv`.
        block_table, cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv, sinks: As for `treadle.attention`.
        metadata, max_seqlen_q, max_seqlen_kv: Ignored. They only affect scheduling on an NPU.
        softmax_scale: Multiplies the scores. The default is 1, not `D ** -0.5`.
        mask_mode: 0 for no mask, 3 for causal (bottom-right), or 4 for a window.
        attn_mask: `None`, or CANN's fixed `(2048, 2048)` upper triangle with `mask_mode` 3 or 4.
        win_left, win_right: The window of `mask_mode` 4. -1 is unbounded.
        layout_q, layout_out: Each `"BSND"` or `"BNSD"`, or both `"TND"`. `N` is the head axis.
        layout_kv: One of those, or a paged layout: `"PA_BBND"`, `"PA_BNBD"` or `"PA_NZ"`.
        return_softmax_lse: Whether to compute `lse`.

    Returns:
        `(out, lse)`. `out` is contiguous in `layout_out`. `lse` is fp32 `(B, N, S)` or `(N, T)`, with +inf in
        fully masked rows, or a single zero without `return_softmax_lse`.

    Example:
        >>> q, k, v = torch.randn(3, 1, 6, 2, 8)
        >>> out, _ = treadle.cann.flash_attn(q, k, v, softmax_scale=8**-0.5, mask_mode=3, layout_out="BNSD")
        >>> out.shape
        torch.Size([1, 2, 6, 8])
    """
    _check_mask(mask_mode, win_left, win_right)
    if attn_mask is not None:
        if mask_mode == _NO_MASK:
            raise ValueError("attn_mask must be None with mask_mode 0, which applies no mask")
        require_triangle(attn_mask)
    _check_layouts(layout_q, layout_kv, layout_out)
    _check_presence("cu_seqlens_q", cu_seqlens_q, layout_q == "TND", layout_q)
    _check_presence("cu_seqlens_kv", cu_seqlens_kv, layout_kv == "TND", layout_kv)
    _check_presence("block_table", block_table, layout_kv in _PAGED_LAYOUTS, layout_kv)
    q, k, v = (
        _view_token_major("q", q, layout_q),
        _view_token_major("k", k, layout_kv),
        _view_token_major("v", v, layout_kv),
    )
    if layout_kv == "PA_NZ" and block_table is not None:
        k, v, block_table = _unpack_nz_pools(k, v, block_table)

    result = attention(
        q,
        k,
        v,
        scale=softmax_scale,
        causal=mask_mode == _CAUSAL,
        window=convert_flash_window(win_left, win_right),
        sinks=sinks,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_kv,
        seqused_q=seqused_q,
        seqused_k=seqused_kv,
        block_table=block_table,
        return_lse=return_softmax_lse,
    )
    if return_softmax_lse:
        out, lse = result[0], convert_to_flash_lse(result[1])
    else:
        out, lse = result, result.new_zeros(1, dtype=torch.float32)
    return (out.transpose(1, 2) if layout_out == "BNSD" else out).contiguous(), lse


@translate_errors()
def flash_attn_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    head_dim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    mask_mode: int | None = None,
    win_left: int | None = None,
    win_right: int | None = None,
    layout_q: str | None = None,
    layout_kv: str | None = None,
    layout_out: str | None = None,
) -> Tensor:
    """CANN's `flash_attn_metadata`, which only validates here: Treadle schedules work inside each call.

    Args:
        num_heads_q, num_heads_kv: Head counts. The first must be a multiple of the second.
        head_dim: Must be positive.
        mask_mode, win_left, win_right, layout_q, layout_kv, layout_out: Validated as by `flash_attn`. The
            remaining arguments are ignored.

    Returns:
        An int32 `(1,)` placeholder for the `metadata` argument of `flash_attn`.

    Example:
        >>> treadle.cann.flash_attn_metadata(8, 2, 64, mask_mode=3)
        tensor([0], dtype=torch.int32)
    """
    if num_heads_kv < 1 or num_heads_q < 1 or num_heads_q % num_heads_kv:
        raise ValueError(
            f"num_heads_q must be a positive multiple of num_heads_kv = {num_heads_kv}, but is {num_heads_q}"
        )
    if head_dim < 1:
        raise ValueError(f"head_dim must be positive, but is {head_dim}")
    left, right = (-1 if side is None else side for side in (win_left, win_right))
    _check_mask(mask_mode or _NO_MASK, left, right)
    layout_q = layout_q or "BSND"
    _check_layouts(layout_q, layout_kv or layout_q, layout_out or layout_q)
    return torch.zeros(1, dtype=torch.int32)


def _check_mask(mask_mode: int, win_left: int, win_right: int) -> None:
    if mask_mode not in (_NO_MASK, _CAUSAL, _WINDOW):
        raise ValueError(f"mask_mode must be 0 (all keys), 3 (causal) or 4 (window), but is {mask_mode}")
    if win_left < -1 or win_right < -1:
        raise ValueError(f"win_left and win_right must be at least -1, but are {win_left} and {win_right}")
    if mask_mode != _WINDOW and (win_left, win_right) != (-1, -1):
        raise ValueError(
            f"win_left and win_right must be -1 with mask_mode {mask_mode}, but are {win_left}, {win_right}"
        )


def _check_layouts(layout_q: str, layout_kv: str, layout_out: str) -> None:
    if layout_q != "TND" and layout_q not in _DENSE_LAYOUTS:
        raise ValueError(f"layout_q must be BSND, BNSD or TND, but is {layout_q!r}")
    compatible = ("TND",) if layout_q == "TND" else _DENSE_LAYOUTS
    if layout_kv not in compatible and layout_kv not in _PAGED_LAYOUTS:
        raise ValueError(
            f"layout_kv must be in {compatible + _PAGED_LAYOUTS} with layout_q {layout_q}, "
            f"but is {layout_kv!r}"
        )
    if layout_out not in compatible:
        raise ValueError(
            f"layout_out must be in {compatible} with layout_q {layout_q}, but is {layout_out!r}"
        )


def _check_presence(name: str, argument: Tensor | None, is_required: bool, layout: str) -> None:
    if (argument is not None) != is_required:
        raise ValueError(f"{name} must be {'given' if is_required else 'None'} with layout {layout}")


def _view_token_major(name: str, tensor: Tensor, layout: str) -> Tensor:
    """Returns a view in Treadle's axis order. `PA_NZ` stays tiled: `(pages, size, heads, dim / 16, 16)`."""
    if tensor.ndim != _LAYOUT_RANKS[layout]:
        raise ValueError(
            f"{name} must have {_LAYOUT_RANKS[layout]} axes in layout {layout}, "
            f"but has shape {tuple(tensor.shape)}"
        )
    if layout == "PA_NZ":
        return tensor.movedim(3, 1)
    return tensor.transpose(1, 2) if layout in _HEAD_MAJOR_LAYOUTS else tensor


def _unpack_nz_pools(k: Tensor, v: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies `PA_NZ` pools to the plain layout, because their channels have no single stride.

    If `block_table` has fewer entries than the pool has pages, only the listed pages are copied and the table
    is renumbered.
    """
    page_count = k.shape[0]
    if block_table.numel() < page_count == v.shape[0] and not block_table.is_floating_point():
        page_indices = block_table.clamp(0, page_count - 1)
        k, v = k.index_select(0, page_indices.flatten()), v.index_select(0, page_indices.flatten())
        renumbered = torch.arange(page_indices.numel(), device=page_indices.device).view(page_indices.shape)
        # An out-of-range entry is preserved, so that the operator rejects it if a query reads it.
        block_table = torch.where(page_indices == block_table, renumbered, block_table)
    return k.flatten(3), v.flatten(3), block_table
