"""PyTorch attention baselines on a GPU, each restricted to one backend."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from bench.baselines.pytorch import Attend, Method
from bench.shapes import Shape, transpose_heads


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return (out * torch.sigmoid(lse - sinks[:, None]).unsqueeze(-1)).to(out.dtype)


def build_sdpa(backend: SDPBackend, shape: Shape) -> Attend:
    """Causal attention with equal query and key lengths, or with one query. No window and no sinks."""

    def attend(q: Tensor, k: Tensor, v: Tensor, _sinks: Tensor | None) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=shape.queries > 1, enable_gqa=shape.group_size > 1
            )

    return attend


def build_windowed_flash(shape: Shape) -> Attend:
    """Calls the flash backend's forward kernel directly, which takes a window and returns the log-sum-exp."""
    window = {"window_size_left": shape.window - 1, "window_size_right": 0}

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            *map(transpose_heads, (q, k, v)),
            None,
            None,
            shape.queries,
            shape.keys,
            0.0,
            True,
            False,
            **window,
        )
        return apply_sinks(transpose_heads(out), lse, sinks)

    return attend


def build_flex(shape: Shape) -> Attend:
    torch.compiler.reset()  # Otherwise a few shapes reach the recompilation limit.
    blocks = None
    if shape.queries > 1:
        # Compiled, it does not materialize the (queries, keys) mask.
        blocks = torch.compile(create_block_mask)(
            lambda _batch, _head, query, key: shape.is_visible(query, key),
            None, None, shape.queries, shape.keys, torch.get_default_device(),
        )  # fmt: skip

    @torch.compile(dynamic=False, fullgraph=True)
    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if sinks is None:
            return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)
        out, aux = flex_attention(
            q, k, v, block_mask=blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return apply_sinks(out, aux.lse, sinks)

    return attend


def run_fla_nsa(gates: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """fla-core's compressed and selected branches. It has a quarter of Treadle's compressed entries, and its
    local branch, which needs the flash-attn package, is skipped."""
    from fla.ops.nsa import parallel_nsa

    return parallel_nsa(q, k, v, g_cmp=gates[..., 0], g_slc=gates[..., 1], block_counts=16, block_size=64)


FLASH = Method("flash", partial(build_sdpa, SDPBackend.FLASH_ATTENTION))
CUDNN = Method("cuDNN", partial(build_sdpa, SDPBackend.CUDNN_ATTENTION))
FLEX = Method("FlexAttention", build_flex)
WINDOWED_FLASH = Method("flash, rescaled for sinks", build_windowed_flash)
