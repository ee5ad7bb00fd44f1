"""The in-place KV cache of `optimize_model`, with and without the fused decoder."""

import copy

import pytest
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import treadle
from transformers_compat.model_pairs import (
    WINDOW,
    assert_matches,
    build_model,
    compute_relative_error,
    make_token_inputs,
    perturb_parameters,
    run_generate,
)
from transformers_compat.optimized_pairs import disable_fusion, make_optimized_pair, optimize_copy
from transformers_compat.tiny_models import AUTO_CLASSES, make_tiny_config
from treadle.transformers import _cache

TOKENS = make_token_inputs()["input_ids"]


@pytest.fixture(autouse=True)
def reallocate_often(monkeypatch):
    monkeypatch.setattr(_cache, "_MIN_SPARE_SLOTS", 3)


@pytest.fixture(params=["fused", "modules"])
def make_pair(request):
    """Makes gpt-oss pairs, which have a sliding-window layer and a full one."""

    def make(**formats):
        stock, model = make_optimized_pair("gpt_oss", **formats)
        return stock, model if request.param == "fused" else disable_fusion(model)

    return make


def decode_tokens(model, cache=None, chunks=(9, 1, 1, 2)):
    """Returns the logits of `TOKENS`, passed in `chunks`, and the cache."""
    logits = []
    for tokens in TOKENS.split(chunks, dim=1):
        output = model(tokens, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, dim=1), cache


@torch.no_grad()
def test_forward_appends_in_place_and_holds_the_stock_states(make_pair):
    stock, model = make_pair()
    (actual, cache), (expected, stock_cache) = decode_tokens(model), decode_tokens(stock)
    assert_matches(actual, expected)
    assert [type(layer) for layer in cache.layers] == [_cache.InPlaceSlidingWindowLayer, _cache.InPlaceLayer]
    for layer, stock_layer in zip(cache.layers, stock_cache.layers, strict=True):
        assert_matches(layer.keys, stock_layer.keys)
        assert_matches(layer.values, stock_layer.values)
    address = cache.layers[1].keys.data_ptr()
    model(TOKENS[:, :1], cache=cache)
    assert cache.layers[1].keys.data_ptr() == address


@torch.no_grad()
def test_a_sliding_window_has_bounded_memory(make_pair):
    _, model = make_pair()
    cache = model(TOKENS.repeat(1, 4)).cache
    for _ in range(12):
        assert cache.layers[0].buffers[0].shape[1] <= WINDOW + 3
        model(TOKENS[:, :1], cache=cache)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}]
)
def test_padded_generation_matches_stock(make_pair, options):
    actual, expected = [run_generate(m, make_token_inputs("left"), 6, **options) for m in make_pair()[::-1]]
    assert torch.equal(actual[1], expected[1])
    assert_matches(actual[0], expected[0])


@pytest.mark.parametrize("kv_format", [None, "int8"])
def test_assisted_generation_matches_greedy(make_pair, kv_format):
    _, model = make_pair(kv_format=kv_format)
    assistant = make_pair(linear_format="mxfp4")[1]  # only some of its tokens are accepted
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 3
    inputs = {"input_ids": TOKENS[:1]}
    assert torch.equal(
        run_generate(model, inputs, assistant_model=assistant)[1], run_generate(model, inputs)[1]
    )


@torch.no_grad()
def test_a_cache_moves_between_stock_and_optimized_models(make_pair):
    stock, model = make_pair()
    cache = stock(TOKENS[:, :6]).cache
    logits = [model(TOKENS[:, 6:8], cache=cache).logits]
    cache = copy.deepcopy(cache)
    logits += [stock(TOKENS[:, 8:10], cache=cache).logits, model(TOKENS[:, 10:], cache=cache).logits]
    expected = stock(TOKENS).logits
    assert_matches(torch.cat(logits, dim=1), expected[:, 6:])
    cache.reset()
    assert_matches(decode_tokens(model, cache)[0], expected)
    assert_matches(decode_tokens(model, DynamicCache())[0], expected)


@torch.no_grad()
def test_batch_operations_match_stock(make_pair):
    logits = []
    for model in make_pair():
        cache = model(TOKENS).cache
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([5, 0]))
        logits.append(model(TOKENS[:2, :1], cache=cache).logits)
        with pytest.raises(RuntimeError, match="activate_past_recording"):
            cache.crop(-1)
    assert_matches(logits[1], logits[0])
    with pytest.raises(ValueError, match="batch size of 3"):
        model(TOKENS[:, :1], cache=cache)


def test_gradients_flow_through_the_cache_and_survive_later_steps(make_pair):
    gradients = []
    for model in make_pair():
        with torch.no_grad():
            cache = model(TOKENS[:, :3]).cache
        logits, _ = decode_tokens(model, cache)
        with torch.no_grad():
            model(TOKENS[:, :1], cache=cache)
        logits[:, -1].square().sum().backward()
        gradients.append(model.model.layers[1].self_attn.k_proj.weight.grad)
    assert_matches(gradients[1], gradients[0])


def round_stock_cache(monkeypatch, kv_format):
    def round_states(states):
        return treadle.dequantize_tensor(treadle.quantize_tensor(states, kv_format))

    for layer_class in (DynamicLayer, DynamicSlidingWindowLayer):

        def update(layer, keys, values, *args, original=layer_class.update, **kwargs):
            return original(layer, round_states(keys), round_states(values), *args, **kwargs)

        monkeypatch.setattr(layer_class, "update", update)


@pytest.mark.parametrize("kv_format", ["int8", "fp8"])
@torch.no_grad()
def test_quantized_cache_matches_a_rounded_stock_cache(make_pair, kv_format, monkeypatch):
    stock, model = make_pair(kv_format=kv_format)
    exact = stock(TOKENS).logits
    with monkeypatch.context() as patch:
        patch.delattr(treadle, "dequantize_tensor")  # attention must read the codes
        actual, cache = decode_tokens(model)
        beams = run_generate(model, make_token_inputs("left"), 3, num_beams=2)[1]
    assert cache.layers[1].buffers[0].element_size() == 1
    round_stock_cache(monkeypatch, kv_format)
    # A value on a rounding boundary may round the other way, so this is not exact.
    assert compute_relative_error(actual, decode_tokens(stock)[0]) < 0.1 * compute_relative_error(
        actual, exact
    )
    assert torch.equal(beams, run_generate(stock, make_token_inputs("left"), 3, num_beams=2)[1])


def test_kv_format_rejects_a_cache_that_it_cannot_quantize(make_pair):
    with pytest.raises(ValueError, match=r"kv_format='int8' requires a DynamicCache.*StaticCache"):
        run_generate(make_pair(kv_format="int8")[1], {"input_ids": TOKENS}, cache_implementation="static")


@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "t5gemma"])
def test_linear_latent_and_cross_attention_generate_like_stock(name):
    stock = perturb_parameters(build_model(AUTO_CLASSES[name], make_tiny_config(name), "eager"))
    inputs = make_token_inputs("left")
    expected = run_generate(stock, inputs, 3)[0]
    assert_matches(run_generate(optimize_copy(stock), inputs, 3)[0], expected)
    quantized = run_generate(optimize_copy(stock, kv_format="int8"), inputs, 1)[0]
    assert 1e-5 < compute_relative_error(quantized, expected[:, :1]) < 0.02
