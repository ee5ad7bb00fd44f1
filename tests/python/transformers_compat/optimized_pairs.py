"""Pairs of a stock model and a copy that `optimize_model` has switched."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import treadle
from transformers_compat.model_pairs import VOCABULARY_SIZE, WINDOW, build_model, perturb_parameters
from treadle.transformers import optimize_model
from treadle.transformers._decoder import FusedDecoder
from treadle.transformers._weights import find_quantized_weights

_COMMON_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FUSED_SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": WINDOW, "hidden_size": 36, "intermediate_size": 21},
    "ministral": {**_MIXED_WINDOWS, "hidden_act": "gelu_pytorch_tanh"},
    "qwen2": {**_MIXED_WINDOWS, "use_sliding_window": True},
    "qwen3": {"tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "mlp_only_layers": [0],
    },
    "gpt_oss": {**_MIXED_WINDOWS, "num_local_experts": 5, "num_experts_per_tok": 2},
}


def make_stock_model(name, **settings):
    config = AutoConfig.for_model(name, **{**_COMMON_SETTINGS, **FUSED_SETTINGS.get(name, {}), **settings})
    return perturb_parameters(build_model(AutoModelForCausalLM, config, "eager"))


@torch.no_grad()
def optimize_copy(stock, **formats):
    """Returns an optimized copy of `stock`, whose own weights become the values of the quantized ones."""
    model = optimize_model(copy.deepcopy(stock), **formats)
    for name, weight in find_quantized_weights(model).items():
        module = stock.get_submodule(name.rpartition(".")[0])
        value = treadle.dequantize_tensor(weight)
        stock.get_parameter(name).copy_(value.mT if getattr(module, "is_transposed", False) else value)
    return model


def make_optimized_pair(name, **formats):
    stock = make_stock_model(name)
    return stock, optimize_copy(stock, **formats)


def record_fused_calls(monkeypatch):
    """Returns a list that collects, for each call that reaches `FusedDecoder.run`, whether it was fused."""
    calls, original = [], FusedDecoder.run

    def run_and_record(*args):
        result = original(*args)
        calls.append(result is not None)
        return result

    monkeypatch.setattr(FusedDecoder, "run", run_and_record)
    return calls


def disable_fusion(model):
    """A hook on a layer selects the model's own forward."""
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model
