"""`from_pretrained` for a checkpoint whose quantized weights stay packed."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations.accelerate import get_device
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from treadle import QuantizedTensor

from . import _saving
from ._checkpoint_files import CheckpointFiles
from ._checkpoint_layout import METHODS, CheckpointLayout, LayoutParser
from ._models import NAME
from ._modules import convert_experts, convert_linear, is_experts_module
from ._weights import find_quantized_weights


def install() -> None:
    """Wraps the selection of a quantizer, and the function that reads the tensors."""
    get_stock_quantizer: Any = modeling_utils.get_hf_quantizer  # type: ignore[attr-defined]
    load_stock_model = PreTrainedModel._load_pretrained_model
    signature = inspect.signature(load_stock_model)
    _saving.install()

    @functools.wraps(get_stock_quantizer)
    def get_hf_quantizer(
        config: Any, quantization_config: Any, device_map: Any, *args: Any, **options: Any
    ) -> Any:
        settings = _get_packed_settings(config, quantization_config)
        if settings is None:
            return get_stock_quantizer(config, quantization_config, device_map, *args, **options)
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("treadle.transformers: distributed_config must be None for packed weights")
        config.quantization_config = StoredConfig(settings)
        if config.dtype is None:  # as in gpt-oss's config
            config.dtype = torch.bfloat16
        return PackedQuantizer(config.quantization_config), config, device_map

    @functools.wraps(load_stock_model)
    def load_pretrained_model(*args: Any, **options: Any) -> Any:
        arguments = signature.bind(*args, **options).arguments
        quantizer = arguments["load_config"].hf_quantizer
        if isinstance(quantizer, PackedQuantizer) and quantizer.files is not None:  # None for an adapter
            return quantizer.load_model(load_stock_model, arguments)
        return load_stock_model(*args, **options)

    modeling_utils.get_hf_quantizer = get_hf_quantizer  # type: ignore[attr-defined]
    PreTrainedModel._load_pretrained_model = staticmethod(load_pretrained_model)  # type: ignore[method-assign]


def _get_packed_settings(config: Any, requested: Any) -> dict[str, Any] | None:
    """Returns the checkpoint's quantization config if Treadle loads it, and `None` if transformers does."""
    text_config = config.get_text_config(decoder=True)
    stored = getattr(config, "quantization_config", None) or getattr(text_config, "quantization_config", None)
    if not stored:
        return None
    settings = dict(stored)
    method = settings.get("quant_method")
    if method == NAME:
        if requested is not None:
            raise ValueError(
                f'treadle.transformers: quantization_config must be None for quant_method="{NAME}", but is '
                f"{requested}"
            )
        return settings
    is_requested = NAME in (config._experts_implementation, text_config._experts_implementation)
    if not is_requested or method not in METHODS:
        return None
    overrides = {} if requested is None else dict(requested)
    is_dequantized = overrides.get("dequantize", settings.get("dequantize"))
    # The last three are fp8 variants: one scale per tensor, calibrated activations, quantized embeddings.
    if (
        is_dequantized
        or overrides.get("quant_method", method) != method
        or settings.get("weight_block_size", True) is None
        or settings.get("activation_scheme") == "static"
        or settings.get("modules_to_convert")
    ):
        return None
    return settings


class StoredConfig(QuantizationConfigMixin):
    """A checkpoint's quantization config, verbatim. transformers' classes drop unused keys."""

    def __init__(self, settings: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(settings))


class PackedQuantizer(HfQuantizer):
    """Reads the quantized weights itself, and leaves the other tensors to transformers."""

    is_trainable = is_qat_trainable = is_compileable = True  # Trainer reads the first two

    # Set only during from_pretrained.
    files: CheckpointFiles | None = None
    _layout: CheckpointLayout
    _loading_info: Any

    checkpoint_layout: CheckpointLayout | None = None  # that of a published format, for saving

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.files = CheckpointFiles(options["checkpoint_files"])

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """Gives the model its packed buffers on the meta device, from which a device map is computed."""
        if self.files is not None:
            settings = self.quantization_config.to_dict()
            self._layout = LayoutParser(model, self.files, settings, weight_conversions).parse_layout()
            for name, stored in self._layout.weights.items():
                module, attribute = _get_owner(model, name)
                (convert_experts if is_experts_module(module) else convert_linear)(module, None, None)
                module.set_quantized_weight(attribute, stored.placeholder)
                module._is_hf_initialized = True
                model.all_tied_weights_keys.pop(name, None)
        return weight_conversions

    def load_model(self, load_stock_model: Any, arguments: dict[str, Any]) -> Any:
        files, self.files = self.files, None
        assert files is not None
        model, load_config = arguments["model"], arguments["load_config"]
        device_map = load_config.device_map or {"": "cpu"}
        if "disk" in device_map.values():
            raise ValueError('treadle.transformers: device_map must not contain "disk" for packed weights')
        use_mmap = not load_config.disable_mmap

        slices = files.get_slices(use_mmap)
        for stored in self._layout.weights.values():
            for key in (*stored.data.keys, *stored.scales.keys):
                del slices[key]
        result = load_stock_model(**{**arguments, "state_dict": slices})
        self._loading_info = info = result[0]
        if info.mismatched_keys and not load_config.ignore_mismatched_sizes:
            name, actual, expected = min(info.mismatched_keys)
            raise ValueError(
                f"treadle.transformers: {name} must have shape {tuple(expected)}, but has {tuple(actual)}"
            )

        for name, stored in self._layout.weights.items():
            device, like = get_device(device_map, f"{name}_data", valid_torch_device=True), stored.placeholder
            data = stored.data.read_buffer(files, like.data, device, use_mmap)
            scales = stored.scales.read_buffer(files, like.scales, device, use_mmap)
            module, attribute = _get_owner(model, name)
            module.set_quantized_weight(
                attribute, QuantizedTensor(data, scales, like.format, like.block_shape)
            )
            info.missing_keys -= {f"{name}_data", f"{name}_scales"}
        return result

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        # transformers has by now removed tied and optional weights from the missing keys.
        missing = self._loading_info.missing_keys
        is_new_task = type(model).__name__ not in (model.config.architectures or ())
        if is_new_task and model.base_model is not model and model.get_output_embeddings() is None:
            missing = {name for name in missing if name.startswith(f"{model.base_model_prefix}.")}
        if missing:
            raise ValueError(
                f"treadle.transformers: the checkpoint has no tensor for {', '.join(sorted(missing))}"
            )
        if self.quantization_config.quant_method != NAME:
            self.checkpoint_layout = self._layout
        del self._layout, self._loading_info

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for name in list(find_quantized_weights(model)):
            module, attribute = _get_owner(model, name)
            module.compute_dtype = dtype
            setattr(module, attribute, nn.Parameter(getattr(module, attribute).dequantize()))
        return model


def _get_owner(model: nn.Module, name: str) -> tuple[Any, str]:
    prefix, _, attribute = name.rpartition(".")
    return model.get_submodule(prefix), attribute
