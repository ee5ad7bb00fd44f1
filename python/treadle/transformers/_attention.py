"""The `AttentionInterface` function."""

from typing import Any, NoReturn

import torch

import treadle
from treadle._tensors import can_read_values

from ._cache import QuantizedStates
from ._mask import LazyMask


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `(B, H, S, D)` tensors, and returns the `(B, S, H, D)` output and `None` for the weights."""
    if kwargs.get("output_attentions"):
        _reject("output_attentions must be False, but is True: the weights are never materialized")
    if kwargs.get("block_indices") is not None:
        _reject(f"block_indices must be None, but is a tensor from a sparse {type(module).__name__}")
    if "write_index" in kwargs:
        _check_continuous_batching(module, key, value, attention_mask, kwargs)
    q = query.transpose(1, 2)
    k, v = _unwrap_states(key, value, kwargs)
    options = (
        _get_default_mask_options(module, kwargs)
        if attention_mask is None
        else _get_mask_options(attention_mask, q, k)
    )
    score_options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "dropout_p": dropout,
    }
    if kwargs.get("cu_seq_lens_q") is not None:
        if attention_mask is None and position_bias is None and sinks is None:
            return _attend_packed(q, k, v, options | score_options, kwargs), None
        # A user's 4-D mask is used unchanged.
        if attention_mask is None or isinstance(attention_mask, LazyMask):
            options = _restrict_to_documents(options, q, k, kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"])
    if position_bias is not None:
        options = {**options, "bias": _combine_biases(position_bias, options.get("bias"))}

    if sinks is None:
        out = treadle.attention(q, k, v, **options, **score_options)
    else:  # (B, H, Sq, 1): per-token sinks, applied by rescaling the output.
        out, lse = treadle.attention(q, k, v, **options, **score_options, return_lse=True)
        out = (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)
    return out.contiguous(), None


def _unwrap_states(key: torch.Tensor, value: torch.Tensor, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Returns `(B, S, H, D)` keys and values: a quantized cache itself, unless model code has used them."""
    if (
        isinstance(key, QuantizedStates)
        and isinstance(value, QuantizedStates)
        and key.dense is None
        and value.dense is None
        and kwargs.get("cu_seq_lens_q") is None
    ):
        return key.quantized, value.quantized
    return key.transpose(1, 2), value.transpose(1, 2)


def _reject(reason: str, alternative: str = 'attn_implementation="eager"') -> NoReturn:
    raise ValueError(f"treadle.transformers: {reason}. Use {alternative}.")


def _check_continuous_batching(
    module: torch.nn.Module,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    kwargs: dict[str, Any],
) -> None:
    """Rejects layers for which `generate_batch` would give wrong results, since it passes no mask."""
    layer = type(module).__name__
    if mask is not None:
        _reject(f"attention_mask must be None in generate_batch, but {layer} makes its own")
    if "cached_states" not in kwargs:
        _reject(f"{layer} must use the paged cache in generate_batch, but did not", "generate()")
    cached_key, cached_value = kwargs["cached_states"]
    if kwargs["block_table"] is not None and (key is not cached_key or value is not cached_value):
        _reject(
            f"key and value must be as the cache returned them, but {layer} changes them",
            "ContinuousBatchingConfig(max_blocks_per_request=0)",
        )


def _get_mask_options(mask: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> dict[str, Any]:
    """Returns the attention options equivalent to `mask`. Layers may share the result: do not modify it."""
    if not isinstance(mask, LazyMask):
        return {"bias": mask}
    batch, query_count, _, _ = q.shape
    # A materialized mask may have been modified in place, and a mask of another extent must broadcast.
    if mask.dense is None and mask.extent == (batch, query_count, k.shape[1]):
        return mask.arguments
    return {"bias": mask.materialize()}


def _get_default_mask_options(module: torch.nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without a mask, derives the options from `is_causal` and `sliding_window`, as flash attention does."""
    causal = kwargs.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    window = kwargs.get("sliding_window")
    # A bidirectional layer with neither a mask nor offsets ignores its window (DiffusionGemma).
    if window is None or not (causal or kwargs.get("cu_seq_lens_q") is not None):
        return {"causal": causal}
    return {"causal": causal, "window": window if isinstance(window, tuple) else (window - 1, window - 1)}


def _attend_packed(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any], kwargs: dict[str, Any]
) -> torch.Tensor:
    """Attention over packed sequences, as `generate_batch` passes them."""
    batch_shape = q.shape[:2]
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    cu_q, cu_k, table = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"], kwargs.get("block_table")
    if table is None:
        out = treadle.attention(q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options)
    else:  # Decoding: k and v are only the new tokens, which this function must append to the cache.
        k_pool, v_pool, lengths = kwargs["k_cache"], kwargs["v_cache"], cu_k.diff()
        # The pools are overlapping views of one buffer, offset by one page. Their even pages, the only ones
        # that a block table lists, are disjoint.
        start = lengths - cu_q.diff()
        treadle.append_kv(
            k_pool[::2], v_pool[::2], k, v, start=start, block_table=table // 2, cu_seqlens=cu_q
        )
        out = treadle.attention(
            q, k_pool, v_pool, cu_seqlens_q=cu_q, seqused_k=lengths, block_table=table, **options
        )
    return torch.unflatten(out.contiguous(), 0, batch_shape)


def _restrict_to_documents(
    options: dict[str, Any], q: torch.Tensor, k: torch.Tensor, cu_q: torch.Tensor, cu_k: torch.Tensor
) -> dict[str, Any]:
    """Adds a `key_range` that limits each query to its document. The offsets span the flattened batch."""
    (batch, query_count, _, _), key_count = q.shape, k.shape[1]
    if batch > 1:
        _check_token_count(cu_q[-1], batch * query_count)
    tokens = torch.arange(batch * query_count, device=q.device).view(batch, query_count)
    next_document = torch.searchsorted(cu_q, tokens, right=True)
    bounds = cu_k[torch.stack((next_document - 1, next_document.clamp(max=cu_k.shape[0] - 1)), dim=-1)]
    key_range = (bounds - key_count * torch.arange(batch, device=q.device)[:, None, None]).clamp(0, key_count)
    if "key_range" in options:
        key_range = key_range.clamp(*options["key_range"].split(1, dim=-1))
    return {**options, "key_range": key_range}


def _check_token_count(total: torch.Tensor, tokens: int) -> None:
    requirement = "treadle.transformers: cu_seq_lens_q must count every token of the batch, padding included"
    if not can_read_values(total):
        torch._assert_async(total == tokens, requirement)
    elif int(total) != tokens:
        raise ValueError(f"{requirement}, and end at {tokens}, but ends at {int(total)}")


def _combine_biases(position_bias: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None:
        return position_bias
    return torch.where(mask, position_bias, -torch.inf) if mask.dtype == torch.bool else position_bias + mask
