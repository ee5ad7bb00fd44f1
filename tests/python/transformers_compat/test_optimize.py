"""`optimize_model` against stock transformers."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from transformers_compat.model_pairs import (
    assert_matches,
    assert_training_step_matches,
    compute_logits_and_gradients,
    compute_relative_error,
    make_model_pair,
    make_token_inputs,
    run_generate,
)
from transformers_compat.optimized_pairs import (
    FUSED_SETTINGS,
    disable_fusion,
    make_optimized_pair,
    make_stock_model,
    optimize_copy,
    record_fused_calls,
)
from treadle.transformers import optimize_model
from treadle.transformers._weights import find_quantized_weights

TOKENS = make_token_inputs()["input_ids"]


@torch.no_grad()
def assert_same_logits(model, stock, **inputs):
    assert_matches(model(TOKENS, **inputs).logits, stock(TOKENS, **inputs).logits)


def assert_same_generation(model, stock, padding="left"):
    actual, expected = [run_generate(m, make_token_inputs(padding), 4) for m in (model, stock)]
    assert torch.equal(actual[1], expected[1])
    assert_matches(actual[0], expected[0])


@pytest.mark.parametrize("name", FUSED_SETTINGS)
def test_fused_families_generate_like_stock(name, monkeypatch):
    stock, model = make_optimized_pair(name)
    calls = record_fused_calls(monkeypatch)
    assert_same_generation(model, stock)
    assert_same_logits(model, stock, use_cache=False)
    assert_same_logits(model, stock, logits_to_keep=3)
    with torch.no_grad():
        x = torch.randn(2, 7, stock.config.hidden_size)
        actual, expected = [m.model(inputs_embeds=x) for m in (model, stock)]
    assert type(actual) is type(expected)
    assert_matches(actual.last_hidden_state, expected.last_hidden_state)
    assert calls == [True] * 7


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "bloom"])
def test_other_families_generate_like_stock(name):
    stock, _ = make_model_pair(name)
    assert_same_generation(optimize_copy(stock), stock)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_is_as_accurate_as_stock(dtype):
    stock = make_stock_model("qwen3").to(dtype)
    expected = copy.deepcopy(stock).float()(TOKENS).logits
    errors = [compute_relative_error(m(TOKENS).logits, expected) for m in (optimize_copy(stock), stock)]
    assert errors[0] <= errors[1]


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("llama", {"linear_format": "mxfp4"}),
        ("qwen3_moe", {"linear_format": "fp8", "expert_format": "int8"}),
        ("gpt_oss", {"expert_format": "mxfp4"}),
    ],
)
def test_quantized_weights_match_their_dequantized_values(name, formats, monkeypatch):
    stock, model = make_optimized_pair(name, **formats)
    calls = record_fused_calls(monkeypatch)
    assert_same_generation(model, stock)
    assert calls == [True] * 4
    assert_same_logits(disable_fusion(model), stock)


@torch.no_grad()
def test_activation_format_applies_in_both_paths():
    stock, model = make_optimized_pair("gpt_oss", expert_format="mxfp4", activation_format="int8")
    fused = model(TOKENS).logits
    # The median, because the rounding changes the experts of a few tokens.
    assert 1e-4 < (fused - stock(TOKENS).logits).abs().median() / fused.abs().median() < 0.05
    assert compute_relative_error(fused, disable_fusion(model)(TOKENS).logits) < 1e-3
    assert model.lm_head.activation_format is None


def test_routers_and_tied_weights_stay_in_floating_point():
    tied = make_optimized_pair("qwen3", linear_format="int8")[1]
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    stock = make_stock_model(
        "qwen2_moe", num_experts=4, moe_intermediate_size=32, shared_expert_intermediate_size=32
    )
    formats = {
        k: v.format for k, v in find_quantized_weights(optimize_model(stock, linear_format="mxfp4")).items()
    }
    assert formats.pop("lm_head.weight") == "int8"
    assert set(formats.values()) == {"mxfp4"}
    assert all(name.endswith("_proj.weight") for name in formats)
    assert len(formats) == 2 * 7


def test_state_dict_is_unchanged_and_a_second_call_is_harmless():
    stock, model = make_optimized_pair("gpt_oss")
    assert optimize_model(model) is model
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert len(model.model.layers[0].self_attn._forward_pre_hooks) == 1
    assert_same_logits(model, stock)


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ({"linear_format": "int4"}, "linear_format must be None or one of .* but is 'int4'"),
        ({"kv_format": "mxfp4"}, "kv_format must be"),
        ({"linear_format": "int8", "activation_format": "fp8"}, "activation_format must be"),
        ({"activation_format": "int8"}, "no quantized weight"),
        (
            {"linear_format": "int8", "expert_format": "int8"},
            "expert_format is 'int8', but Llama.* has no layer",
        ),
        ({"linear_format": "mxfp4"}, "layers.0.mlp.down_proj.weight has 40 input features"),
    ],
)
def test_bad_arguments_leave_the_model_unchanged(formats, message):
    model = make_stock_model("llama", intermediate_size=40)
    with pytest.raises(ValueError, match=message):
        optimize_model(model, **formats)
    assert model.config._attn_implementation == "eager"
    assert all(type(module).__module__.partition(".")[0] != "treadle" for module in model.modules())


def test_rejects_unsupported_models():
    with pytest.raises(TypeError, match="must be or wrap a PreTrainedModel, but is Linear"):
        optimize_model(torch.nn.Linear(1, 1))
    mpt = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("mpt", d_model=8, n_heads=2, n_layers=1, vocab_size=8)
    )
    with pytest.raises(ValueError, match="computes attention itself"):
        optimize_model(mpt)
    with pytest.raises(ValueError, match=r"but is torch\.float64"):
        optimize_model(make_stock_model("llama").double())
    with pytest.raises(ValueError, match="already quantized to 'int8'"):
        optimize_model(make_optimized_pair("llama", linear_format="int8")[1], linear_format="fp8")


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_training_matches_stock(name):
    stock, model = make_optimized_pair(name)
    actual, expected = [
        compute_logits_and_gradients(m.train(), {"input_ids": TOKENS}) for m in (model, stock)
    ]
    assert_training_step_matches(actual, expected)


def get_layer(model):
    return model.model.layers[1]


def scale_weights(model):
    return {name: 1.1 * value for name, value in model.state_dict().items()}


# Each change, and whether the model is still fused after it.
CHANGES = {
    "write": (lambda m: m.load_state_dict(scale_weights(m)), True),
    "assign": (lambda m: m.load_state_dict(scale_weights(m), assign=True), True),
    "data": (
        lambda m: setattr(get_layer(m).mlp.experts.down_proj, "data", 2 * get_layer(m).mlp.experts.down_proj),
        True,
    ),
    "to": (lambda m: m.bfloat16().float(), True),
    "scalar": (lambda m: setattr(get_layer(m).self_attn, "scaling", 1.0), True),
    "config": (lambda m: setattr(m.config, "sliding_window", 3), True),
    "hidden states": (lambda m: m(TOKENS, output_hidden_states=True), True),
    "hook": (lambda m: get_layer(m).self_attn.v_proj.register_forward_hook(lambda _, __, y: 2 * y), False),
    "pre-hook": (lambda m: get_layer(m).register_forward_pre_hook(lambda _, args: (2 * args[0],)), False),
    "forward": (lambda m: setattr(m.model.norm, "forward", torch.tanh), False),
    "module": (lambda m: setattr(get_layer(m), "input_layernorm", torch.nn.Identity()), False),
    "eager": (lambda m: m.set_attn_implementation("eager"), False),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_notices_a_change_after_the_first_call(change, monkeypatch):
    stock, model = make_optimized_pair("gpt_oss")
    model(TOKENS)
    apply_change, is_fused = CHANGES[change]
    apply_change(stock)
    apply_change(model)
    calls = record_fused_calls(monkeypatch)
    assert_same_logits(model, stock)
    assert set(calls) == {is_fused}


@pytest.mark.parametrize("target", ["LlamaMLP.forward", "apply_rotary_pos_emb"])
def test_notices_a_patched_class_or_function(target, monkeypatch):
    stock, model = make_optimized_pair("llama")
    assert_same_logits(model, stock)
    replacement = (lambda _, x: x) if "." in target else (lambda q, k, *_: (q, k))
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{target}", replacement)
    assert_same_logits(model, stock)


@torch.no_grad()
def test_other_arguments_reach_the_models_own_forward():
    stock, model = make_optimized_pair("llama")
    actual, expected = [m(TOKENS, labels=TOKENS, output_hidden_states=True) for m in (model, stock)]
    assert_matches(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))
    assert_matches(actual.loss, expected.loss)
    assert type(model(TOKENS, return_dict=False)) is tuple
    assert_same_logits(model, stock, position_ids=torch.arange(13)[None] % 5, use_cache=False)
    assert_same_logits(model, stock, attention_mask=torch.zeros(3, 1, 13, 13))
    assert_same_logits(model, stock, logits_to_keep=torch.tensor([0, 5]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_is_fused_and_independent(duplicate, monkeypatch):
    stock, model = make_optimized_pair("llama", linear_format="int8")
    model(TOKENS)
    duplicated = duplicate(model)
    model.model.norm.weight.zero_()
    calls = record_fused_calls(monkeypatch)
    assert_same_logits(duplicated, stock)
    assert calls == [True]


@torch.no_grad()
def test_keeps_no_reference_to_replaced_weights_or_to_the_model():
    model = make_optimized_pair("llama")[1]
    model(TOKENS)
    gc.disable()
    try:
        replaced = weakref.ref(model.model.norm.weight)
        model.model.norm.weight = torch.nn.Parameter(torch.ones(32))
        assert replaced() is None
        layer = weakref.ref(get_layer(model))
        del model
        assert layer() is None
    finally:
        gc.enable()


def attach_lora(model):
    torch.manual_seed(4)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )


@pytest.mark.parametrize("attaches_first", [False, True])
def test_lora_trains_and_generates_on_quantized_weights(attaches_first):
    stock = make_stock_model("llama")
    original = copy.deepcopy(stock)
    model = optimize_copy(stock, linear_format="int8")
    assert_same_logits(model, stock)
    model = (
        optimize_model(attach_lora(original), linear_format="int8") if attaches_first else attach_lora(model)
    )
    stock = attach_lora(stock)
    actual, expected = [compute_logits_and_gradients(m, {"input_ids": TOKENS}) for m in (model, stock)]
    assert len(actual[1]) == 8
    assert_training_step_matches(actual, expected)
    assert_same_generation(model, stock)


@pytest.mark.parametrize(
    "formats", [{}, {"expert_format": "mxfp4", "linear_format": "int8", "kv_format": "int8"}]
)
@torch.no_grad()
def test_compiles_to_one_graph_per_step(formats):
    torch.compiler.reset()
    model = optimize_model(make_stock_model("gpt_oss"), **formats)
    logits = []
    for forward in (model, torch.compile(model, fullgraph=True, backend="eager")):
        prefill = forward(TOKENS[:, :-1])
        logits.append(torch.cat((prefill.logits, forward(TOKENS[:, -1:], cache=prefill.cache).logits), dim=1))
    assert compute_relative_error(*logits) < 1e-3  # a cached value may round the other way


@pytest.mark.parametrize("rope_type", ["linear", "dynamic"])
@torch.no_grad()
def test_decoding_uses_the_current_rotary_frequencies(rope_type, monkeypatch):
    rope = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 2.0}
    stock = make_stock_model("llama", rope_parameters=rope, max_position_embeddings=128)
    model, calls, logits = optimize_copy(stock), record_fused_calls(monkeypatch), []
    for candidate in (model, stock):
        cache = candidate(TOKENS[:1]).cache
        for position in (None, 127, 128, 129, 130):
            if position == 130:
                candidate.model.rotary_emb.inv_freq.mul_(2)
            positions = position and torch.tensor([[position]])
            logits.append(candidate(TOKENS[:1, :1], cache=cache, position_ids=positions).logits)
    assert_matches(*torch.stack(logits).chunk(2))
    assert calls == [True] * 6


@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_the_output_object_is_like_stock(use_cache):
    expected, actual = [m(TOKENS, use_cache=use_cache) for m in make_optimized_pair("gpt_oss")]
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    assert actual[0] is actual.logits is actual["logits"]
    assert actual.loss is None
    assert_matches(copy.deepcopy(actual).logits, expected.logits)
