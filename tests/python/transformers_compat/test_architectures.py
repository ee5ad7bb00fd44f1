"""Every architecture in transformers matches eager attention, unless it is listed as rejected.

One architecture per attention variant runs by default. `pytest -m sweep` runs the rest.
"""

import contextlib
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel

from transformers_compat.model_pairs import (
    assert_generate_batch_matches,
    assert_matches,
    build_model,
    make_token_inputs,
    make_treadle_model,
    perturb_parameters,
    record_calls,
    run_generate,
)
from transformers_compat.tiny_models import AUTO_CLASSES, make_model_inputs, make_tiny_config

SUPPORTED = {
    "llama4_text": "chunked attention",
    "glm_moe_dsa": "a mask built from an indexer's top-k",
    "deepseek_v4": "extends the mask",
    "diffllama": "rearranges cached values",
    "recurrent_gemma": "propagates the outputs of padded tokens",
    "falcon": "folds ALiBi into the mask",
    "deepseek_v3": "value_dim below head_dim",
    "modernbert": "a two-sided window",
    "t5": "position bias and cross-attention",
    "nemotron_h": "experts without a gate, among recurrent layers",
    "inkling2_text": "a sink for each token",
    "diffusion_gemma": "passes a window that it does not apply",
    "vit": "no mask",
    "clip": "two towers",
}
REJECTED = {
    "mpt": "computes attention itself",
    "minimax_m3_vl_text": "block_indices must be None",
    # The comparisons that precede `generate_batch` pass.
    "doge": "attention_mask must be None in generate_batch",
}
# A fully masked query gives 0 in Treadle and in sdpa, but the mean of all values in eager attention. These
# models propagate that output to unpadded tokens, so their baseline is sdpa, their default.
SDPA_REFERENCE_MODELS = ("recurrent_gemma", "diffusion_gemma")
SWEEP_ARCHITECTURES = [
    pytest.param(name, marks=pytest.mark.sweep)
    for name in AUTO_CLASSES
    if name not in (*SUPPORTED, *REJECTED)
]
MAX_PARAMETER_COUNT = 60_000_000
# An architecture in neither list is new, has no attention to replace, or does not run at a tiny size.
ALL_SUPPORTED, ALL_REJECTED = (
    set(Path(__file__).with_name(f"{status}_architectures.txt").read_text().split())
    for status in ("supported", "rejected")
)


class BaselineUnavailableError(Exception):
    """The baseline model fails at this size or on these inputs, so there is nothing to compare with."""


@contextlib.contextmanager
def wrap_baseline_errors():
    try:
        yield
    except Exception as error:
        raise BaselineUnavailableError(f"{type(error).__name__}: {error}"[:200]) from error


