"""Which experts modules call the fused `treadle.apply_moe`, and that each computes the model's own gate."""

import importlib
import types

import peft
import pytest
import torch

import treadle
from transformers_compat.model_pairs import (
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    make_model_pair,
    make_token_inputs,
    record_calls,
)
from treadle.transformers._modules import convert_experts, get_moe_arguments

INDICES = torch.tensor([[0, 3], [4, 1], [4, 4], [3, 1], [1, 0]])  # 4 is on another rank


def make_experts(model_type, class_name, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 64, "num_experts": 4}
    defaults = {"num_local_experts": 4, "hidden_act": "silu", "swiglu_limit": 2.0, "swiglu_alpha": 1.3}
    config = types.SimpleNamespace(**sizes, **{**defaults, **settings}, _experts_implementation="treadle")
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    experts = getattr(module, class_name)(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return experts


def assert_matches_eager(experts, eager, parameter_names=()):
    rows, weights = torch.randn(5, 32, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    results = []
    for module, module.config._experts_implementation in ((eager, "eager"), (experts, "treadle")):
        if module.config._experts_implementation == "eager":  # gpt-oss's rejects another rank's slots
            out = module(rows, INDICES % 4, weights * (INDICES < 4))
        else:
            out = module(rows, INDICES, weights)
        inputs = rows, weights, *map(module.get_parameter, parameter_names)
        results.append((out, *torch.autograd.grad(out.square().sum(), inputs)))
    for expected, actual in zip(*results, strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize(
    ("model_type", "class_name", "hidden_act", "expected"),
    [
        ("qwen3_moe", "Qwen3MoeExperts", "silu", ("swiglu", None, None, False)),
        ("qwen3_moe", "Qwen3MoeExperts", "gelu_pytorch_tanh", ("geglu", None, None, False)),
        ("gpt_oss", "GptOssExperts", "silu", ("swiglu_oai", 2.0, 1.3, True)),
        ("deepseek_v4", "DeepseekV4Experts", "silu", ("swiglu", 2.0, None, False)),
        ("minimax_m3_vl", "MiniMaxM3VLExperts", "silu", ("swiglu_oai", 2.0, 1.3, False)),
        ("qwen3_moe", "Qwen3MoeExperts", "gelu", None),
        ("qwen3_moe", "Qwen3MoeExperts", "gelu_10", None),
        ("qwen3_moe", "Qwen3MoeExperts", "prelu", None),
    ],
)
def test_gate_is_identified(model_type, class_name, hidden_act, expected, monkeypatch):
    experts = make_experts(model_type, class_name, hidden_act=hidden_act)
    arguments = get_moe_arguments(experts)
    assert expected == (
        arguments and tuple(map(arguments.get, ("activation", "limit", "alpha", "interleaved")))
    )
    calls = record_calls(monkeypatch, "apply_moe")
    assert_matches_eager(experts, experts, dict(experts.named_parameters()))
    assert len(calls) == (expected is not None)


def test_modified_gate_is_identified_again(monkeypatch):
    experts = make_experts("deepseek_v4", "DeepseekV4Experts")
    assert get_moe_arguments(experts)["limit"] == 2
    experts.limit = 3
    assert get_moe_arguments(experts)["limit"] == 3

    def clamp_after_activation(self, rows):
        gate, up = rows.chunk(2, dim=-1)
        return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)

    experts._apply_gate = types.MethodType(clamp_after_activation, experts)
    assert get_moe_arguments(experts) is None
    del experts._apply_gate
    monkeypatch.setattr(type(experts), "_apply_gate", clamp_after_activation)
    assert get_moe_arguments(experts) is None


def test_gate_that_reads_other_state_is_not_fused(monkeypatch):
    def apply_scaled_gate(self, rows):
        gate, up = rows.chunk(2, dim=-1)
        return self.act_fn(gate) * up * getattr(self, "scale", 1.0)

    experts = make_experts("qwen3_moe", "Qwen3MoeExperts")
    monkeypatch.setattr(type(experts), "_apply_gate", apply_scaled_gate)
    experts.scale = 2.0
    assert get_moe_arguments(experts) is None


@pytest.mark.parametrize("format", ["mxfp4", "int8"])
def test_quantized_experts_with_another_gate_match_eager(format):
    experts, eager = (make_experts("qwen3_moe", "Qwen3MoeExperts", hidden_act="relu") for _ in range(2))
    convert_experts(experts, format, None)
    for name in ("gate_up_proj", "down_proj"):
        getattr(eager, name).data = treadle.dequantize_tensor(experts.get_weight(name))
    assert_matches_eager(experts, eager)


@pytest.mark.parametrize(("hidden_act", "operator"), [("silu", "apply_moe"), ("relu", "linear")])
def test_activation_format_reaches_the_operator(hidden_act, operator, monkeypatch):
    experts = make_experts("qwen3_moe", "Qwen3MoeExperts", hidden_act=hidden_act)
    convert_experts(experts, "int8", "int8")
    calls = record_calls(monkeypatch, operator)
    experts(torch.randn(5, 32), INDICES, torch.rand(5, 2))
    assert {call["activation_format"] for call in calls} == {"int8"}


@torch.no_grad()
def test_compiled_code_is_shared_only_between_equal_gates():
    def apply_experts(experts, rows, weights):
        return experts(rows, INDICES, weights)

    compiled = torch.compile(apply_experts, fullgraph=True, backend="eager")
    inputs = torch.randn(5, 32), torch.rand(5, 2)
    for settings in ({}, {"swiglu_limit": 1.0}, {"swiglu_limit": 3.0}, {"hidden_act": "gelu_pytorch_tanh"}):
        experts = make_experts("deepseek_v4", "DeepseekV4Experts", **settings)
        assert torch.equal(compiled(experts, *inputs), apply_experts(experts, *inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(make_experts("deepseek_v4", "DeepseekV4Experts"), *inputs)
    experts.limit = 0.5
    assert torch.equal(compiled(experts, *inputs), apply_experts(experts, *inputs))


def test_lora_on_float_expert_parameters_matches_eager():
    eager, model = make_model_pair("qwen3_moe")
    convert_experts(model.model.layers[0].mlp.experts, None, None)
    results = []
    for variant in (model, eager):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
        )
        results.append(
            compute_logits_and_gradients(peft.get_peft_model(variant, config), make_token_inputs())
        )
    assert_training_step_matches(*results)
