"""The seed from which both passes of attention generate one dropout mask."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle._tensors import require_tensor


def _draw_integer(like: Tensor) -> Tensor:
    return torch.randint(1 << 62, (), device=like.device)


# A separate operator, because Inductor replaces `randint` with nodes that lose their checkpoint tag.
_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_LIBRARY.define("draw_seed(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_LIBRARY.impl("draw_seed", _draw_integer, "CompositeExplicitAutograd")
torch.library.register_fake(
    "treadle::draw_seed", lambda like: like.new_empty((), dtype=torch.int64), lib=_LIBRARY
)


def _is_exporting() -> bool:
    """PyTorch 2.11 traces `is_exporting()` as True under `torch.compile` too, but its flag is accurate."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def draw_seed(q: Tensor) -> Tensor:
    """Draws from the generator of `q`'s device, so that each replay of a CUDA graph gets a new seed."""
    require_tensor("attention", "q", q)
    # Export accepts no checkpoint.
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()) or _is_exporting():
        return _draw_integer(q)
    # Under a memory budget, the compiler may recompute any node in the backward pass, and it restores the
    # generator's state only inside a checkpoint. A new `empty` argument keeps two draws from being merged.
    like = torch.empty(0, device=q.device)
    seed: Tensor = checkpoint(torch.ops.treadle.draw_seed.default, like, use_reentrant=False)
    return seed
