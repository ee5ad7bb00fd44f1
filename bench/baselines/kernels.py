"""PyTorch attention kernels for one block of queries and keys. Tensors are (batch, heads, seq, dim).

Each takes an additive `mask`, a top-left `causal` flag, and fp32 `sinks` that broadcast to (heads, seq).
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, Tensor | None], Tensor]


class FlashWithSinks(torch.autograd.Function):
    """SDPA's fused kernel, rescaled by its log-sum-exp.

    The log-sum-exp is not differentiable. But with an output and a log-sum-exp that include the
    sinks, the fused backward pass gives exactly the gradients of q, k and v with sinks.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, sinks: Tensor
    ) -> Tensor:
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=mask)
        out *= torch.sigmoid(lse - sinks).to(out.dtype).unsqueeze(-1)
        ctx.save_for_backward(q, k, v, out, lse, mask, sinks)
        ctx.causal = causal
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, mask, sinks = ctx.saved_tensors
        lse = torch.logaddexp(lse, sinks)
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, out, lse, 0.0, ctx.causal, attn_mask=mask
        )
        sink_gradient = -torch.exp(sinks - lse) * (grad * out).sum(-1, dtype=torch.float32)
        return *gradients, None, None, sink_gradient.sum_to_size(sinks.shape)


def run_sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, sinks: Tensor | None
) -> Tensor:
    if sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
    return FlashWithSinks.apply(q, k, v, mask, causal, sinks)


def run_sdpa_with_padded_values(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    """Pads the head dimension of `v` to that of `k`, as the fused kernel requires."""
    return run_sdpa(q, k, F.pad(v, (0, k.shape[-1] - v.shape[-1])), *options)[..., : v.shape[-1]]


def run_matmuls(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, sinks: Tensor | None
) -> Tensor:
    """Unfused attention: two GEMMs and a softmax, with the query heads of a group folded into the rows."""
    assert not causal, "causal must be False: folded query heads need an explicit mask"
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        scores += mask
    if sinks is None:
        return scores.softmax(-1) @ v
    scores = torch.cat([scores, sinks.to(q.dtype).expand(scores.shape[:-1]).unsqueeze(-1)], dim=-1)
    return scores.softmax(-1)[..., :-1] @ v
