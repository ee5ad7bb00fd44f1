"""Rejects, at load time, the architectures that do not call `AttentionInterface`."""

import functools
import sys
from typing import Any

from transformers import PreTrainedModel

NAME = "treadle"


def install() -> None:
    """Adds the architecture check to transformers' validation of the implementation name."""
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def get_correct_attn_implementation(
        model: PreTrainedModel, requested_attention: str | None, *args: Any, **options: Any
    ) -> str:
        if requested_attention == NAME:
            validate_architecture(type(model))
        return original(model, requested_attention, *args, **options)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation  # type: ignore[assignment]


def validate_architecture(model_class: type[PreTrainedModel]) -> None:
    # A user's subclass is validated by its transformers base class. A model without one is accepted: if it
    # bypasses the interface, it reads eager attention's mask and is still correct.
    base_class: Any = next(
        (c for c in model_class.__mro__ if c.__module__.startswith("transformers.models.")), None
    )
    if base_class is None:
        return
    if not base_class._can_set_attn_implementation():
        raise ValueError(
            f'treadle.transformers: attn_implementation="{NAME}" needs a model that calls '
            f"AttentionInterface, but {model_class.__name__} computes attention itself. Use another "
            f'implementation; for one part of a composite model, pass {{"text_config": "{NAME}"}}.'
        )
    # A few architectures (SAM, GIT) select one tower's layer class from a table of implementation names.
    for name, table in vars(sys.modules[base_class.__module__]).items():
        if name.endswith("_ATTENTION_CLASSES"):
            table.setdefault(NAME, table["eager"])
