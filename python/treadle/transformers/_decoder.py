"""Runs all decoder layers of a model in one C++ call, whenever that is equivalent to calling its modules."""

import functools
import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers import modeling_outputs
from transformers.cache_utils import DynamicCache

from treadle import _core
from treadle._library import advise_huge_pages, apply_thread_count, is_dispatch_intercepted
from treadle._tensors import PLAIN_TYPES

from ._cache import LAYER_CLASSES, convert_layer
from ._decoder_layers import (
    DecoderDescription,
    UnsupportedStructureError,
    has_expected_forward,
    is_family_class,
    is_intercepted,
)
from ._rotary import RotaryTables

_ATTRIBUTE = "_treadle_decoder"
_INPUT_NAMES = frozenset(
    ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache")
)
_IN_PLACE_CLASSES = frozenset(LAYER_CLASSES.values())
_WATCHED_DICTS = ("__dict__", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class _Plan:
    """A model's `DecoderDescription`, or `None` if it has none, and the state that this was derived from."""

    def __init__(self, model: Any) -> None:
        try:
            self.description: DecoderDescription | None = DecoderDescription(model)
        except UnsupportedStructureError:
            self.description = None
        modules = [*model.layers.modules(), *model.norm.modules()]
        self.rotary_tables = RotaryTables(model.rotary_emb)
        if self.rotary_tables.is_static:  # A dynamic one changes its own attributes.
            modules.append(model.rotary_emb)
        self._config = model.config
        self._classes = list({type(module) for module in (model, *modules)})
        self._forwards = [module_class.forward for module_class in self._classes]
        # The model's own __dict__ holds this object, so watching it would make a reference cycle.
        self._dicts = [model._modules, vars(model.config), vars(sys.modules[type(model).__module__])]
        self._dicts += [getattr(module, name) for module in modules for name in _WATCHED_DICTS]
        # References prevent the reuse of an address. Those to tensors would keep replaced weights in memory.
        self._references = [
            item for d in self._dicts for item in (*d, *d.values()) if not isinstance(item, Tensor | dict)
        ]
        self._snapshot = _core.DictSnapshot(self._dicts)

    def is_current(self, model: Any) -> bool:
        return (
            model.config is self._config
            and self._snapshot.is_current()
            and [module_class.forward for module_class in self._classes] == self._forwards
        )


class FusedDecoder:
    """The state of an optimized base model. A copy starts without a plan."""

    def __init__(self, kv_format: str | None) -> None:
        self.kv_format = kv_format
        self._plan: _Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedDecoder, (self.kv_format,)

    def run(self, model: Any, inputs: dict[str, Any], kept_count: int) -> tuple[Tensor, Any] | None:
        """Returns the final hidden states of the last `kept_count` tokens (0 for all), and the cache.

        Returns `None`, with the cached tokens unchanged, if the call needs the model's own `forward`.
        """
        tokens, embeddings = inputs.get("input_ids"), inputs.get("inputs_embeds")
        if (tokens is None) == (embeddings is None):
            return None
        source: Any = tokens if embeddings is None else embeddings
        if type(source) not in PLAIN_TYPES or source.ndim != 2 + (tokens is None) or source.numel() == 0:
            return None
        plan = self._plan
        if plan is None or not plan.is_current(model):
            plan = self._plan = _Plan(model)
        description = plan.description
        if description is None:
            return None

        (batch, length), cache, use_cache = source.shape[:2], inputs.get("cache"), inputs.get("use_cache")
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if description.use_cache if use_cache is None else use_cache:
            cache = DynamicCache(config=model.config) if cache is None else cache
            if not self._convert_cache(cache, description.layer_count):
                return None
        elif cache is not None or (mask is None and positions is not None):  # the latter may pack documents
            return None
        layers: Any = () if cache is None else cache.layers
        past_length = layers[0].get_seq_length() if layers else 0
        if not (mask is None or (type(mask) is Tensor and mask.shape == (batch, past_length + length))):
            return None
        if not (positions is None or positions.shape in ((1, length), (batch, length))):
            return None
        x = model._modules["embed_tokens"](tokens) if embeddings is None else embeddings
        if x.dtype not in description.dtypes or x.shape[:-1] != (batch, length):
            return None

        cos, sin = plan.rotary_tables.get_tables(x, positions, past_length)
        if mask is not None:
            mask = None if mask.is_cpu and mask.all() else mask.to(x.device, torch.bool)
        layout = description.get_cache_layout(x)
        caches = [layer.reserve_slots(length, layout) for layer in layers]
        out = x.new_empty((batch, min(kept_count or length, length), x.shape[2]))
        byte_count = description.decoder.count_workspace_bytes(batch * length, x.element_size())
        workspace = x.new_empty(byte_count, dtype=torch.uint8)
        advise_huge_pages(workspace)
        apply_thread_count()
        description.decoder.run(out, workspace, x, cos, sin, mask, caches)
        for layer in layers:
            layer.commit_slots(length)
        return out, cache

    def _convert_cache(self, cache: Any, layer_count: int) -> bool:
        """Converts the layers of `cache`, and returns whether all of them append in place."""
        if type(cache) is not DynamicCache or cache.offloading:
            return False
        if len(cache.layers) != layer_count or not _IN_PLACE_CLASSES.issuperset(map(type, cache.layers)):
            for index in range(layer_count):
                convert_layer(cache, index, self.kv_format)
            return len(cache.layers) == layer_count and _IN_PLACE_CLASSES.issuperset(map(type, cache.layers))
        return True


def _run_fused(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], kept_count: int = 0
) -> tuple[Tensor, Any] | None:
    """Calls `FusedDecoder.run` of the base model `model`, if the call is plain inference."""
    decoder: FusedDecoder | None = model.__dict__.get(_ATTRIBUTE)
    if (
        decoder is None
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or is_dispatch_intercepted()
        or _global_forward_hooks
        or _global_forward_pre_hooks
        or len(args) > ("input_ids" not in kwargs)
    ):
        return None
    for name in kwargs.keys() - _INPUT_NAMES:
        value = kwargs[name]
        is_default = value is (name == "return_dict") and name.startswith(("return_dict", "output_"))
        if not (is_default or (value is None and name != "return_dict")):
            return None
    return decoder.run(model, {**kwargs, "input_ids": args[0]} if args else kwargs, kept_count)


