"""Enables Treadle in `generate_batch`, which otherwise accepts a fixed list of implementations."""

import functools
from typing import Any

from ._models import NAME

# These models rearrange keys and values between the cache and attention, so attention cannot write the pages.
_KV_REARRANGING_MODELS = ("diffllama", "jetmoe")


def enable_batching() -> None:
    """Keeps Treadle selected, and records the cached states so that attention can detect a rearrangement."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    original_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    original_update: Any = PagedAttentionCache.update

    @functools.wraps(original_switch)
    def switch_to_cb_friendly_attn(manager: Any, model: Any, *args: Any, **options: Any) -> None:
        if model.config._attn_implementation != NAME:
            original_switch(manager, model, *args, **options)

    @functools.wraps(original_update)
    def update(cache: Any, *args: Any, **options: Any) -> Any:
        states = original_update(cache, *args, **options)
        if cache.config._attn_implementation == NAME:
            attention_kwargs = options["kwargs"] if "kwargs" in options else args[-1]
            attention_kwargs["cached_states"] = states
        return states

    PagedAttentionCache.update = update  # type: ignore[method-assign]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn  # type: ignore[assignment]


def enable_block_tables() -> None:
    """Enables paged decoding, as for flash attention. Otherwise each step gathers the keys."""
    from transformers.generation.continuous_batching import initialization
    from transformers.generation.continuous_batching.cache import (
        ATTN_TYPE_TO_ALLOCATOR,
        group_layers_by_attn_type,
    )

    original = initialization.ensure_block_table_is_available

    def has_block_tables(config: Any) -> bool:
        return config.model_type not in _KV_REARRANGING_MODELS and all(
            ATTN_TYPE_TO_ALLOCATOR[attention_type].supports_block_table
            for attention_type in group_layers_by_attn_type(config)
        )

    @functools.wraps(original)
    def ensure_block_table_is_available(config: Any, *args: Any, **options: Any) -> None:
        if config._attn_implementation != NAME or not has_block_tables(config):
            original(config, *args, **options)

    initialization.ensure_block_table_is_available = ensure_block_table_is_available
