"""Writes a `RandomModel` as a GGUF file, with the tensor names and layouts of llama.cpp's converter."""

import zlib
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from bench.models.weights import RandomModel
from bench.peers.ggml_weights import convert_projections, convert_to_bytes
from bench.peers.worker import get_cache_directory

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
#: GGUF's names of the modules of both architectures. They differ in `post_attention_layernorm`.
MODULE_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def add_hyperparameters(writer: gguf.GGUFWriter, model: RandomModel) -> None:
    config, rope = model.config, model.config.rope_parameters
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if model.experts:
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def add_tensor(writer: gguf.GGUFWriter, name: str, tensor: Tensor, type_name: str) -> None:
    ggml_type = GGMLQuantizationType[type_name]
    if type_name in FLOAT_DTYPES:
        data = convert_to_bytes(tensor.to(FLOAT_DTYPES[type_name]))
    else:
        data = gguf.quantize(tensor.float().numpy(), ggml_type)
    writer.add_tensor(name, data, raw_dtype=ggml_type)


def add_weights(writer: gguf.GGUFWriter, model: RandomModel, matrix_type: str) -> None:
    names = MODULE_NAMES | {
        "post_attention_layernorm": "post_attention_norm" if model.experts else "ffn_norm"
    }
    for name, tensor in model.dense_weights.items():
        if not model.experts and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent pairs in a Llama, where transformers rotates halves.
            tensor = tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        type_name = matrix_type if tensor.ndim == 2 and "router" not in name else "F32"
        for module_name, gguf_name in names.items():
            name = name.replace(module_name, gguf_name)
        add_tensor(writer, name, tensor, type_name)
    for layer, experts in enumerate(model.experts):
        for name, projection in zip(("gate", "up", "down"), convert_projections(experts), strict=True):
            weights = projection.stack_weights(experts.shape.expert_count)
            writer.add_tensor(
                f"blk.{layer}.ffn_{name}_exps.weight", weights, raw_dtype=GGMLQuantizationType.MXFP4
            )
            writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.bias", projection.bias)


def compute_checksum(model: RandomModel) -> int:
    """Returns a checksum of the configuration and the weights, which identifies a cached file."""
    checksum = zlib.crc32(model.config.to_json_string().encode())
    arrays = [convert_to_bytes(tensor) for tensor in model.dense_weights.values()]
    arrays += [
        projection.first_weight for experts in model.experts for projection in convert_projections(experts)
    ]
    for array in arrays:
        checksum = zlib.crc32(array, checksum)
    return checksum


def export_model(model: RandomModel, matrix_type: str) -> Path:
    """Returns the path of the cached file, whose dense matrices have the GGUF type `matrix_type`."""
    path = (
        get_cache_directory()
        / "gguf"
        / f"{model.shape.name}-{matrix_type}-{compute_checksum(model):08x}.gguf"
    )
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        writer = gguf.GGUFWriter(path.with_suffix(".partial"), "gpt-oss" if model.experts else "llama")
        add_hyperparameters(writer, model)
        add_weights(writer, model, matrix_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        path.with_suffix(".partial").rename(path)
    return path
