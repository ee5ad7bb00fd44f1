"""Context-parallel (ring) attention: each rank holds a sequence shard, and KV shards rotate among ranks."""

from numbers import Integral
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle._attention import Window
from treadle._autocast import autocast_operands
from treadle._autograd import needs_gradient
from treadle._ring import Ring
from treadle._ring_attention import RingAttention, RingSchedule
from treadle._tensors import (
    KERNEL_DTYPES,
    require_rank,
    require_real,
    require_storage,
    require_tensor,
)

__all__ = ["attention", "shard", "unshard"]

# Arguments of treadle.attention that are undefined on shards or not implemented for ring attention.
_UNSUPPORTED_ARGUMENTS = ("bias", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "block_table")


def shard(x: Tensor, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """Selects this rank's tokens, in the zigzag order that balances causal attention.

    Args:
        x: `(B, S, ...)`, where `S` is a multiple of `2 * W` for `W` ranks.
        group: The process group, or `None` for the default one.

    Returns:
        `(B, S // W, ...)`: chunks `r` and `2 * W - 1 - r` of `2 * W` equal chunks, on rank `r`.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> treadle.distributed.shard(torch.arange(4).view(1, 4))
        tensor([[0, 1, 2, 3]])
        >>> dist.destroy_process_group()
    """
    ring = Ring("distributed.shard", group)
    ring.require_chunks("x", x, 2 * ring.size)
    chunks = x.tensor_split(2 * ring.size, dim=1)
    return torch.cat([chunks[index] for index in ring.get_chunk_indices(ring.rank)], dim=1)


def unshard(x: Tensor, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """Gathers the whole sequence on every rank. Every rank of `group` must call it.

    Its gradient is `shard`, so a loss that every rank computes from the result counts once.

    Args:
        x: This rank's shard, `(B, S // W, ...)`.
        group: The process group, or `None` for the default one.

    Returns:
        `(B, S, ...)`, in the original token order.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> treadle.distributed.unshard(treadle.distributed.shard(torch.arange(4).view(1, 4)))
        tensor([[0, 1, 2, 3]])
        >>> dist.destroy_process_group()
    """
    ring = Ring("distributed.unshard", group)
    with ring.validate_collectively(x) as arguments:
        ring.require_chunks("x", x, 2)
        arguments["x"] = x
    sequence: Tensor = _Unshard.apply(x, ring)
    return sequence


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: Window = (None, None),
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    key_range: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    **others: object,
) -> Any:
    """Ring attention over a sharded sequence. Every rank of `group` must call it.

    The other arguments are those of `treadle.attention`, and must be equal on all ranks.

    Args:
        q, k, v: Dense shards `(B, S // W, H, D)`, as from `shard`.
        group: The process group, or `None` for the default one.
        sinks: `(Hq,)`. Its gradient covers only this rank's queries: sum it over the group.
        key_mask: Sharded like `k`.
        key_range: Sharded like `q`, with values relative to the start of the whole sequence.
        dropout_p: Must be 0.
        **others: `bias`, `cu_seqlens_*`, `seqused_*` and `block_table` are accepted only as `None`.

    Returns:
        This rank's shard of `out`, or of `(out, lse)` with `return_lse`.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> qkv = torch.randn(3, 1, 8, 2, 4)
        >>> out = treadle.distributed.attention(*map(treadle.distributed.shard, qkv), causal=True)
        >>> torch.testing.assert_close(treadle.distributed.unshard(out), treadle.attention(*qkv, causal=True))
        >>> dist.destroy_process_group()
    """
    ring = Ring("distributed.attention", group)
    score_options = {"scale": scale, "softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
    mask_options = {"causal": causal, "window": window, "key_mask": key_mask, "key_range": key_range}
    with ring.validate_collectively(q, k, v) as arguments:
        _reject_unsupported(dropout_p, others)
        q, k, v = autocast_operands(q, k, v)
        _check_shards(ring, q, k, v, key_mask, key_range)
        arguments.update({"q": q, "k": k, "v": v} | _normalize_options(ring, score_options | mask_options))
    for name, values in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
        if values is not None:
            bits = values.detach().float().view(torch.int32)
            ring.require_equal(bits, f"{name} must have the same values on all ranks")
    schedule = RingSchedule(ring, q.shape[1] // 2, k.shape[1] // 2, score_options | mask_options)
    out, lse = RingAttention.apply(schedule, q, k, v, sinks)
    return (out, lse) if return_lse else out


def _reject_unsupported(dropout_p: float, others: dict[str, object]) -> None:
    if dropout_p != 0:
        raise ValueError(
            f"distributed.attention: dropout_p is not supported and must be 0, but is {dropout_p}"
        )
    for name, value in others.items():
        if name not in _UNSUPPORTED_ARGUMENTS:
            raise TypeError(f"distributed.attention: unexpected argument {name}")
        if value is not None:
            raise ValueError(
                f"distributed.attention: {name} is not supported and must be None, "
                f"but is a {type(value).__name__}"
            )


def _normalize_options(ring: Ring, options: dict[str, Any]) -> dict[str, Any]:
    """Checks the options' types and returns them in canonical form, so equal values hash equally."""
    normalized = options | {"causal": bool(options["causal"])}
    for name in ("scale", "softcap"):
        require_real(ring.caller, name, options[name])
        if options[name] is not None:
            normalized[name] = float(options[name])
    for name in ("sinks", "alibi_slopes"):
        if options[name] is not None:
            require_tensor(ring.caller, name, options[name])
            require_storage(ring.caller, **{name: options[name]})
    if needs_gradient(options["alibi_slopes"]):
        raise ValueError(
            f"{ring.caller}: alibi_slopes requires a gradient, which is not supported; detach it"
        )
    window = options["window"]
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"{ring.caller}: window must be a pair (left, right), but is {window!r}")
    if not all(side is None or isinstance(side, (int, Integral)) for side in window):
        raise TypeError(
            f"{ring.caller}: each side of window must be an int or None, but window is {window!r}"
        )
    return normalized | {"window": tuple([None if side is None else int(side) for side in window])}


def _check_shards(
    ring: Ring, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, key_range: Tensor | None
) -> None:
    """Checks what chunking and conversion to fp32 would hide. The first kernel call checks the rest."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        require_rank(ring.caller, name, x, 4)
        ring.require_chunks(name, x, 2)
        if x.dtype != q.dtype or x.dtype not in KERNEL_DTYPES:
            expected_dtype = "fp32, bf16 or fp16" if x is q else f"{q.dtype} like q"
            raise TypeError(f"{ring.caller}: {name} must be {expected_dtype}, but is {x.dtype}")
    for name, actual, expected in (
        ("v", v, (*k.shape[:3], v.shape[3])),
        ("key_mask", key_mask, (*k.shape[:2],)),
        ("key_range", key_range, (*q.shape[:2], 2)),
    ):
        if actual is None:
            continue
        require_tensor(ring.caller, name, actual)
        require_storage(ring.caller, **{name: actual})
        if actual.shape != expected:
            raise ValueError(
                f"{ring.caller}: {name} must have the shard's shape {expected}, but has {tuple(actual.shape)}"
            )
    if key_range is not None and key_range.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{ring.caller}: key_range must be int32 or int64, but is {key_range.dtype}")


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ring: Ring) -> Tensor:
        ctx.group = ring.group
        first_chunks, second_chunks = zip(
            *(part.tensor_split(2, dim=1) for part in ring.all_gather(x)), strict=True
        )
        return torch.cat((*first_chunks, *reversed(second_chunks)), dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return shard(grad, group=ctx.group), None