def compute_first_output(model, inputs):
    """Returns the first floating-point output, without its padded positions if it has one row per token."""
    inputs = {key: x.to(model.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
    torch.manual_seed(4)  # Some models sample noise or masks even in eval mode.
    outputs = model(**inputs, return_dict=True).values()
    out = next(out for out in outputs if torch.is_tensor(out) and out.is_floating_point())
    mask = inputs.get("attention_mask")
    return out[mask.bool()] if mask is not None and out.shape[:2] == mask.shape else out


def run_forward(model, padding="none"):
    return compute_first_output(model, make_model_inputs(model, padding))


def generate_logits(model, cache):
    return run_generate(model, make_model_inputs(model, "left"), step_count=4, cache_implementation=cache)[0]


def compute_baseline(run, eager, *arguments):
    with wrap_baseline_errors():
        expected = run(eager, *arguments)
        assert expected.isfinite().all(), "the baseline's output is not finite"
    return expected


@torch.no_grad()
def compare_with_baseline(name):
    """Compares an unpadded forward pass, then every other mode that the baseline model can run."""
    auto_class = AUTO_CLASSES[name]
    with wrap_baseline_errors():
        config = make_tiny_config(name)
        with torch.device("meta"):
            assert build_model(auto_class, config, "eager").num_parameters() < MAX_PARAMETER_COUNT, (
                "the model exceeds MAX_PARAMETER_COUNT"
            )
        eager = perturb_parameters(build_model(auto_class, config, "eager"))
    if name in SDPA_REFERENCE_MODELS:
        eager.set_attn_implementation("sdpa")
    model = make_treadle_model(eager, auto_class, config)
    expected = compute_baseline(run_forward, eager)
    assert_matches(run_forward(model), expected)

    for run, argument in ((run_forward, "right"), (generate_logits, None), (generate_logits, "static")):
        with contextlib.suppress(BaselineUnavailableError):
            expected = compute_baseline(run, eager, argument)
            assert_matches(run(model, argument), expected)
    with contextlib.suppress(BaselineUnavailableError):
        with wrap_baseline_errors():
            assert_generate_batch_matches(eager, eager)
        assert_generate_batch_matches(model, eager)
    with contextlib.suppress(BaselineUnavailableError):  # Some models keep some attention inputs in fp32.
        expected = compute_baseline(run_forward, eager.bfloat16())
        actual = run_forward(model.bfloat16())
        assert actual.dtype == expected.dtype and actual.isfinite().all()


@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_architecture_matches_the_baseline(name, monkeypatch):
    calls = record_calls(monkeypatch, "attention")
    compare_with_baseline(name)
    assert calls


@pytest.mark.parametrize("name", REJECTED)
def test_unsupported_architecture_is_rejected(name):
    with pytest.raises(ValueError, match=rf"^treadle\.transformers: .*{REJECTED[name]}"):
        compare_with_baseline(name)


def assert_loads(name):
    """Builds the model at its default size on the meta device, which covers those that cannot be shrunk."""
    with torch.device("meta"):
        with wrap_baseline_errors():
            config = AutoConfig.for_model(name)
            build_model(AUTO_CLASSES[name], config, "eager")
        build_model(AUTO_CLASSES[name], config, "treadle")


def load_and_compare(name):
    with contextlib.suppress(BaselineUnavailableError):
        assert_loads(name)
    try:
        compare_with_baseline(name)
    except BaselineUnavailableError as reason:
        assert name not in ALL_SUPPORTED, reason
        pytest.skip(str(reason))


@pytest.mark.parametrize("name", SWEEP_ARCHITECTURES)
def test_architecture_matches_the_baseline_or_is_rejected(name, monkeypatch):
    if name in ALL_REJECTED:
        with pytest.raises(ValueError, match=r"^treadle\.transformers: "):
            load_and_compare(name)
    else:
        calls = record_calls(monkeypatch, "attention")
        load_and_compare(name)
        assert calls or name not in ALL_SUPPORTED


def test_rearranged_values_are_never_written_to_pages(monkeypatch):
    # Simulates a third-party model, which this list would not name.
    monkeypatch.setattr("treadle.transformers._batching._KV_REARRANGING_MODELS", ())
    with pytest.raises(ValueError, match="key and value must be as the cache returned them"):
        compare_with_baseline("diffllama")


@pytest.mark.parametrize("name", ["gemma3", "paligemma", "llava", "git"])
@torch.no_grad()
def test_multimodal_model_matches_eager(name):
    """Gemma 3 and PaliGemma attend bidirectionally among the tokens of an image."""
    config = make_tiny_config(name)
    config.mm_tokens_per_image = 16
    eager = perturb_parameters(build_model(AutoModel, config, "eager"))
    inputs = make_token_inputs(length=24)
    if name != "git":
        inputs["input_ids"][:, 2:18] = config.image_token_id
    if "gemma" in name:
        inputs["token_type_ids"] = (inputs["input_ids"] == config.image_token_id).long()
    inputs["pixel_values"] = torch.randn(3, 3, *[config.vision_config.image_size] * 2)
    assert_matches(
        compute_first_output(make_treadle_model(eager, AutoModel, config), inputs),
        compute_first_output(eager, inputs),
    )
