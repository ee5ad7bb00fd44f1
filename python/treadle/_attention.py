"""Dense and sparse attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._attention_arguments import ARGUMENT_SCHEMA, AttentionArguments
from treadle._autocast import autocast_attention
from treadle._autograd import needs_gradient
from treadle._cache import unpack_cache
from treadle._dropout import draw_seed
from treadle._library import Gradients, Operator, advise_huge_pages, apply_thread_count
from treadle._quantized import QuantizedTensor
from treadle._tensors import (
    allocate_residual,
    allocate_row_stats,
    allocate_rows_like,
    raise_if_out_of_memory,
    require_rank,
    require_real,
    require_tensor,
)

Window = tuple[int | None, int | None]

_BIAS_INDEX = AttentionArguments._fields.index("bias")
_BLOCK_INDICES_INDEX = AttentionArguments._fields.index("block_indices")


def _get_operator_name(args: Sequence[Any]) -> str:
    return "attention" if args[_BLOCK_INDICES_INDEX] is None else "sparse_attention"


def _allocate_outputs(q: Tensor, _k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor | None, ...]:
    for_backward = options[-1]
    out = allocate_rows_like(q, v.shape[-1])
    residual = allocate_residual(out) if for_backward else None
    return out, allocate_row_stats(q), allocate_row_stats(q, 2), residual


def _allocate_gradients(
    _dout: Tensor, _dlse: Tensor | None, _out: Tensor, _stats: Tensor, _residual: Tensor | None, *args: Any
) -> tuple[Tensor | None, ...]:
    needs_dbias = args[-1]
    inputs = (*args[:_BIAS_INDEX], args[_BIAS_INDEX] if needs_dbias else None)
    return tuple(None if x is None else torch.empty_like(x) for x in inputs)


def _run_forward(out: Tensor, lse: Tensor, stats: Tensor, residual: Tensor | None, *args: Any) -> None:
    _core.attention(out, lse, stats, residual, args[:-1])


def _validate_and_copy(copy: Tensor, start: Tensor, *args: Any) -> None:
    _core.validate_attention(args)
    copy.copy_(start)


def _define_operators(name: str, deterministic: bool) -> tuple[Operator, Operator]:
    """Registers and returns the forward and the backward operator. Each schema ends with one flag."""
    first_argument = -len(AttentionArguments._fields) - 1

    def run_backward(*args: Any) -> None:
        is_deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        _core.attention_backward(is_deterministic, *args[:first_argument], args[first_argument:-1])

    def compute_gradients(
        needs_input_grad: Sequence[bool], gradients: Sequence[Tensor | None], *saved: Any
    ) -> Gradients:
        dout = torch.zeros_like(saved[0]) if gradients[0] is None else gradients[0]
        results: Gradients = backward(dout, gradients[1], *saved, needs_input_grad[_BIAS_INDEX])
        return results

    forward = Operator(
        f"{name}({ARGUMENT_SCHEMA}, bool for_backward) -> (Tensor, Tensor, Tensor, Tensor?)",
        _run_forward,
        _allocate_outputs,
        get_caller_name=_get_operator_name,
    )
    backward = Operator(
        f"{name}_backward(Tensor dout, Tensor? dlse, Tensor out, Tensor stats, Tensor? residual, "
        f"{ARGUMENT_SCHEMA}, bool wants_dbias) -> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
        run_backward,
        _allocate_gradients,
    )
    forward.register_backward(
        compute_gradients,
        select_saved=lambda args, result: (result[0], *result[2:], *args[:-1]),
        allows_none_gradients=True,
    )
    return forward, backward


_forward, _backward = _define_operators("attention", deterministic=False)
_deterministic_forward, _ = _define_operators("deterministic_attention", deterministic=True)
_validation = Operator(
    f"validate_attention(Tensor start, {ARGUMENT_SCHEMA}) -> Tensor",
    _validate_and_copy,
    lambda start, *_: torch.empty_like(start),
    get_caller_name=lambda _: "attention",
)


def _check_window(window: Window) -> None:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"attention: window must be a pair (left, right), but is {window!r}")


def _prepare_arguments(operator: str, args: AttentionArguments) -> AttentionArguments:
    """Returns `args` with a quantized `k` and `v` unpacked into their elements and scales.

    Checks what output allocation relies on, and the scalars that the binding would convert silently.
    """
    q, k, v = args.q, args.k, args.v
    are_tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    # A valid call with float keys skips these function calls.
    if not (are_tensors and q.ndim in (3, 4) and v.ndim in (3, 4)):
        k, k_scales = unpack_cache(operator, "k", k)
        v, v_scales = unpack_cache(operator, "v", v)
        args = args._replace(k=k, v=v, k_scales=k_scales, v_scales=v_scales)
        require_rank(operator, "q", q, 3, 4)
        require_tensor(operator, "k", k)
        require_rank(operator, "v", v, 3, 4)
    if args.scale is not None:
        require_real(operator, "scale", args.scale)
    if args.softcap is not None:
        require_real(operator, "softcap", args.softcap)
    if args.dropout_p:
        require_real(operator, "dropout_p", args.dropout_p)
    return args


def _make_arguments(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> AttentionArguments:
    """`options` holds fields of `AttentionArguments` by name, with `window` as one pair. It is modified."""
    if "window" in options:
        _check_window(options["window"])
        options["window_left"], options["window_right"] = options.pop("window")
    options["causal"] = bool(options.get("causal"))
    return _prepare_arguments("attention", AttentionArguments(q, k, v, **options))


def _autocast_arguments(args: AttentionArguments) -> tuple[AttentionArguments, torch.dtype | None]:
    """Returns the arguments under autocast, and the dtype to convert the output to, if any."""
    masks = (args.window_left, args.key_mask, args.key_range, args.block_indices)
    is_masked = any(mask is not None for mask in masks)
    q, k, v, out_dtype = autocast_attention(
        args.q, args.k, args.v, args.block_table, args.seqused_k, is_masked
    )
    return AttentionArguments(q, k, v, *args[3:]), out_dtype


def _attend(args: AttentionArguments, return_lse: bool, deterministic: bool = False) -> Any:
    out_dtype = None
    if torch._C._is_any_autocast_enabled():
        args, out_dtype = _autocast_arguments(args)
    if _forward.can_bypass_dispatcher(args):  # No backward pass follows, so `stats` is not allocated.
        try:
            out = allocate_rows_like(args.q, args.v.shape[-1])
            lse = allocate_row_stats(out) if return_lse else None
        except RuntimeError as error:
            raise_if_out_of_memory(_get_operator_name(args), error)
            raise
        advise_huge_pages(out)
        apply_thread_count()
        try:
            _core.attention(out, lse, None, None, args)
        except TypeError:
            _forward.check_types(args)
            raise
    else:
        operator = _deterministic_forward if deterministic else _forward
        out, lse, *_ = operator(*args, needs_gradient(*args[: _BIAS_INDEX + 1]))
    if out_dtype is not None:
        out = out.to(out_dtype)
    return (out, lse) if return_lse else out


def attention(
    q: Tensor,
    k: Tensor | QuantizedTensor,
    v: Tensor | QuantizedTensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window = (None, None),
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_range: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Fused softmax attention over dense, packed or paged tensors.

    Queries are aligned bottom-right: of `Lq` queries over `Lk` keys, query `i` has position `p = i + Lk -
    Lq`. Key `j` is visible if every mask keeps it. The result is differentiable in `q`, `k`, `v`, `sinks` and
    a float `bias`, except with `block_table` or a quantized cache.

    Args:
        q: `(B, Sq, Hq, D)`, or packed `(T, Hq, D)`. fp32, bf16 or fp16, with any strides.
        k: `(B, Sk, Hkv, D)`, packed `(Tk, Hkv, D)`, or a page pool `(pages, page_size, Hkv, D)`. `Hkv` must
            divide `Hq`. It has the dtype of `q`, or is an `"int8"` or `"fp8"` `QuantizedTensor` with one fp32
            scale per token and head.
        v: Like `k`, with a last axis of `Dv`.
        scale: Multiplies `q @ k`. The default is `D ** -0.5`.
        causal: Keeps `j <= p`.
        window: `(left, right)` keeps `p - left <= j <= p + right`. `None` leaves a side unbounded.
        sinks: `(Hq,)` logits that add to the softmax denominator only.
        alibi_slopes: `(Hq,)` or `(B, Hq)`. Subtracts `slope * abs(p - j)` from each score.
        softcap: Replaces each scaled score `s` with `softcap * tanh(s / softcap)`.
        bias: Broadcasts to `(B, Hq, Sq, Sk)`. Added to the scores if float, and a keep mask if bool. Dense
            layout only.
        key_mask: Bool keep mask: `(B, Sk)`, packed `(Tk,)` or paged `(B, max_pages * page_size)`.
        key_range: `(B, Sq, 2)` or packed `(T, 2)`. Keeps `lo <= j < hi` for each query.
        cu_seqlens_q, cu_seqlens_k: `(B + 1,)` offsets of the sequences in a packed `q`, or `k` and `v`.
        seqused_q, seqused_k: `(B,)` counts of the stored tokens that each sequence uses.
        block_table: `(B, max_pages)` page indices into the pools `k` and `v`. Requires `seqused_k`.
        dropout_p: The probability of dropping an attention weight.
        deterministic: Makes CUDA gradients bitwise reproducible. CPU gradients always are.
        return_lse: Also returns each row's log-sum-exp.

    Returns:
        `out`, shaped like `q` with a last axis of `Dv`, and zero in fully masked rows. With `return_lse`,
        `(out, lse)`, where `lse` is fp32 `(B, Hq, Sq)` or packed `(Hq, T)`.

    Example:
        >>> q, k, v = torch.randn(1, 6, 4, 8), torch.randn(1, 6, 2, 8), torch.randn(1, 6, 2, 8)
        >>> out, lse = treadle.attention(q, k, v, causal=True, window=(3, 0), return_lse=True)
        >>> out.shape, lse.shape
        (torch.Size([1, 6, 4, 8]), torch.Size([1, 4, 6]))
    """
    if alibi_slopes is not None and needs_gradient(alibi_slopes):
        raise ValueError(
            "attention: alibi_slopes requires a gradient, which is not supported; detach it, or use bias"
        )
    _check_window(window)
    seed = draw_seed(q) if dropout_p else None
    # Positional, because keywords would add a tenth to the host time of a small call.
    args = AttentionArguments(
        q, k, v,  # type: ignore[arg-type]
        sinks, bias, alibi_slopes, key_mask, key_range, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k,
        block_table, None, seed, None, None, scale, bool(causal), window[0], window[1], 0, softcap, dropout_p,
    )  # fmt: skip
    return _attend(_prepare_arguments("attention", args), return_lse, deterministic)


