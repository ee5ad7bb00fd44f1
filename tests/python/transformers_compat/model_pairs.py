"""Pairs of small random models with the same weights: one with eager attention, one with Treadle."""

import copy

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import treadle.transformers

treadle.transformers.register()

VOCABULARY_SIZE = 96
WINDOW = 5

_COMMON_SETTINGS = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
_SPECIAL_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_GQA_SETTINGS = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 40}
_SETTINGS = {
    "gpt_oss": {**_GQA_SETTINGS, "sliding_window": WINDOW, "num_local_experts": 5, "num_experts_per_tok": 2},
    "llama": _GQA_SETTINGS,
    "qwen3_moe": {**_GQA_SETTINGS, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "gemma2": {
        **_GQA_SETTINGS,
        "sliding_window": WINDOW,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 3,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bloom": {},
    "bert": {"intermediate_size": 40},
}
MODELS = list(_SETTINGS)
DECODERS = [name for name in MODELS if name != "bert"]


def make_model_pair(name, **settings):
    """Returns `(eager model, Treadle model)` for `name` in `MODELS`. `settings` override its config."""
    config = AutoConfig.for_model(
        name, **{**_COMMON_SETTINGS, **_SPECIAL_TOKEN_IDS, **_SETTINGS[name], **settings}
    )
    auto_class = AutoModelForMaskedLM if name == "bert" else AutoModelForCausalLM
    eager = perturb_parameters(build_model(auto_class, config, "eager"))
    return eager, make_treadle_model(eager, auto_class, config)


def build_model(auto_class, config, implementation):
    torch.manual_seed(0)
    return auto_class.from_config(
        copy.deepcopy(config), attn_implementation=implementation, experts_implementation=implementation
    ).eval()


def make_treadle_model(eager, auto_class, config):
    model = build_model(auto_class, config, "treadle")
    model.load_state_dict(eager.state_dict())
    return model


@torch.no_grad()
def perturb_parameters(model):
    """Adds noise, as the initial values hide bugs: sinks and biases are zero, and softmax is near uniform."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=1.0 if name.endswith("sinks") else 0.1)
    return model


def make_token_inputs(padding="none", length=13):
    """Returns `input_ids` and `attention_mask` for a batch of three, of which the first is never padded.

    `padding` is "none", "left", "right" or "holes".
    """
    input_ids = torch.randint(3, VOCABULARY_SIZE, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(input_ids)
    if padding == "holes":
        mask[1, 2:4] = mask[2, 5:8] = 0
    elif padding != "none":
        mask[1, :2] = mask[2, :7] = 0
    return {"input_ids": input_ids, "attention_mask": mask.flip(1) if padding == "right" else mask}


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_matches(actual, expected):
    """Allows for fp32 rounding error, amplified by a few layers: 1e-4 of the largest magnitude."""
    assert expected.isfinite().all()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def compute_logits_and_gradients(model, inputs, token_mask=...):
    """Returns `logits[token_mask]`, and each parameter's gradient of a random linear loss on them."""
    model.zero_grad()
    logits = model(**inputs).logits[token_mask].float()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2))
    (logits * weights.to(logits.device)).sum().backward()
    return logits.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_training_step_matches(actual, expected):
    """Compares two results of `compute_logits_and_gradients`."""
    assert_matches(actual[0], expected[0])
    # Some gradients, such as a key bias's, are only rounding error, so the largest sets a minimum tolerance.
    min_tolerance = 1e-6 * max(gradient.abs().max().item() for gradient in expected[1].values())
    assert actual[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        tolerance = min_tolerance + 1e-4 * gradient.abs().max().item()
        assert (actual[1][name] - gradient).abs().max() <= tolerance, name


def run_generate(model, inputs, step_count=8, **options):
    """Returns the logits of every step of a greedy `generate()`, and the token sequences."""
    result = model.generate(
        **inputs,
        max_new_tokens=step_count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits, dim=1), result.sequences


def run_generate_batch(model):
    """Runs `generate_batch` on prompts of three lengths, the longest of which needs chunked prefill."""
    prompts = [
        row[:length].tolist()
        for row, length in zip(make_token_inputs()["input_ids"], (13, 2, 6), strict=True)
    ]
    results = model.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=7, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=8, return_logprobs=True),
    )
    assert len(results) == len(prompts)
    for result in results.values():
        if result.error is not None:  # generate_batch reports errors in its results.
            raise ValueError(result.error)
    return results.values()


@torch.no_grad()
def assert_generate_batch_matches(model, eager):
    """Expects each token of `generate_batch` to be the argmax of `eager`, with the same log-probability."""
    for result in run_generate_batch(model):
        sequence = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]])
        greedy = eager(sequence).logits[0, len(result.prompt_ids) - 1 :].log_softmax(-1).max(-1)
        assert result.generated_tokens == greedy.indices.tolist()
        assert_matches(torch.tensor(result.logprobs), greedy.values)


def record_calls(monkeypatch, operator):
    """Patches `treadle.<operator>`. Returns a list that collects each call's non-None keyword arguments."""
    calls, original = [], getattr(treadle, operator)

    def record_and_call(*args, **options):
        calls.append({name: value for name, value in options.items() if value is not None})
        return original(*args, **options)

    monkeypatch.setattr(treadle, operator, record_and_call)
    return calls
