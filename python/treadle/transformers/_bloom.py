"""Support for BLOOM, whose attention layer does not call `AttentionInterface`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._attention import attention_forward
from ._mask import LazyMask


def install() -> None:
    """Patches `BloomAttention.forward` to call Treadle when it receives a `LazyMask`."""
    from transformers.models.bloom.modeling_bloom import BloomAttention, BloomPreTrainedModel, dropout_add

    replacement = functools.partial(_forward, dropout_add)
    original = BloomAttention.forward

    @functools.wraps(original)
    def forward(
        layer: BloomAttention,
        hidden_states: torch.Tensor,
        residual: torch.Tensor,
        alibi: torch.Tensor,
        attention_mask: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # The layer has no config, so only the mask's type identifies the selected implementation.
        implementation: Any = replacement if isinstance(attention_mask, LazyMask) else original
        return implementation(layer, hidden_states, residual, alibi, attention_mask, *args, **kwargs)

    BloomAttention.forward = forward  # type: ignore[assignment]
    BloomPreTrainedModel._can_set_attn_implementation = classmethod(lambda _: True)  # type: ignore[assignment]


def _forward(
    dropout_add: Callable[..., torch.Tensor],
    layer: Any,
    hidden_states: torch.Tensor,
    residual: torch.Tensor,
    alibi: torch.Tensor,
    attention_mask: LazyMask,
    layer_past: Any = None,
    use_cache: bool = False,
    output_attentions: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    query, key, value = layer._reshape(layer.query_key_value(hidden_states))
    if layer_past is not None:
        key, value = layer_past.update(key, value, layer.layer_idx)
    context, _weights = attention_forward(
        layer,
        query,
        key,
        value,
        attention_mask,
        dropout=layer.attention_dropout.p if layer.training else 0.0,
        scaling=layer.inv_norm_factor,
        # One value per head and key. Unlike slopes, it excludes padding from the token distance.
        position_bias=alibi.view(-1, layer.num_heads, 1, alibi.shape[-1]),
        output_attentions=output_attentions,
    )
    context = context.flatten(2)
    # BLOOM's `slow_but_exact` mode applies the projection without its bias.
    omits_bias = layer.pretraining_tp > 1 and layer.slow_but_exact
    projected = (
        torch.nn.functional.linear(context, layer.dense.weight) if omits_bias else layer.dense(context)
    )
    return dropout_add(projected, residual, layer.hidden_dropout, layer.training), None
