"""Switches a loaded model to Treadle."""

import inspect
import re
from collections import Counter
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import nn
from transformers import DynamicCache, PreTrainedModel

import treadle
from treadle._tensors import KERNEL_DTYPES, PLAIN_TYPES

from ._cache import KV_DTYPES, LAYER_CLASSES, CacheHook
from ._decoder import install_decoder
from ._models import NAME, validate_architecture
from ._modules import convert_experts, convert_linear, get_weight_names, is_experts_module

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_FORMATS = ("mxfp4", "fp8", "int8")
_ROUTER_NAME = re.compile(r"(^|\.)(\w*router\w*|gate|shared_expert_gate)(\.|$)")


class _Conversion(NamedTuple):
    module: Any
    format: str | None  # to quantize the module's float weights to
    is_quantized: bool  # after the conversion


def optimize_model(
    model: Model,
    *,
    expert_format: str | None = None,
    linear_format: str | None = None,
    kv_format: str | None = None,
    activation_format: str | None = None,
) -> Model:
    """Switches the attention, experts, linear layers and KV cache of `model` to Treadle, in place.

    Without a format, `state_dict()` is unchanged. A quantized weight is frozen. Routers, PEFT's adapters and
    tied weights stay in floating point. A later call keeps the quantized weights, and replaces `kv_format`
    and `activation_format`.

    Args:
        model: A `PreTrainedModel`, or a module that wraps one, such as a `PeftModel`.
        expert_format: `"mxfp4"`, `"fp8"` or `"int8"`, for the weights of mixture-of-experts layers.
        linear_format: The same, for linear layers. With `"mxfp4"`, an untied output layer gets `"int8"`.
        kv_format: `"int8"` or `"fp8"`, for the keys and values in a `DynamicCache`.
        activation_format: `"int8"` rounds the inputs of the layers whose weights are quantized.

    Returns:
        `model`.

    Raises:
        ValueError: The model is not supported, or a format is invalid or applies to none of its layers. The
            model is then unchanged.

    Example:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> config = LlamaConfig(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=8)
        >>> model = AutoModelForCausalLM.from_config(config)
        >>> model = treadle.transformers.optimize_model(model, linear_format="int8", kv_format="int8")
        >>> model.generate(torch.tensor([[3, 4]]), min_new_tokens=3, max_new_tokens=3).shape
        torch.Size([1, 5])
    """
    _validate_choice("expert_format", expert_format, _WEIGHT_FORMATS)
    _validate_choice("linear_format", linear_format, _WEIGHT_FORMATS)
    _validate_choice("kv_format", kv_format, tuple(KV_DTYPES))
    _validate_choice("activation_format", activation_format, ("int8",))
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    pretrained_models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not pretrained_models:
        raise TypeError(
            f"optimize_model: model must be or wrap a PreTrainedModel, but is {type(model).__name__}"
        )
    root = pretrained_models[0]
    treadle.transformers.register()
    validate_architecture(type(root))
    conversions = _plan_conversions(root, expert_format, linear_format)
    if activation_format is not None and not any(conversion.is_quantized for conversion in conversions):
        _reject(f"activation_format is {activation_format!r}, but the model would have no quantized weight")
    cache_users = [module for module in modules if _uses_cache(module)]
    if kv_format is not None and not (cache_users and _has_convertible_cache(root)):
        _reject(
            f"kv_format is {kv_format!r}, but {type(root).__name__} has no cache layer that it applies to"
        )

    root.set_attn_implementation(NAME)
    for module, format, is_quantized in conversions:
        convert = convert_experts if is_experts_module(module) else convert_linear
        convert(module, format, activation_format if is_quantized else None)
    for module in cache_users:
        _install_cache_hook(module, kv_format)
    for module in pretrained_models:
        install_decoder(module, kv_format)
    return model


def _reject(reason: str) -> NoReturn:
    raise ValueError(f"optimize_model: {reason}")


def _validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and not (isinstance(value, str) and value in choices):
        _reject(f"{name} must be None or one of {choices}, but is {value!r}")


def _plan_conversions(model: Any, expert_format: str | None, linear_format: str | None) -> list[_Conversion]:
    """Returns a conversion for each linear and experts module that Treadle's operators support."""
    formats = {"expert_format": expert_format, "linear_format": linear_format}
    use_counts = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    adapters = _find_adapter_modules(model)
    output_layer = model.get_output_embeddings()
    output_modules = set(output_layer.modules()) if isinstance(output_layer, nn.Module) else set()
    conversions, honoured_options = [], set()
    for path, module in model.named_modules():
        names = get_weight_names(module)
        quantized = getattr(module, "quantized_weights", {})
        # Another quantizer's weights, sharded ones and parametrized ones keep their own forward.
        floats = {name: module._parameters.get(name) for name in names if name not in quantized}
        if (
            not names
            or module in adapters
            or not all(type(weight) in PLAIN_TYPES for weight in floats.values())
        ):
            continue
        for name, weight in floats.items():
            if weight.dtype.is_floating_point and weight.dtype.itemsize > 4:
                _reject(f"{path}.{name} must be fp32, bf16 or fp16, but is {weight.dtype}")
        if any(weight.dtype not in KERNEL_DTYPES for weight in floats.values()):
            continue
        option = "expert_format" if is_experts_module(module) else "linear_format"
        format = formats[option]
        if _ROUTER_NAME.search(path) or any(use_counts[id(weight)] > 1 for weight in floats.values()):
            format = None
        elif format == "mxfp4" and module in output_modules:
            format = "int8"
        if format is not None:
            _validate_weights(f"{option} is {formats[option]!r}, but {path}", module, floats, format)
            honoured_options.add(option)
        conversions.append(_Conversion(module, format, bool(format or quantized)))
    for option, format in formats.items():
        if format is not None and option not in honoured_options:
            _reject(f"{option} is {format!r}, but {type(model).__name__} has no layer that it applies to")
    return conversions


def _validate_weights(message_prefix: str, module: Any, floats: dict[str, Any], format: str) -> None:
    for name, weight in getattr(module, "quantized_weights", {}).items():
        if weight.format != format:
            _reject(f"{message_prefix}.{name} is already quantized to {weight.format!r}")
    for name, weight in floats.items():
        width = weight.shape[-2 if getattr(module, "is_transposed", False) else -1]
        if format == "mxfp4" and width % 32 != 0:
            _reject(f"{message_prefix}.{name} has {width} input features, which is not a multiple of 32")
        if weight.is_meta:
            _reject(f"{message_prefix}.{name} is on the meta device")


def _find_adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Returns the trainable modules that PEFT has added."""
    containers = [
        module._modules.get(name)
        for module in model.modules()
        for name in getattr(module, "adapter_layer_names", ())
    ]
    return {module for container in containers if container is not None for module in container.modules()}


def _uses_cache(module: nn.Module) -> bool:
    if not isinstance(module.__dict__.get("layer_idx"), int):
        return False
    return not inspect.signature(module.forward).parameters.keys().isdisjoint(("cache", "layer_past"))


def _has_convertible_cache(model: Any) -> bool:
    if model.can_generate() and not model._supports_default_dynamic_cache():
        return False
    return any(type(layer) in LAYER_CLASSES for layer in DynamicCache(config=model.config).layers)


def _install_cache_hook(module: nn.Module, kv_format: str | None) -> None:
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, CacheHook):
            hook.kv_format = kv_format
            return
    module.register_forward_pre_hook(CacheHook(kv_format), with_kwargs=True)
