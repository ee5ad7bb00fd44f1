"""`generate()` and `generate_batch()` against eager attention, at lengths beyond the sliding window."""

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

from transformers_compat.model_pairs import (
    DECODERS,
    assert_generate_batch_matches,
    assert_matches,
    make_model_pair,
    make_token_inputs,
    record_calls,
    run_generate,
)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generate_matches_eager(name, cache, padding, monkeypatch):
    eager, model = make_model_pair(name)
    # Prompts are shorter than the window without padding, and longer with it.
    inputs = make_token_inputs(padding, length=3 if padding == "none" else 13)
    calls = record_calls(monkeypatch, "attention")
    logits, sequences = run_generate(model, inputs, cache_implementation=cache)
    expected_logits, expected_sequences = run_generate(eager, inputs, cache_implementation=cache)
    assert_matches(logits, expected_logits)
    assert torch.equal(sequences, expected_sequences)
    assert [call["causal"] for call in calls] == [True] * 16


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "lookup"]
)
def test_beam_search_and_prompt_lookup_match_eager(options):
    eager, model = make_model_pair("gpt_oss")
    inputs = {"input_ids": make_token_inputs(length=4)["input_ids"][:1].repeat(1, 3)}
    assert torch.equal(run_generate(model, inputs, **options)[1], run_generate(eager, inputs, **options)[1])


@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
def test_static_cache_without_host_reads_uses_key_range(name, monkeypatch):
    """On a GPU, reading the cache's length or the padding mask would synchronize."""
    monkeypatch.setattr("treadle.transformers._mask.can_read_values", lambda _: False)
    eager, model = make_model_pair(name)
    inputs = make_token_inputs("left")
    calls = record_calls(monkeypatch, "attention")
    assert_matches(
        run_generate(model, inputs, cache_implementation="static")[0], run_generate(eager, inputs)[0]
    )
    assert "key_range" in calls[-1] and not any("bias" in call for call in calls)


@pytest.mark.parametrize("cache", [DynamicCache, StaticCache])
@pytest.mark.parametrize("name", ["gpt_oss", "llama"])
@torch.no_grad()
def test_chunked_prefill_matches_eager(name, cache):
    eager, model = make_model_pair(name)
    input_ids = make_token_inputs()["input_ids"]
    state = cache(config=model.config, **({"max_cache_len": 20} if cache is StaticCache else {}))
    chunk_logits = [model(chunk, cache=state).logits for chunk in input_ids.split((2, 2, 4, 1, 4), dim=1)]
    assert_matches(torch.cat(chunk_logits, dim=1), eager(input_ids).logits)


def test_compiled_decoding_matches_eager():
    eager, model = make_model_pair("llama")
    compile_config = CompileConfig(backend="aot_eager", mode=None, fullgraph=True)
    compile_config._compile_all_devices = True
    inputs = make_token_inputs("left")
    logits, _ = run_generate(model, inputs, cache_implementation="static", compile_config=compile_config)
    assert_matches(logits, run_generate(eager, inputs)[0])


@pytest.mark.parametrize("name", ["gpt_oss", "llama", "qwen3_moe", "gemma2", "gpt2"])
def test_generate_batch_matches_eager(name, monkeypatch):
    eager, model = make_model_pair(name)
    calls = record_calls(monkeypatch, "attention")
    assert_generate_batch_matches(model, eager)
    assert "cu_seqlens_q" in calls[-1] and not any("bias" in call for call in calls)
    # transformers passes a block table only to models without sliding-window layers.
    assert any("block_table" in call for call in calls) == (name not in ("gpt_oss", "gemma2"))
    assert model.config._attn_implementation == "treadle"
