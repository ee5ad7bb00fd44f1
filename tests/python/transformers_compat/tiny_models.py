"""Tiny configurations of any architecture in transformers, and inputs for them."""

import inspect
import re

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers.models.auto import modeling_auto

from transformers_compat.model_pairs import WINDOW, make_token_inputs

# Later entries take precedence, since a class that generates covers more code.
AUTO_CLASSES = {
    **dict.fromkeys(modeling_auto.MODEL_MAPPING_NAMES, AutoModel),
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
    **dict.fromkeys(modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, AutoModelForSeq2SeqLM),
}

_LAYER_COUNT = 4
_VOCABULARY_SIZE = 128
# Maps a regular expression for a setting's name to its tiny value. The first match applies.
_SIZE_BY_PATTERN = {
    r".*vocab_size(_per_layer_input)?": _VOCABULARY_SIZE,
    r"(global_|swa_|index_|v_|swa_v_|attention_)?head_dim|d_kv|d_head|kv_channels|head_size": 16,
    r"(swa_)?qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"linear_(key|value)_head_dim|mamba_(d_head|head_?dim|d_state)": 8,
    r"upsample_groups|((text|out)_hidden|hidden|embedding|cross_attention_hidden|projection)_(size|dim)": 64,
    r"d_model|n_embd|(word_)?embed_(proj_)?dim|(emb_)?dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|lora_rank|mlp_dim).*|d_ff|n_inner|dff": 32,
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": _LAYER_COUNT,
    r"index(er)?_kv_heads|n(um)?_groups?|topk_group|mamba_n_groups": 1,
    r"first_k_dense_replace|attn_layer_offset": 1,
    r".*(key_value_heads|kv_heads)|index_n_heads|attn_layer_period": 2,
    r".*attention_heads|n_heads?|num_heads|linear_num_(key|value)_heads": 4,
    r"mamba_(n|num)_heads": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"index_topk|(mamba_)?chunk_size": 8,
    r"max_source_positions": 40,
    r"mamba_d_ssm|attention_hidden_size": 128,
}
# Sizes that some default configurations leave as None, although their models need them.
_REQUIRED_SIZE_PATTERN = (
    r"vocab_size|num_experts|top_k_experts|moe_intermediate_size|num_experts_per_tok|"
    r"head_dim|num_key_value_heads|n_routed_experts|index_(n_heads|kv_heads|head_dim)"
)
# Settings that are derived from others.
_DERIVED_SETTINGS = ("model_type", "per_layer_config", "out_features", "out_indices", "stage_names")
_ROTARY_SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
# Features that the default configurations disable, and settings that the tiny sizes require.
_OVERRIDES = {
    "falcon": {"alibi": True},
    "bamba": {"attn_layer_indices": [1]},
    "esm": {"pad_token_id": 0},
    "glm5_next_text": {"index_topk": 16},
    "mistral4": {"head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    **{
        f"{name}_text": _ROTARY_SECTIONS
        for name in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm_ocr", "glm_image")
    },
}


def make_tiny_config(name):
    return _shrink_config(AutoConfig.for_model(name))


def _shrink_config(config):
    settings = {key: value for key, value in config.to_dict().items() if key not in _DERIVED_SETTINGS}
    layer_count = getattr(config, "num_hidden_layers", None)
    is_hierarchical = any(isinstance(settings.get(key), list | tuple) for key in ("depths", "hidden_sizes"))
    for key, value in settings.items():
        if key in config.sub_configs and value is not None:
            settings[key] = _shrink_config(getattr(config, key))
        elif is_hierarchical:  # The sizes of a hierarchical model's stages depend on each other.
            continue
        elif isinstance(value, list | tuple) and len(value) == layer_count and layer_count != _LAYER_COUNT:
            settings[key] = _shorten_per_layer_list(value)
        elif (
            key.endswith(("token_id", "token_index")) and isinstance(value, int) and value >= _VOCABULARY_SIZE
        ):
            settings[key] = 2 if key.startswith(("pad", "bos", "eos", "decoder")) else _VOCABULARY_SIZE - 1
        elif key == "image_size" and isinstance(settings.get("patch_size"), int):
            settings[key] = (
                4 * settings["patch_size"] if isinstance(value, int) else [4 * settings["patch_size"]] * 2
            )
        elif type(value) is int or (value is None and re.fullmatch(_REQUIRED_SIZE_PATTERN, key)):
            settings[key] = next(
                (size for pattern, size in _SIZE_BY_PATTERN.items() if re.fullmatch(pattern, key)), value
            )
    for key in [key for key in settings if key.endswith("key_value_heads")]:
        heads_key = key.replace("key_value", "attention")
        if getattr(config, key) == getattr(config, heads_key, 0):  # Some models do not support GQA.
            settings[key] = settings.get(heads_key, 4)
    if "kv_lora_rank" in settings:  # Latent attention has no GQA, and derives its head sizes.
        settings.update(num_key_value_heads=4, head_dim=8, qk_head_dim=16)
    return type(config)(**{**settings, **_OVERRIDES.get(config.model_type, {})})


def _shorten_per_layer_list(per_layer):
    """Returns `_LAYER_COUNT` settings that cycle through the distinct values of `per_layer`."""
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds * _LAYER_COUNT)[:_LAYER_COUNT]


def make_model_inputs(model, padding):
    """Returns inputs in the main modality of `model`, and in any other that it requires."""
    parameters = inspect.signature(model.forward).parameters
    required_names = {
        model.main_input_name,
        *(name for name, p in parameters.items() if p.default is p.empty),
    }
    if hasattr(model, "get_text_features"):
        required_names |= {"input_ids", "pixel_values"}
    if model.config.is_encoder_decoder:
        required_names.add("decoder_input_ids")
    torch.manual_seed(3)
    inputs = {}
    for name, make_inputs in _INPUT_FACTORIES.items():
        if name in required_names and name in parameters:
            inputs |= make_inputs(model.config, padding)
    return inputs


def _make_pixels(config, *frames):
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    return torch.randn(3, *frames, 3, *((size, size) if isinstance(size, int) else size))


def _make_image_inputs(config, _):
    return {
        "pixel_values": _make_pixels(config, *([config.num_frames] if hasattr(config, "num_frames") else []))
    }


def _make_patch_inputs(config, _):
    """Returns the concatenated patches of two images of different sizes."""
    width = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return {"hidden_states": torch.randn(40, width), "grid_thw": torch.tensor([[1, 4, 4], [1, 4, 6]])}


def _make_waveform_inputs(config, _):
    if hasattr(config, "sampling_rate"):  # An audio codec.
        return {"input_values": torch.randn(1, getattr(config, "audio_channels", 1), 9600)}
    sample_mask = make_token_inputs("right")["attention_mask"].repeat_interleave(320, dim=1)
    return {"input_values": torch.randn(sample_mask.shape), "attention_mask": sample_mask}


def _make_spectrogram_inputs(config, _):
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):  # Whisper's layout.
        return {"input_features": torch.randn(3, config.num_mel_bins, 2 * config.max_source_positions)}
    config = getattr(config, "encoder_config", config)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    width = next((getattr(config, name) for name in names if hasattr(config, name)), 80)
    return {"input_features": torch.randn(3, 80, width)}


_INPUT_FACTORIES = {
    "input_ids": lambda _, padding: make_token_inputs(padding),
    "decoder_input_ids": lambda *_: {"decoder_input_ids": make_token_inputs(length=9)["input_ids"]},
    "pixel_values": _make_image_inputs,
    "grid_thw": _make_patch_inputs,
    "input_values": _make_waveform_inputs,
    "input_features": _make_spectrogram_inputs,
}