def sparse_attention(
    q: Tensor,
    k: Tensor | QuantizedTensor,
    v: Tensor | QuantizedTensor,
    block_indices: Tensor,
    block_size: int,
    *,
    scale: float | None = None,
    causal: bool = False,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Block-sparse attention: each query attends to its own list of key blocks.

    The other arguments and the gradients are those of `treadle.attention`.

    Args:
        block_indices: `(B, Sq, Hs, n)` or packed `(T, Hs, n)`, where `Hs` is 1, `Hkv` or `Hq`. Order and
            duplicates do not matter, and -1 is padding.
        block_size: Keys per block: key `j` is in block `j // block_size`.

    Returns:
        `out`, or `(out, lse)` with `return_lse`, as for `treadle.attention`.

    Example:
        >>> q, k, v = torch.randn(1, 1, 2, 8), torch.randn(1, 12, 2, 8), torch.randn(1, 12, 2, 8)
        >>> out = treadle.sparse_attention(q, k, v, torch.tensor([[[[1, -1]]]]), block_size=4)
        >>> torch.testing.assert_close(out, treadle.attention(q, k[:, 4:8], v[:, 4:8]))
    """
    require_tensor("sparse_attention", "block_indices", block_indices)
    args = AttentionArguments(
        q, k, v,  # type: ignore[arg-type]
        sinks, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k,
        block_table=block_table, block_indices=block_indices, scale=scale, causal=bool(causal),
        block_size=block_size,
    )  # fmt: skip
    return _attend(_prepare_arguments("sparse_attention", args), return_lse)


def validate_attention(start: Tensor, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """Raises the errors of `attention(q, k, v, **options)` without computing it. Modifies `options`.

    Call it before a cache write at positions `start`. It returns `start` or a copy: passing that to the write
    orders the write after the validation in a compiled graph too.
    """
    args = _make_arguments(q, k, v, options)
    if torch._C._is_any_autocast_enabled():
        args, _ = _autocast_arguments(args)
    if _forward.can_bypass_dispatcher(args):
        try:
            _core.validate_attention(args)
        except TypeError:
            _forward.check_types(args)
            raise
        return start
    copy: Tensor = _validation(start, *args)
    return copy


def attention_forward(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(out, lse, stats)`, for callers that implement their own backward pass.

    `stats` has the shape of `lse` plus an axis of 2: each row's maximum score and log-sum.
    """
    out, lse, stats, _ = _forward(*_make_arguments(q, k, v, options), False)
    return out, lse, stats


def attention_backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns `(dq, dk, dv, dsinks)`.

    In fp32, `out` and `stats` may come from a superset of the keys `k`. Then `dq`, `dk` and `dv` are the
    contribution of `k`, and `dsinks` is not meaningful.
    """
    args = _make_arguments(q, k, v, options)
    dq, dk, dv, dsinks, _ = _backward(dout, dlse, out, stats, None, *args, False)
    return dq, dk, dv, dsinks
