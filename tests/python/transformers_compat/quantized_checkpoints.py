"""Writes random checkpoints in the published MXFP4 and block-fp8 layouts, without using Treadle."""

import json
import math
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.core_model_loading import revert_weight_conversion

from transformers_compat.model_pairs import VOCABULARY_SIZE

_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_ROUTED = {**_EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 32}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_UE8M0 = {**_FP8, "scale_fmt": "ue8m0"}
_MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}

# By model type: the settings, the quantization config and the stored dtype of the scales.
FAMILIES = {
    "gpt_oss": (
        {"hidden_size": 96, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
        _MXFP4,
        torch.uint8,
    ),
    "qwen3": ({"head_dim": 64, "tie_word_embeddings": True}, _FP8, torch.bfloat16),
    "qwen3_moe": ({**_EXPERTS, "head_dim": 64, "num_experts": 11}, _FP8, torch.float32),
    "glm4_moe": ({**_ROUTED, "head_dim": 64, "attention_bias": True}, _UE8M0, torch.uint8),
    "deepseek_v3": ({**_ROUTED, **_LATENT, "v_head_dim": 32}, _FP8, torch.float32),
    "deepseek_v32": ({**_ROUTED, **_LATENT, **_INDEXER, "v_head_dim": 32}, _UE8M0, torch.float32),
    "deepseek_v4": (
        {
            **_EXPERTS,
            **_INDEXER,
            "n_routed_experts": 4,
            "num_key_value_heads": 1,
            "head_dim": 128,
            "q_lora_rank": 128,
            "o_groups": 2,
            "o_lora_rank": 128,
            "swiglu_limit": 0.5,
            "layer_types": ["compressed_sparse_attention"],
            "mlp_layer_types": ["moe"],
        },
        {**_UE8M0, "expert_dtype": "fp4"},
        torch.float8_e8m0fnu,
    ),
}
_FP8_KEY = re.compile(r"(?<!weights)(_proj(_with_mqa)?|\.w[123k]|\.w[qo]_[ab]|attn\.wkv)\.weight$")


def make_codes(shape):
    words = torch.empty(math.prod(shape) // 8, dtype=torch.int64).random_(-(2**63), None)
    return words.view(torch.uint8).view(shape)


def make_scales(shape, exponent, dtype, is_power_of_two):
    """Returns scales that vary by a factor of 4 or more, of about `2 ** exponent`."""
    scales = (torch.randint(-1, 2, shape) + exponent + (0 if is_power_of_two else torch.rand(shape))).exp2()
    return scales.to(torch.float8_e8m0fnu).view(dtype) if dtype.itemsize == 1 else scales.to(dtype)


def make_quantized_tensors(name, key, shape):
    """Returns the tensors that replace the float tensor `key` in a checkpoint of `name`, if any."""
    _, quantization, scale_dtype = FAMILIES[name]
    if name == "gpt_oss":
        if not key.endswith(("gate_up_proj", "down_proj")):
            return None
        blocks = shape[0], shape[2], shape[1] // 32
        scales = make_scales(blocks, -6, scale_dtype, True)
        return {f"{key}_blocks": make_codes((*blocks, 16)), f"{key}_scales": scales}
    if not _FP8_KEY.search(key):
        return None
    rows, columns = shape
    scales_key = key.removesuffix("weight") + ("scale" if name == "deepseek_v4" else "weight_scale_inv")
    if name == "deepseek_v4" and ".experts." in key:
        scales = make_scales((rows, columns // 32), -6, scale_dtype, True)
        return {key: make_codes((rows, columns // 2)).view(torch.int8), scales_key: scales}
    blocks = -(-rows // 128), -(-columns // 128)
    scales = make_scales(blocks, -4, scale_dtype, "scale_fmt" in quantization)
    return {key: (make_codes(shape) & 0xBF).view(torch.float8_e4m3fn), scales_key: scales}  # below 2


def write_checkpoint(directory, name, shard_count=1, **settings):
    """Writes a checkpoint of the family `name`, and returns its tensors. `settings` override its config."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **{**_COMMON, **FAMILIES[name][0], **settings})
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    state = model.state_dict()
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    tensors = {}
    for key, meta in revert_weight_conversion(model, state).items():
        key = key.removeprefix("model.") if name == "deepseek_v4" else key
        tensors |= make_quantized_tensors(name, key, meta.shape) or {
            key: (0.1 * torch.randn(meta.shape) + key.endswith("norm.weight")).bfloat16()
        }
    config.dtype = None if name == "gpt_oss" else torch.bfloat16
    config.architectures = [type(model).__name__]
    config.quantization_config = FAMILIES[name][1]
    config.save_pretrained(directory)
    write_tensors(directory, tensors, shard_count)
    return tensors


def write_tensors(directory, tensors, shard_count=1):
    """Assigns tensors to shards in turn, so that a weight and its scales are in different files."""
    if shard_count == 1:
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for shard in range(shard_count):
        file_name = f"model-{shard + 1:05}-of-{shard_count:05}.safetensors"
        keys = list(tensors)[shard::shard_count]
        save_file({key: tensors[key] for key in keys}, directory / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(keys, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


def read_tensors(directory):
    return {key: value for path in directory.glob("*.safetensors") for key, value in load_file(path).items()}


def assert_same_bits(actual, expected):
    assert sorted(actual) == sorted(expected)
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(actual[key].view(torch.uint8), tensor.view(torch.uint8)), key


def load_packed(directory, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(
        directory, dtype=dtype, experts_implementation="treadle", **options
    )


def load_dequantized(directory, dtype=torch.float32, experts_implementation="eager"):
    """Loads a checkpoint with transformers' own dequantization."""
    is_mxfp4 = AutoConfig.from_pretrained(directory).model_type == "gpt_oss"
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=dtype,
        experts_implementation=experts_implementation,
        quantization_config=(Mxfp4Config if is_mxfp4 else FineGrainedFP8Config)(dequantize=True),
        output_loading_info=True,
    )
    assert not any(loading_info.values()), loading_info
    return model
