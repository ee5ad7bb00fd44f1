"""Describes the layers of a Llama-shaped model to the fused decoder, if they have the expected structure."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from treadle import QuantizedTensor, _core
from treadle._linear import encode_activation_format
from treadle._moe import ACTIVATIONS
from treadle._tensors import KERNEL_DTYPES, PLAIN_TYPES

from ._cache import CacheHook, Layout
from ._models import NAME
from ._modules import Experts, Linear, get_moe_arguments


def _get_shared_window(config: Any, _index: int) -> int | None:
    return config.sliding_window  # type: ignore[no-any-return]


def _get_layer_window(config: Any, index: int) -> int | None:
    _require(config.layer_types[index] in ("full_attention", "sliding_attention"))
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


# Maps each supported model type to the sliding window of a layer's mask.
FAMILIES: dict[str, Callable[[Any, int], int | None]] = {
    "llama": lambda *_: None,
    **dict.fromkeys(("mistral", "mixtral", "qwen3_moe"), _get_shared_window),
    **dict.fromkeys(("gpt_oss", "ministral", "qwen2", "qwen3", "smollm3"), _get_layer_window),
}
# The attributes of a module or its config that the fused decoder accounts for. A `forward` that reads any
# other has changed since the decoder was written.
_KNOWN_ATTRIBUTES = frozenset(
    """config training model lm_head vocab_size num_experts num_experts_per_tok router_aux_loss_coef
    embed_tokens rotary_emb layers norm layer_types has_sliding_layers num_hidden_layers sliding_window
    input_layernorm post_attention_layernorm self_attn mlp weight bias variance_epsilon
    q_proj k_proj v_proj o_proj q_norm k_norm head_dim layer_idx scaling sinks use_rope attention_dropout
    gate_proj up_proj down_proj act_fn experts gate router jitter_noise hidden_dim top_k
    norm_topk_prob""".split()  # noqa: SIM905
)
_ACTIVATION_BY_CLASS = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu"}
_STOCK_PACKAGES = ("transformers", "kernels", "treadle")  # if installed, kernels decorates attention classes
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class UnsupportedStructureError(Exception):
    """The fused decoder would not compute what the modules do."""


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedStructureError


def is_family_class(model: Any, suffix: str) -> bool:
    """Whether `model` is transformers' own class of a supported family, with a name that ends in `suffix`."""
    return _is_defined_for(model, model.config, suffix) and model.config.model_type in FAMILIES


def _is_defined_for(module: nn.Module, config: Any, suffix: str | tuple[str, ...]) -> bool:
    expected = f"transformers.models.{config.model_type}.modeling_{config.model_type}"
    return type(module).__module__ == expected and type(module).__name__.endswith(suffix)


def _is_stock_function(function: Any) -> bool:
    """Whether one of `_STOCK_PACKAGES` defines `function` and each function that it wraps."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return package in _STOCK_PACKAGES and (wrapped is None or _is_stock_function(wrapped))


def has_expected_forward(module: nn.Module, config: Any) -> bool:
    """Whether the class's `forward` and the functions it calls are unpatched, and read known attributes."""
    if not _is_stock_function(type(module).forward):
        return False
    forward = inspect.unwrap(type(module).forward)
    names = set(forward.__code__.co_names)
    attributes = {*vars(module), *module._modules, *module._parameters, *module._buffers, *vars(config)}
    called = [forward.__globals__.get(name) for name in names]
    return (names & attributes) - {"dtype"} <= _KNOWN_ATTRIBUTES and all(
        _is_stock_function(function) for function in called if inspect.isfunction(function)
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook or an instance's own `forward` would observe or change a call of `module`."""
    if "forward" in module.__dict__:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    # The hooks that collect hidden states stay installed, but are inactive unless those are requested.
    return any(not isinstance(hook, CacheHook) for hook in module._forward_pre_hooks.values()) or any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing"
        for hook in module._forward_hooks.values()
    )


