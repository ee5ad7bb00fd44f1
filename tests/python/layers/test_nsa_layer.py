"""`NativeSparseAttention` against a reference, and cached decoding against a single prefill call."""

import copy
import dataclasses
import pickle
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch.nn.functional import linear

import support
from treadle import nsa, reference

HIDDEN_SIZE, HEADS, KV_HEADS, DIM, ROTARY_BASE = 40, 6, 2, 16, 500.0
CONFIG = nsa.Config(
    compress_block=8,
    compress_stride=4,
    select_block=8,
    select_count=4,
    first_blocks=1,
    local_blocks=1,
    window=6,
)
# With every block selected, rounding cannot change the top-k, so two 16-bit results are comparable.
SELECT_ALL = dataclasses.replace(CONFIG, select_count=16)


def make_layer(cfg=CONFIG):
    layer = nsa.NativeSparseAttention(HIDDEN_SIZE, HEADS, KV_HEADS, DIM, cfg, rotary_base=ROTARY_BASE)
    with torch.no_grad():
        # A peaked softmax makes the output sensitive to a wrong position or block.
        layer.q_proj.weight *= 4
        layer.k_compression.uniform_(0, 0.5)
        layer.v_compression.uniform_(0, 0.5)
    return layer


def compute_reference(state, x, block_indices):
    """Evaluates the layer from the state dict `state`, as docs/nsa.md specifies it."""
    tables = reference.rotary_tables(x.shape[1], DIM, base=ROTARY_BASE)
    q = reference.rotary(linear(x, state["q_proj.weight"]).unflatten(-1, (HEADS, DIM)), *tables)
    k, v = (linear(x, state[f"{name}_proj.weight"]).unflatten(-1, (3, KV_HEADS, DIM)) for name in "kv")
    uncompressed, selected, local = ((reference.rotary(k[:, :, b], *tables), v[:, :, b]) for b in range(3))
    compressed = [
        reference.nsa.compress(tokens, state[f"{name}_compression"], CONFIG)
        for tokens, name in zip(uncompressed, "kv", strict=True)
    ]
    gates = linear(x, state["gate_proj.weight"], state["gate_proj.bias"]).sigmoid().unflatten(-1, (HEADS, 3))
    out = reference.nsa.attention(q, compressed, selected, local, gates, CONFIG, block_indices=block_indices)
    return linear(out.flatten(-2), state["o_proj.weight"])


def compute_reference_with_gradients(layer, x, block_indices, d_out, dtype):
    state = {name: weight.detach().to(dtype).requires_grad_() for name, weight in layer.named_parameters()}
    x = x.detach().to(dtype).requires_grad_()
    out = compute_reference(state, x, block_indices)
    return out, torch.autograd.grad(out, [x, *state.values()], d_out.to(dtype))


