"""`from_pretrained` and `save_pretrained` on checkpoints in the published quantized layouts."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from transformers_compat.model_pairs import (
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    compute_relative_error,
    make_token_inputs,
    record_calls,
    run_generate,
)
from transformers_compat.quantized_checkpoints import (
    FAMILIES,
    assert_same_bits,
    load_dequantized,
    load_packed,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from treadle.transformers._weights import find_quantized_weights

EXPERT = "model.layers.0.mlp.experts.10.up_proj.weight"
LINEAR = "model.layers.0.self_attn.q_proj.weight"
BLOCKS = "model.layers.0.mlp.experts.down_proj_blocks"
SCALES = "model.layers.0.mlp.experts.down_proj_scales"
NORM = "model.norm.weight"


def count_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_fp32_model_generates_and_trains_like_the_dequantized_one(name, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, name)
    model, expected = load_packed(tmp_path), load_dequantized(tmp_path)
    quantized_names = find_quantized_weights(model)
    assert quantized_names
    for weight_name in quantized_names:
        expected.get_parameter(weight_name).requires_grad_(False)
    dequantize_calls, moe_calls = (record_calls(monkeypatch, op) for op in ("dequantize_tensor", "apply_moe"))

    inputs = make_token_inputs()
    assert_training_step_matches(*(compute_logits_and_gradients(m, inputs) for m in (model, expected)))
    assert len(moe_calls) == (name != "qwen3")
    assert_matches(*(run_generate(m, inputs, step_count=2)[0] for m in (model, expected)))
    assert dequantize_calls == []


@pytest.mark.parametrize("name", FAMILIES)
def test_sharded_bf16_model_stays_packed_and_saves_the_same_bits(name, tmp_path):
    tensors = write_checkpoint(tmp_path, name, shard_count=3)
    model = load_packed(tmp_path, "auto")
    assert model.dtype == torch.bfloat16
    assert count_bytes(dict(model.named_parameters()) | dict(model.named_buffers())) < 1.1 * count_bytes(
        tensors
    )

    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    assert_same_bits(read_tensors(tmp_path / "saved"), tensors)
    assert (
        json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"] == FAMILIES[name][1]
    )

    # The median over tokens ignores those that rounding sends to another expert.
    with torch.no_grad():
        stock, exact = load_dequantized(tmp_path / "saved", torch.bfloat16), load_dequantized(tmp_path)
        actual, baseline, expected = (m(**make_token_inputs()).logits for m in (model, stock, exact))
    error, baseline_error = ((logits - expected).norm(dim=-1).median() for logits in (actual, baseline))
    assert error < 1.25 * baseline_error


def test_saving_keeps_trained_fp32_values(tmp_path):
    tensors = write_checkpoint(tmp_path, "gpt_oss")
    model = load_packed(tmp_path)
    model.model.norm.weight.data += 1e-4
    model.save_pretrained(tmp_path)
    assert_same_bits(read_tensors(tmp_path), tensors | {NORM: model.model.norm.weight.detach()})


def test_saving_honours_state_dict(tmp_path):
    tensors = write_checkpoint(tmp_path, "gpt_oss")
    model, replacement = load_packed(tmp_path, "auto"), {NORM: -tensors[NORM]}
    model.save_pretrained(tmp_path / "saved", state_dict=model.state_dict() | replacement)
    assert_same_bits(read_tensors(tmp_path / "saved"), tensors | replacement)
    with pytest.raises(ValueError, match=r"state_dict must contain .*_proj_data"):
        model.save_pretrained(tmp_path / "other", state_dict=replacement)


def test_partial_edge_blocks_have_their_own_scales(tmp_path):
    """DeepSeek-V3's 576 rows are 4.5 blocks, which transformers cannot dequantize."""
    tensors = write_checkpoint(tmp_path, "deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64)
    key = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    scales = tensors[f"{key}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)[:576]
    layer = load_packed(tmp_path).get_submodule(key.removesuffix(".weight"))
    assert_matches(layer(torch.eye(256)).T, tensors[key].float() * scales)


def test_fp4_experts_accept_only_exact_fp32_scales(tmp_path):
    tensors = write_checkpoint(tmp_path, "deepseek_v4")
    expected = load_packed(tmp_path)(**make_token_inputs()).logits
    tensors = {key: value.float() if key.endswith(".scale") else value for key, value in tensors.items()}
    write_tensors(tmp_path, tensors)
    assert compute_relative_error(load_packed(tmp_path)(**make_token_inputs()).logits, expected) < 1e-5
    tensors["layers.0.ffn.experts.2.w3.scale"] *= 1.5
    write_tensors(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"experts\.2\.w3\.scale .* powers of two"):
        load_packed(tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "modify", "message"),
    [
        ("gpt_oss", BLOCKS, None, f"no tensor {BLOCKS}"),
        ("gpt_oss", SCALES, None, f"no tensor {SCALES}"),
        ("gpt_oss", SCALES, lambda x: x[..., 1:], f"{SCALES} must have shape (4, 96, 4), but has (4, 96, 3)"),
        ("gpt_oss", BLOCKS, lambda x: x[1:], f"{BLOCKS} must have shape (4, 96, 4, 16)"),
        ("gpt_oss", NORM, None, f"no tensor for {NORM}"),
        ("gpt_oss", "lm_head.weight", None, "no tensor for lm_head.weight"),
        ("gpt_oss", NORM, lambda x: x[1:], f"{NORM} must have shape (96,), but has (95,)"),
        ("qwen3_moe", EXPERT, None, f"no tensor {EXPERT}"),
        ("qwen3_moe", EXPERT, torch.Tensor.bfloat16, f"{EXPERT} must have dtype F8_E4M3, but has BF16"),
        ("qwen3_moe", f"{EXPERT}_scale_inv", None, f"no tensor {EXPERT}_scale_inv"),
        ("qwen3_moe", f"{EXPERT}_scale_inv", torch.t, f"{EXPERT}_scale_inv must have shape (1, 2)"),
        ("qwen3", LINEAR, None, f"no tensor {LINEAR}"),
        ("qwen3", f"{LINEAR}_scale_inv", None, f"no tensor {LINEAR}_scale_inv"),
        ("qwen3", f"{LINEAR}_scale_inv", torch.Tensor.int, f"{LINEAR}_scale_inv must have dtype"),
        ("qwen3", NORM, lambda x: x.to(torch.float8_e4m3fn), f"{NORM} is quantized, but"),
    ],
)
def test_invalid_tensor_is_named(name, key, modify, message, tmp_path):
    tensors = write_checkpoint(tmp_path, name)
    tensor = tensors.pop(key)
    write_tensors(tmp_path, tensors | ({key: modify(tensor).contiguous()} if modify else {}))
    with pytest.raises(ValueError, match=re.escape(message)):
        load_packed(tmp_path)


def test_expert_count_and_width_are_validated(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe")
    with pytest.raises(ValueError, match=r"has model.layers.0.mlp.experts.10.down_proj.weight, but"):
        load_packed(tmp_path, num_local_experts=10)
    write_checkpoint(tmp_path, "qwen3_moe", moe_intermediate_size=192)
    with pytest.raises(ValueError, match=r"experts.0.gate_proj.weight holds 192 .* multiple of the 128 rows"):
        load_packed(tmp_path)
    write_checkpoint(tmp_path, "gpt_oss", intermediate_size=48)
    with pytest.raises(ValueError, match=f"{BLOCKS} has a width of 48"):
        load_packed(tmp_path)


@pytest.mark.parametrize("size", [0, 100, -1, None])
def test_truncated_or_missing_shard_is_named(size, tmp_path):
    write_checkpoint(tmp_path, "gpt_oss", shard_count=2)
    path = tmp_path / "model-00001-of-00002.safetensors"
    if size is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(FileNotFoundError if size is None else ValueError, match=path.name):
        load_packed(tmp_path, "auto")


def test_other_task_heads_load(tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe")
    expected = load_packed(tmp_path).model(**make_token_inputs()).last_hidden_state
    for auto_class in (AutoModel, AutoModelForSequenceClassification):
        model = auto_class.from_pretrained(tmp_path, dtype=torch.float32, experts_implementation="treadle")
        assert torch.equal(model.base_model(**make_token_inputs()).last_hidden_state, expected)


def test_device_map_is_honoured_or_rejected(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    expected = load_packed(tmp_path)(**make_token_inputs()).logits
    model = load_packed(tmp_path, device_map="auto", max_memory={"cpu": "1MB"}, disable_mmap=True)
    assert torch.equal(model(**make_token_inputs()).logits, expected)
    with pytest.raises(ValueError, match='device_map must not contain "disk"'):
        load_packed(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers uses its Triton kernels on a GPU")
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3"])
def test_transformers_loads_unless_packing_is_requested(name, tmp_path):
    write_checkpoint(tmp_path, name)
    expected = load_dequantized(tmp_path).state_dict()
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32),
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="treadle"),
        load_dequantized(tmp_path, experts_implementation="treadle"),
        load_packed(tmp_path).dequantize(),
    ):
        assert_same_bits(model.state_dict(), expected)
        assert not hasattr(model.config, "quantization_config")


MEMORY_SCRIPT = """
import re, sys
from pathlib import Path
import transformers, treadle.transformers

def get_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def load_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="treadle")

treadle.transformers.register()
for directory in map(Path, sys.argv[1:]):
    load_model(directory / "small")  # imports the model's modules
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline = get_status_bytes("VmRSS")
    model = load_model(directory)
    for parameter in model.parameters():  # makes mapped tensors resident
        parameter.detach().max()
    file_bytes = sum(path.stat().st_size for path in directory.glob("*.safetensors"))
    print((get_status_bytes("VmHWM") - baseline) / file_bytes)
    del model, parameter
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux's peak RSS counter")
def test_peak_memory_is_within_a_tenth_of_the_files(tmp_path):
    """One layer at the widths of gpt-oss-20b and of Qwen3-30B-A3B, with fewer experts: 200 MB each."""
    settings = {
        "gpt_oss": {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 16},
        "qwen3_moe": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 44},
    }
    for name in settings:
        write_checkpoint(tmp_path / name, name, **settings[name])
        write_checkpoint(tmp_path / name / "small", name)
    command = [sys.executable, "-c", MEMORY_SCRIPT, *(tmp_path / name for name in settings)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600)
    for name in settings:
        (tmp_path / name / "model.safetensors").unlink()
    assert child.returncode == 0, child.stderr
    ratios = [float(line) for line in child.stdout.split()]
    print(f"peak memory over file size: {ratios}")
    assert len(ratios) == 2 and all(0.9 < ratio <= 1.1 for ratio in ratios), ratios
