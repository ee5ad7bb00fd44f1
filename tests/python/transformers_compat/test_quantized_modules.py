"""Models with quantized weights: conversion, PEFT, casts, copies, compilation and Treadle's own layout."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, modeling_utils

import treadle
from transformers_compat.model_pairs import (
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    make_model_pair,
    make_token_inputs,
)
from transformers_compat.quantized_checkpoints import (
    assert_same_bits,
    load_dequantized,
    load_packed,
    write_checkpoint,
)
from treadle.transformers._modules import convert_experts, convert_linear, is_experts_module, is_linear_module
from treadle.transformers._weights import find_quantized_weights

FORMATS = ["mxfp4", "fp8", "int8"]
WIDTHS = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 32, "num_hidden_layers": 1}


@torch.no_grad()
def compute_logits(model):
    return model(**make_token_inputs()).logits


def convert_model(model, format):
    for module in model.modules():
        if is_experts_module(module):
            convert_experts(module, format, None)
        elif is_linear_module(module):
            convert_linear(module, format, None)
    return model


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directories = {name: tmp_path_factory.mktemp(name) for name in ("gpt_oss", "qwen3", "deepseek_v3")}
    for name, directory in directories.items():
        write_checkpoint(directory, name)
    return directories


def test_conversion_without_a_format_keeps_parameters():
    eager, _ = make_model_pair("gpt_oss", tie_word_embeddings=True)
    parameters, expected = eager.state_dict(keep_vars=True), compute_logits(eager)
    state = convert_model(eager, None).state_dict(keep_vars=True)
    assert list(state) == list(parameters) and all(state[name] is parameters[name] for name in state)
    assert_matches(compute_logits(eager), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_converted_model_matches_rounded_weights(format):
    eager, model = make_model_pair("gpt_oss", **WIDTHS)
    names = find_quantized_weights(convert_model(model, format))
    assert len(names) == 7 and not names.keys() & model.state_dict().keys()
    for name in names:
        weight = eager.get_parameter(name).data
        weight = weight.mT if weight.ndim == 3 else weight
        weight.copy_(treadle.dequantize_tensor(treadle.quantize_tensor(weight, format)))
    assert_matches(compute_logits(model), compute_logits(eager))


def test_failed_conversion_changes_nothing():
    experts = make_model_pair("gpt_oss", hidden_size=96)[0].model.layers[0].mlp.experts
    keys, original_class = list(experts.state_dict()), type(experts)
    with pytest.raises(ValueError, match="multiple of 32, but it is 40"):
        convert_experts(experts, "mxfp4", None)
    assert (list(experts.state_dict()), type(experts)) == (keys, original_class)
    with pytest.raises(TypeError, match="but is GptOssExperts"):
        convert_linear(experts, None, None)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_converted_model_loads_only_with_treadle(name, format, tmp_path, monkeypatch):
    _, model = make_model_pair(name, **WIDTHS, moe_intermediate_size=32, tie_word_embeddings=True)
    convert_model(model, format).save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="treadle")
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert torch.equal(compute_logits(loaded), compute_logits(model))

    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer.__wrapped__)
    with pytest.raises(RuntimeError, match="mismatched"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_published_checkpoint_with_further_quantization_round_trips(checkpoints, tmp_path):
    model = convert_model(load_packed(checkpoints["deepseek_v3"]), "int8")
    assert {weight.format for weight in find_quantized_weights(model).values()} == {"fp8", "int8"}
    model.save_pretrained(tmp_path)
    assert torch.equal(compute_logits(AutoModelForCausalLM.from_pretrained(tmp_path)), compute_logits(model))


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_casts_and_copies_keep_packed_weights(name, checkpoints, tmp_path):
    model = load_packed(checkpoints[name])
    torch.save(model, tmp_path / "model.pt")
    packed = {key: value for key, value in model.state_dict().items() if key.endswith(("_data", "_scales"))}
    expected = compute_logits(model)
    for duplicate in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(compute_logits(duplicate), expected)
        assert compute_logits(duplicate.to(torch.bfloat16)).dtype == torch.bfloat16
        assert duplicate.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
        assert_same_bits({key: duplicate.state_dict()[key] for key in packed}, packed)
        assert all(
            weight.device.type == "meta" for weight in find_quantized_weights(duplicate.to("meta")).values()
        )
    assert torch.equal(compute_logits(model), expected)


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3"])
def test_model_compiles_to_one_graph(name, checkpoints):
    model, inputs = load_packed(checkpoints[name]), {"input_ids": make_token_inputs()["input_ids"]}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    logits, gradients = compute_logits_and_gradients(compiled, inputs)
    actual = logits, {key.removeprefix("_orig_mod."): value for key, value in gradients.items()}
    assert_training_step_matches(actual, compute_logits_and_gradients(model, inputs))


def test_weight_attribute_reads_as_float_and_rejects_writes(checkpoints):
    layer, expected = (
        load(checkpoints["qwen3"]).model.layers[0].mlp.up_proj for load in (load_packed, load_dequantized)
    )
    assert torch.equal(layer.weight.double(), expected.weight.double())
    for write in (
        lambda: layer.weight.data.zero_(),
        lambda: torch.ones(128, 256, out=layer.weight.detach()),
        lambda: setattr(layer.weight, "data", expected.weight),
        lambda: setattr(layer, "weight", expected.weight.data),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    layer.weight = expected.weight
    assert list(layer.state_dict()) == ["weight"] and layer.get_weight() is expected.weight


def attach_lora(model, **options):
    torch.manual_seed(0)
    targets = r".*self_attn\.\w*proj\w*"
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=targets, init_lora_weights=False, **options)
    )


@pytest.mark.parametrize(("name", "use_dora"), [("gpt_oss", False), ("deepseek_v3", False), ("qwen3", True)])
def test_lora_trains_saves_and_loads(name, use_dora, checkpoints, tmp_path):
    model, expected = (
        attach_lora(load(checkpoints[name]), use_dora=use_dora) for load in (load_packed, load_dequantized)
    )
    model.train().activation_checkpointing_enable()
    inputs = {**make_token_inputs(), "use_cache": False}
    actual = compute_logits_and_gradients(model, inputs)
    assert actual[1] and all("lora_" in key for key in actual[1])
    assert_training_step_matches(actual, compute_logits_and_gradients(expected, inputs))

    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(load_packed(checkpoints[name]), tmp_path)
    assert_matches(compute_logits(loaded), actual[0])
    if not use_dora:  # transformers' own adapter loader skips DoRA's magnitudes
        assert_matches(compute_logits(load_packed(tmp_path)), actual[0])
    assert torch.equal(compute_logits(loaded.unload()), compute_logits(load_packed(checkpoints[name])))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_into_quantized_weights_is_rejected(safe_merge, checkpoints):
    model = attach_lora(load_packed(checkpoints["qwen3"]))
    expected = compute_logits(model)
    with pytest.raises(ValueError, match="To merge an adapter"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(compute_logits(model), expected)
    model.dequantize()
    assert_matches(compute_logits(model.merge_and_unload(safe_merge=safe_merge)), expected)


def test_merging_into_float_weights_saves_the_published_layout(checkpoints, tmp_path):
    model = attach_lora(load_packed(checkpoints["gpt_oss"]))
    expected = compute_logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_matches(compute_logits(load_dequantized(tmp_path)), expected)