class DecoderDescription:
    """The C++ decoder of a base model. Raises `UnsupportedStructureError` if there is none.

    The decoder borrows the parameters and buffers of the modules, so it is valid only until one changes.
    """

    def __init__(self, model: Any) -> None:
        config = self._config = model.config
        _require(config._attn_implementation == NAME and getattr(config, "is_causal", None) is None)
        _require(config.return_dict and not any(getattr(config, flag, False) for flag in _OUTPUT_FLAGS))
        _require(has_expected_forward(model, config) and 0 < len(model.layers) == config.num_hidden_layers)
        _require(_is_defined_for(model.rotary_emb, config, "RotaryEmbedding"))
        self.dtypes = set(KERNEL_DTYPES)  # of the hidden states that the weights accept
        self.use_cache = bool(config.use_cache)
        self._checked_classes: set[type] = set()
        self._storages: set[int] = set()
        self._head_shapes: set[tuple[int, int]] = set()
        self._device: torch.device | None = None
        final_norm = self._describe_norm(model.norm)
        layers = [self._describe_layer(layer, index) for index, layer in enumerate(model.layers)]
        _require(len(self._head_shapes) == 1)
        self.layer_count = len(layers)
        self._zero = torch.zeros(1, dtype=torch.int32, device=self._device)
        self.decoder = _core.Decoder(layers, final_norm, self._zero)

    def get_cache_layout(self, x: Tensor) -> Layout:
        ((heads, head_dim),) = self._head_shapes
        return x.shape[0], heads, head_dim, head_dim, x.dtype, x.device

    def _add_module(self, module: Any) -> None:
        _require(not is_intercepted(module))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                self._device = self._device or tensor.device
                _require(type(tensor) in PLAIN_TYPES and tensor.device == self._device and not tensor.is_meta)
                self._storages.add(tensor.untyped_storage().data_ptr())

    def _add_family_module(self, module: Any, *suffixes: str) -> None:
        _require(_is_defined_for(module, self._config, suffixes))
        if type(module) not in self._checked_classes:
            _require(has_expected_forward(module, self._config))
            self._checked_classes.add(type(module))
        self._add_module(module)

    def _borrow(self, tensor: Tensor | None) -> Tensor | None:
        """Returns `tensor`, which must be a view of a module's tensor: nothing keeps a copy alive."""
        _require(tensor is None or tensor.untyped_storage().data_ptr() in self._storages)
        return tensor

    def _describe_weight(self, weight: Any) -> SimpleNamespace:
        if isinstance(weight, QuantizedTensor):
            data, scales = self._borrow(weight.data), self._borrow(weight.scales)
            return SimpleNamespace(data=data, scales=scales, block_shape=weight.block_shape)
        self.dtypes &= {weight.dtype}
        return SimpleNamespace(data=self._borrow(weight), scales=None, block_shape=None)

    def _describe_projection(self, weight: Any, bias: Any, activation_format: str | None) -> SimpleNamespace:
        _require(weight.ndim == 2)
        return SimpleNamespace(
            weight=self._describe_weight(weight),
            bias=self._borrow(bias),
            activation_format=encode_activation_format("linear", activation_format),
        )

    def _describe_linears(self, *modules: Any) -> list[SimpleNamespace]:
        """Describes linear layers that share an input."""
        for module in modules:
            _require(type(module) is Linear and module.activation_format == modules[0].activation_format)
            self._add_module(module)
        return [self._describe_projection(m.get_weight(), m.bias, m.activation_format) for m in modules]

    def _describe_norm(self, module: Any) -> SimpleNamespace:
        self._add_family_module(module, "RMSNorm")
        if self._config.model_type != "gpt_oss":  # The others promote their output to the weight's dtype.
            self.dtypes &= {module.weight.dtype}
        return SimpleNamespace(weight=self._borrow(module.weight), epsilon=module.variance_epsilon)

    def _describe_layer(self, layer: Any, index: int) -> SimpleNamespace:
        self._add_family_module(layer, "DecoderLayer")
        self._add_family_module(layer.mlp, "MLP", "SparseMoeBlock")
        describe_mlp = self._describe_experts if hasattr(layer.mlp, "experts") else self._describe_mlp
        return SimpleNamespace(
            attention=self._describe_attention(layer, index),
            mlp_norm=self._describe_norm(layer.post_attention_layernorm),
            mlp=describe_mlp(layer.mlp),
        )

    def _describe_attention(self, layer: Any, index: int) -> SimpleNamespace:
        module = layer.self_attn
        self._add_family_module(module, "Attention")
        _require(module.layer_idx == index and module.config is self._config)
        _require(not (module.training and module.attention_dropout))
        q, k, v = self._describe_linears(module.q_proj, module.k_proj, module.v_proj)
        self._head_shapes.add((k.weight.data.shape[0] // module.head_dim, module.head_dim))
        names = inspect.unwrap(type(module).forward).__code__.co_names
        window = FAMILIES[self._config.model_type](self._config, index)
        return SimpleNamespace(
            input_norm=self._describe_norm(layer.input_layernorm),
            q=q,
            k=k,
            v=v,
            out=self._describe_linears(module.o_proj)[0],
            q_norm=self._describe_norm(module.q_norm) if "q_norm" in names else None,
            k_norm=self._describe_norm(module.k_norm) if "k_norm" in names else None,
            head_dim=module.head_dim,
            scale=module.scaling,
            sinks=self._borrow(module.sinks) if "sinks" in names else None,
            window_left=None if window is None else window - 1,
            uses_rotary="use_rope" not in names or bool(module.use_rope),
        )

    def _describe_mlp(self, module: Any) -> SimpleNamespace:
        activation_class = type(module.act_fn)
        _require(activation_class.__module__ in ("transformers.activations", nn.SiLU.__module__))
        _require(activation_class.__name__ in _ACTIVATION_BY_CLASS)
        self._add_module(module.act_fn)
        gate, up = self._describe_linears(module.gate_proj, module.up_proj)
        return SimpleNamespace(
            gate=gate,
            up=up,
            down=self._describe_linears(module.down_proj)[0],
            activation=ACTIVATIONS.index(_ACTIVATION_BY_CLASS[activation_class.__name__]),
        )

    def _describe_experts(self, module: Any) -> SimpleNamespace:
        router, experts = module.router if hasattr(module, "router") else module.gate, module.experts
        self._add_family_module(router, "TopKRouter")
        _require(isinstance(experts, Experts) and not experts._is_expert_parallel)
        _require(not (module.training and getattr(module, "jitter_noise", 0)))
        for submodule in experts.modules():
            self._add_module(submodule)
        arguments: Any = get_moe_arguments(experts)
        _require(arguments is not None)
        for name in ("gate_up", "down"):
            arguments[f"{name}_weight"] = self._describe_weight(arguments[f"{name}_weight"])
            self._borrow(arguments[f"{name}_bias"])
        arguments["activation"] = ACTIVATIONS.index(arguments["activation"])
        arguments["activation_format"] = encode_activation_format("apply_moe", arguments["activation_format"])
        return SimpleNamespace(
            router=self._describe_projection(router.weight, getattr(router, "bias", None), None),
            slot_count=router.top_k,
            normalizes_selected=bool(getattr(router, "norm_topk_prob", True)),
            **arguments,
        )