def make_cu_seqlens(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def run_in_chunks(layer, x, chunk_sizes, cache):
    return torch.cat([layer(chunk, cache=cache) for chunk in x.split(chunk_sizes, dim=1)], dim=1)


def test_state_dict_names_and_shapes():
    shapes = {name: tuple(weight.shape) for name, weight in make_layer().state_dict().items()}
    assert shapes == {
        "q_proj.weight": (96, 40),
        "k_proj.weight": (96, 40),
        "v_proj.weight": (96, 40),
        "gate_proj.weight": (18, 40),
        "gate_proj.bias": (18,),
        "k_compression": (8, 2),
        "v_compression": (8, 2),
        "o_proj.weight": (40, 96),
    }


def test_checkpoint_of_release_0_1_0_loads_strictly():
    """The checkpoint was written by release 0.1.0 (commit 1bf448b), and must never be regenerated."""
    saved = torch.load(Path(__file__).with_name("nsa_checkpoint_0.1.0.pt"))
    layer = nsa.NativeSparseAttention(cfg=nsa.Config(**saved["cfg"]), **saved["arguments"])
    layer.load_state_dict(saved["state_dict"], strict=True)
    torch.testing.assert_close(layer.state_dict(), saved["state_dict"], rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(
            layer(saved["x"], return_indices=True), (saved["y"], saved["block_indices"])
        )
        torch.testing.assert_close(run_in_chunks(layer, saved["x"], 5, layer.new_cache(1, 56)), saved["y"])


def test_state_dict_loads_into_a_meta_layer():
    layer, x = make_layer(), torch.randn(1, 50, HIDDEN_SIZE)
    with torch.device("meta"):
        loaded = make_layer()
    loaded.load_state_dict(layer.state_dict(), assign=True)
    support.assert_same_bits(loaded(x), layer(x))


def test_compression_starts_as_the_mean():
    layer = nsa.NativeSparseAttention(HIDDEN_SIZE, HEADS, KV_HEADS, DIM, CONFIG)
    assert (layer.k_compression == 1 / 8).all() and (layer.v_compression == 1 / 8).all()


@pytest.mark.parametrize(
    ("dtype", "autocast"), [*((dtype, False) for dtype in support.DTYPES), (torch.bfloat16, True)]
)
def test_output_and_gradients_match_the_reference(dtype, autocast):
    storage_dtype = torch.float32 if autocast else dtype
    layer = make_layer().to(storage_dtype)
    x = torch.randn(2, 300, HIDDEN_SIZE, dtype=storage_dtype, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out, indices = layer(x, return_indices=True)
    assert out.dtype == dtype
    d_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, [x, *layer.parameters()], d_out)

    exact, exact_gradients = compute_reference_with_gradients(layer, x, indices, d_out, torch.float64)
    unfused, unfused_gradients = compute_reference_with_gradients(layer, x, indices, d_out, dtype)
    if dtype == torch.float32:
        support.assert_output_accurate(out, exact)
    else:  # the layer rounds after each operator
        assert support.compute_rms(out - exact) < 2 * support.compute_rms(unfused - exact)
    for results in zip(gradients, exact_gradients, unfused_gradients, strict=True):
        support.assert_gradient_accurate(*results, dtype=dtype)


def test_packed_sequences_are_independent():
    layer, lengths = make_layer(), [45, 0, 3, 70]
    x = torch.randn(sum(lengths) + 5, HIDDEN_SIZE, requires_grad=True)
    packed = layer(x, cu_seqlens=make_cu_seqlens(lengths))
    unbatched = [layer(sequence.unsqueeze(0))[0] for sequence in x[:-5].split(lengths)]
    expected = torch.cat([*unbatched, torch.zeros(5, HIDDEN_SIZE)])
    torch.testing.assert_close(packed, expected)
    inputs, d_out = [x, *layer.parameters()], torch.randn_like(packed)
    gradients = [torch.autograd.grad(out, inputs, d_out) for out in (packed, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("alignment", ["overlap", "cann"])
@pytest.mark.parametrize(
    "chunk_sizes", [[70], [1] * 70, [7, 1, 0, 3, 21, 1, 1, 36]], ids=["prefill", "tokens", "chunks"]
)
@torch.inference_mode()
def test_decoding_matches_prefill(chunk_sizes, alignment):
    layer, x = make_layer(dataclasses.replace(CONFIG, alignment=alignment)), torch.randn(2, 70, HIDDEN_SIZE)
    cache = layer.new_cache(2, 70)
    for storage in (cache.k, cache.v, cache.k_compressed, cache.v_compressed):
        storage.fill_(torch.nan)
    torch.testing.assert_close(run_in_chunks(layer, x, chunk_sizes, cache), layer(x))
    assert cache.lengths.tolist() == [70, 70]


@torch.no_grad()
def test_cache_shorter_than_a_compression_block():
    layer, x = make_layer(), torch.randn(1, 3, HIDDEN_SIZE)
    torch.testing.assert_close(run_in_chunks(layer, x, 1, layer.new_cache(1, 3)), layer(x))


@torch.no_grad()
def test_packed_prompts_then_batched_decoding():
    layer, prompt_lengths, step_count = make_layer(), [41, 0, 6], 12
    sequences = [torch.randn(prompt_length + step_count, HIDDEN_SIZE) for prompt_length in prompt_lengths]
    expected = [layer(x.unsqueeze(0))[0] for x in sequences]
    cache = layer.new_cache(3, 64)
    prefill = layer(
        torch.cat([x[:-step_count] for x in sequences]),
        cu_seqlens=make_cu_seqlens(prompt_lengths),
        cache=cache,
    )
    decoded = run_in_chunks(layer, torch.stack([x[-step_count:] for x in sequences]), 1, cache)
    torch.testing.assert_close(prefill, torch.cat([y[:-step_count] for y in expected]))
    torch.testing.assert_close(decoded, torch.stack([y[-step_count:] for y in expected]))


@torch.no_grad()
def test_lowering_a_length_rolls_back_tokens():
    layer, x = make_layer(), torch.randn(1, 60, HIDDEN_SIZE)
    cache = layer.new_cache(1, 60)
    layer(torch.cat([x[:, :37], torch.randn(1, 20, HIDDEN_SIZE)], dim=1), cache=cache)
    cache.lengths[0] = 37
    torch.testing.assert_close(layer(x[:, 37:], cache=cache), layer(x)[:, 37:])


@pytest.mark.parametrize("mode", ["bfloat16 layer", "autocast", "autocast with an fp32 cache"])
@torch.no_grad()
def test_bfloat16_decoding_is_as_accurate_as_prefill(mode):
    layer, x = make_layer(SELECT_ALL), torch.randn(2, 70, HIDDEN_SIZE)
    exact, cache = layer(x), layer.new_cache(2, 70)
    if mode == "bfloat16 layer":
        layer, x = layer.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=mode != "bfloat16 layer"):
        if mode != "autocast with an fp32 cache":
            cache = layer.new_cache(2, 70)
            assert cache.k.dtype == torch.bfloat16
        prefill, decoded = layer(x), run_in_chunks(layer, x, [40] + [1] * 30, cache)
    assert (decoded.dtype, cache.cos.dtype, cache.sin.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert support.compute_rms(decoded - exact) < 1.2 * support.compute_rms(prefill - exact)


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_full_cache_is_rejected_before_any_write(compiled):
    layer = make_layer()
    cache = layer.new_cache(2, 20)
    layer(torch.randn(21, HIDDEN_SIZE), cu_seqlens=make_cu_seqlens([3, 18]), cache=cache)
    original_cache = copy.deepcopy(cache)
    step = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with pytest.raises(ValueError, match="sequence 1 would grow from 18 to 21 tokens, but max_length is 20"):
        step(torch.randn(2, 3, HIDDEN_SIZE), cache=cache)
    for name in ("lengths", "k", "v", "k_compressed", "v_compressed"):
        support.assert_same_bits(getattr(cache, name), getattr(original_cache, name), name)


def make_step(layer, compiled):
    torch.compiler.reset()
    return torch.compile(layer, backend="aot_eager") if compiled else layer


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_cache_of_another_layer_is_rejected(compiled):
    layer, x = make_layer(), torch.randn(1, 5, HIDDEN_SIZE)
    cache = layer.new_cache(1, 20)
    make_step(layer, compiled)(x, cache=cache)
    for other in (make_layer(), copy.deepcopy(layer)):
        with pytest.raises(ValueError, match="cache belongs to another layer"):
            (torch.compile(other, backend="aot_eager") if compiled else other)(x, cache=cache)
    assert cache.lengths.tolist() == [5]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
@torch.no_grad()
def test_copied_cache_continues_its_sequence_in_one_layer(clone):
    layer, x = make_layer(), torch.randn(1, 30, HIDDEN_SIZE)
    cache = layer.new_cache(1, 31)
    layer(x[:, :20], cache=cache)
    for owner in (layer, clone(layer)):
        copied = clone(cache)
        torch.testing.assert_close(owner(x[:, 20:], cache=copied), layer(x)[:, 20:])
        with pytest.raises(ValueError, match="cache belongs to another layer"):
            make_layer()(x[:, :1], cache=copied)


@torch.no_grad()
def test_layers_with_their_own_caches_share_one_compiled_graph():
    x, first, second = torch.randn(1, 1, HIDDEN_SIZE), make_layer(), make_layer()
    make_step(first, compiled=True)(x, cache=first.new_cache(1, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        out = torch.compile(second, backend="aot_eager")(x, cache=second.new_cache(1, 8))
    torch.testing.assert_close(out, second(x))


@pytest.mark.parametrize("length", [-1, 9, 12])
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_raised_length_is_rejected(compiled, length):
    """Tokens 8 to 11 are still in the cache, but follow a prefix that has been overwritten."""
    layer, x = make_layer(), torch.randn(2, 12, HIDDEN_SIZE)
    cache = layer.new_cache(2, 20)
    layer(x, cache=cache)
    cache.lengths[1] = 5
    layer(x[:, :3], cache=cache)
    cache.lengths[1] = length
    original_cache = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=rf"lengths\[1\] is {length}, with 8 written"):
        make_step(layer, compiled)(x[:, :1], cache=cache)
    for name in ("lengths", "k", "v"):
        support.assert_same_bits(getattr(cache, name), getattr(original_cache, name), name)


def test_cached_call_runs_with_autograd_on_but_has_no_gradient():
    layer, x = make_layer(), torch.randn(1, 20, HIDDEN_SIZE)
    out = layer(x, cache=layer.new_cache(1, 20))
    torch.testing.assert_close(out, layer(x))
    with pytest.raises(RuntimeError, match="a call with a cache has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("packed", [False, True])
def test_compiled_training_matches_eager(packed):
    torch.compiler.reset()
    layer = make_layer()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for length, stance in ((50, "default"), (77, "fail_on_recompile")):
        x = torch.randn(length, HIDDEN_SIZE) if packed else torch.randn(3, length, HIDDEN_SIZE)
        options = {"cu_seqlens": make_cu_seqlens([11, length - 11])} if packed else {}
        with torch.compiler.set_stance(stance):
            outs = compiled(x, **options), layer(x, **options)
        torch.testing.assert_close(*outs)
        gradients = [torch.autograd.grad(out.sum(), list(layer.parameters())) for out in outs]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_compiled_decoding_matches_eager():
    torch.compiler.reset()
    layer, x = make_layer(), torch.randn(2, 60, HIDDEN_SIZE)
    cache, compiled = layer.new_cache(2, 60), torch.compile(layer, fullgraph=True)
    outs = [layer(x[:, :40], cache=cache), compiled(x[:, 40:41], cache=cache)]
    with torch.compiler.set_stance("fail_on_recompile"):
        outs.append(run_in_chunks(compiled, x[:, 41:], 1, cache))
    torch.testing.assert_close(torch.cat(outs, dim=1), layer(x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"heads": 5}, ValueError, r"heads must be a multiple of kv_heads \(2\), but is 5"),
        ({"kv_heads": 0}, ValueError, "kv_heads must be at least 1, but is 0"),
        ({"head_dim": 15}, ValueError, "head_dim must be even"),
        ({"hidden_size": 40.0}, TypeError, "hidden_size must be an int, but is float"),
        ({"cfg": None}, TypeError, "cfg must be a treadle.nsa.Config"),
        ({"rotary_base": 0}, ValueError, "rotary_base must be positive"),
    ],
)
def test_invalid_constructor_argument_is_rejected(changes, error, message):
    arguments = {
        "hidden_size": HIDDEN_SIZE,
        "heads": HEADS,
        "kv_heads": KV_HEADS,
        "head_dim": DIM,
        "cfg": CONFIG,
    }
    with pytest.raises(error, match=message):
        nsa.NativeSparseAttention(**arguments | changes)


def test_invalid_call_is_rejected():
    layer, x = make_layer(), torch.randn(2, 5, HIDDEN_SIZE)
    cache = layer.new_cache(2, 16)
    with pytest.raises(
        ValueError, match=r"x must be \(batch, seq, 40\) without cu_seqlens, but has shape \(5, 40\)"
    ):
        layer(x[0])
    with pytest.raises(ValueError, match=r"x must be \(tokens, 40\) with cu_seqlens"):
        layer(x, cu_seqlens=make_cu_seqlens([5, 5]))
    with pytest.raises(ValueError, match=r"cache must have .* \(1, 2, 16\), but has \(2, 2, 16\)"):
        layer(x[:1], cache=cache)
    with pytest.raises(TypeError, match="cache must come from new_cache"):
        layer(x, cache=True)
    with pytest.raises(ValueError, match="cu_seqlens"):
        layer(x[0], cu_seqlens=torch.tensor([0, 4, 2]), cache=cache)
    with pytest.raises(ValueError, match="max_length must be at least 1"):
        layer.new_cache(1, 0)
    assert cache.lengths.tolist() == [0, 0]
