"""Treadle as the attention and experts implementation of Hugging Face transformers."""

import functools
import logging

from transformers import AttentionInterface, AttentionMaskInterface

from . import _batching, _bloom, _experts, _models
from ._attention import attention_forward
from ._mask import create_mask
from ._models import NAME
from ._optimize import optimize_model

__all__ = ["optimize_model", "register"]


def _install_loading() -> None:
    from . import _loading  # subclasses transformers' internals

    _loading.install()


# Each installer imports the transformers internals that it needs, which a release may move, before it patches
# anything.
_OPTIONAL_FEATURES = {
    "experts_implementation": _experts.install,
    "quantized checkpoints": _install_loading,
    "the check that a model calls AttentionInterface": _models.install,
    "BLOOM": _bloom.install,
    "generate_batch": _batching.enable_batching,
    "block tables in generate_batch": _batching.enable_block_tables,
}


@functools.cache
def register() -> None:
    """Registers `attn_implementation="treadle"` and `experts_implementation="treadle"` with transformers.

    With `experts_implementation="treadle"`, `from_pretrained` keeps an MXFP4 or block-fp8 checkpoint packed.
    Models that use other implementations are unaffected. Repeated calls have no effect.

    Example:
        >>> from transformers import AutoModel, LlamaConfig
        >>> treadle.transformers.register()
        >>> config = LlamaConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=8)
        >>> model = AutoModel.from_config(config, attn_implementation="treadle")
        >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, create_mask)
    for feature, install in _OPTIONAL_FEATURES.items():
        try:
            install()
        except (ImportError, AttributeError) as error:
            logging.getLogger(__name__).warning(
                "treadle.transformers: continuing without %s on this transformers release: %s", feature, error
            )