def _make_output(output_class: Any, name: str, tensor: Tensor, cache: Any) -> Any:
    """Returns `output_class(**{name: tensor}, cache=cache)`, without that constructor's reflection."""
    output = output_class.__new__(output_class)
    fields = {name: tensor} if cache is None else {name: tensor, "cache": cache}
    for key, value in fields.items():
        OrderedDict.__setitem__(output, key, value)
    output.__dict__.update(fields)
    return output


@functools.cache
def _patch_base_model(model_class: Any, output_class: Any) -> None:
    original = model_class.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = None if torch.compiler.is_compiling() else _run_fused(self, args, kwargs)
        if result is None:
            return original(self, *args, **kwargs)
        return _make_output(output_class, "last_hidden_state", *result)

    model_class.forward = forward


@functools.cache
def _patch_language_model(model_class: Any, output_class: Any) -> None:
    """Only this `forward` knows `logits_to_keep`, which saves most of the last layer in prefill."""
    original = model_class.forward

    @functools.wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            inputs, base_model = dict(kwargs), self._modules["model"]
            kept_count = inputs.pop("logits_to_keep", 0)
            if type(kept_count) is int and kept_count >= 0 and not is_intercepted(base_model):
                result = _run_fused(base_model, args, inputs, kept_count)
                if result is not None:
                    return _make_output(
                        output_class, "logits", self._modules["lm_head"](result[0]), result[1]
                    )
        return original(self, *args, **kwargs)

    model_class.forward = forward


def _get_output_class(model: Any, dense_name: str, moe_name: str) -> Any:
    modeling_module = sys.modules[type(model).__module__]
    return getattr(modeling_outputs, moe_name if hasattr(modeling_module, moe_name) else dense_name)


def install_decoder(model: Any, kv_format: str | None) -> None:
    """Enables the fused decoder on the `PreTrainedModel` `model`, if it is of a supported family."""
    model_class: Any = type(model)
    if is_family_class(model, "Model") and has_expected_forward(model, model.config):
        _patch_base_model(
            model_class, _get_output_class(model, "BaseModelOutputWithPast", "MoeModelOutputWithPast")
        )
        setattr(model, _ATTRIBUTE, FusedDecoder(kv_format))
    elif is_family_class(model, "ForCausalLM") and has_expected_forward(model, model.config):
        output_class = _get_output_class(model, "CausalLMOutputWithPast", "MoeCausalLMOutputWithPast")
        _patch_language_model(model_class, output_class)
