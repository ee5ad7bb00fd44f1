"""`save_pretrained` for a model with quantized weights."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ._models import NAME
from ._weights import find_quantized_weights

_MISSING = object()


@functools.cache
def install() -> None:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    original = PreTrainedModel.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        weights = find_quantized_weights(model)
        layout = getattr(getattr(model, "hf_quantizer", None), "checkpoint_layout", None)
        if not (weights or layout) or getattr(model, "_hf_peft_config_loaded", False):  # saves only adapters
            return original(model, *args, **options)

        call = signature.bind(model, *args, **options)
        state = call.arguments.get("state_dict")
        state = remove_tied_weights_from_state_dict(
            dict(model.state_dict() if state is None else state), model
        )
        packed = {name: _pop_packed_tensors(state, name) for name in weights}
        if layout and layout.describes(weights) and call.arguments.get("save_original_format", True):
            config = model.config.quantization_config
            renamed = layout.pop_float_tensors(state)
            state = revert_weight_conversion(model, state) | renamed | layout.split_weights(packed)
        else:
            block_shapes = {
                name: weight.block_shape for name, weight in weights.items() if weight.block_shape
            }
            config = {"quant_method": NAME, "block_shapes": block_shapes}
            state |= _make_treadle_tensors(packed)
        call.arguments.update(state_dict=state, save_original_format=False)

        # With a quantizer, transformers ignores `state_dict`.
        overrides = [(vars(model), "hf_quantizer", None), (vars(model.config), "quantization_config", config)]
        previous = [attributes.get(name, _MISSING) for attributes, name, _ in overrides]
        try:
            for attributes, name, value in overrides:
                attributes[name] = value
            return original(*call.args, **call.kwargs)
        finally:
            for (attributes, name, _), value in zip(overrides, previous, strict=True):
                attributes[name] = value
                if value is _MISSING:
                    del attributes[name]

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign, assignment]


def _pop_packed_tensors(state: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    for key in (f"{name}_data", f"{name}_scales"):
        if key not in state:
            raise ValueError(
                f"treadle.transformers: state_dict must contain {key}, since {name} is quantized"
            )
    return state.pop(f"{name}_data"), state.pop(f"{name}_scales")


def _make_treadle_tensors(packed: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Returns the tensors of Treadle's own layout.

    transformers only warns about an unknown `quant_method`. The data has the float weight's name and one more
    axis, so that loading without `register()` fails on its shape instead of initializing the weight.
    """
    state = {}
    for name, (data, scales) in packed.items():
        state[name], state[f"{name}_scales"] = torch.unsqueeze(data, -2), scales
    return state
