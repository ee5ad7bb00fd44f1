"""NaN and infinity propagate through visible query-key pairs only, in the forward and backward passes."""

import math
from dataclasses import dataclass

import pytest
import torch

import backend
import treadle
from operators.harness import AccuracyChecker, Call, make_int32, randn
from operators.layouts import (
    DENSE,
    PACKED,
    PAGED,
    Layout,
    make_attention_call,
    make_random_compressed_call,
    make_sparse_call,
)
from support import DTYPES, assert_gradient_accurate, assert_output_accurate, assert_same_bits
from treadle import reference

HEADS, KV_HEADS, DIM = 4, 2, 40
GROUP_SIZE = HEADS // KV_HEADS
CHANNEL = 33  # in the partial SIMD vector at the end of a row
NSA_CONFIG = treadle.nsa.Config(compress_block=2, compress_stride=1, select_block=32)

# (query_count, key_count) for the small-M kernels, one SIMD vector of rows, and the int16 compute type.
SIZES = [(3, 135), (7, 135), (150, 199)]


@dataclass
class MaskedCall:
    """A call on one sequence, and its `visible` mask, which broadcasts to `(queries, heads, keys)`."""

    call: Call
    visible: torch.Tensor


def make_call(query_count, key_count, dtype, layout=DENSE, **options):
    options |= {"return_lse": False}
    return make_attention_call(
        [(query_count, key_count)], (HEADS, KV_HEADS), (DIM, DIM), dtype, layout, **options
    )


def compute_distances(query_count, key_count):
    """Returns query position minus key position, aligned bottom-right, as `(query_count, 1, key_count)`."""
    return torch.arange(key_count - query_count, key_count)[:, None, None] - torch.arange(key_count)


def make_causal(query_count, key_count, dtype, layout=DENSE, **options):
    call = make_call(query_count, key_count, dtype, layout, causal=True, **options)
    return MaskedCall(call, compute_distances(query_count, key_count) >= 0)


def make_packed(query_count, key_count, dtype):
    return make_causal(query_count, key_count, dtype, PACKED)


def make_softcap(query_count, key_count, dtype):
    return make_causal(query_count, key_count, dtype, Layout("BNSD"), softcap=5.0)


def make_window(query_count, key_count, dtype):
    distances = compute_distances(query_count, key_count)
    return MaskedCall(
        make_call(query_count, key_count, dtype, window=(20, 0)), (distances >= 0) & (distances <= 20)
    )


def make_documents(query_count, key_count, dtype):
    boundary = key_count // 2 | 1  # odd, to split a packed pair of keys
    key_range = make_int32(
        [[0, boundary] if query < query_count // 2 else [boundary, key_count] for query in range(query_count)]
    )
    visible = (key_range[:, :1] <= torch.arange(key_count)) & (torch.arange(key_count) < key_range[:, 1:])
    return MaskedCall(make_call(query_count, key_count, dtype, key_range=key_range[None]), visible[:, None])


def make_boolean_bias(query_count, key_count, dtype):
    visible = torch.rand(query_count, 1, key_count) < 0.5
    return MaskedCall(make_call(query_count, key_count, dtype, bias=visible.transpose(0, 1)), visible)


def make_additive_bias(query_count, key_count, dtype):
    visible = torch.rand(query_count, HEADS, key_count) < 0.5
    visible[0, 1] = False
    bias = randn(HEADS, query_count, key_count, dtype=dtype).masked_fill(~visible.transpose(0, 1), -math.inf)
    return MaskedCall(make_call(query_count, key_count, dtype, bias=bias), visible)


def make_sparse(query_count, key_count, dtype):
    call = make_sparse_call(
        [(query_count, key_count)], 16, heads=(HEADS, KV_HEADS), dims=(DIM, DIM), dtype=dtype
    )
    block_indices = call["block_indices"]
    block_indices[..., 0] = (key_count - 1) // 16
    is_listed = (
        (block_indices[0, ..., None] == torch.arange(key_count) // 16)
        .any(-2)
        .repeat_interleave(GROUP_SIZE, dim=1)
    )
    return MaskedCall(
        call.replace(causal=True, return_lse=False),
        is_listed & (compute_distances(query_count, key_count) >= 0),
    )


def make_compressed(query_count, key_count, dtype):
    call = make_random_compressed_call(
        [(query_count, key_count + 1)], NSA_CONFIG, (HEADS, KV_HEADS), (DIM, DIM), dtype
    )
    return MaskedCall(call, compute_distances(query_count, key_count) >= 0)


MASKS = [
    make_causal, make_packed, make_softcap, make_window, make_documents, make_boolean_bias,
    make_additive_bias, make_sparse, make_compressed,
]  # fmt: skip


def compute_results(call, dout, library=treadle):
    """Returns a dict of `out`, `dq`, `dk` and `dv`, each with shape `(tokens, heads, dim)`."""
    evaluation = call.evaluate(call.get_function(library), upstream=[dout])
    tensors = [evaluation.results[0], *list(evaluation.gradients.values())[:3]]
    return {name: x.flatten(0, -3) for name, x in zip(("out", "dq", "dk", "dv"), tensors, strict=True)}


def select_partly_masked(visible):
    """Returns the index of the row of `visible` with the smallest nonzero number of true elements."""
    counts = visible.sum(1)
    return int(counts.masked_fill(counts == 0, visible.shape[1] + 1).argmin())


def poison_input(masked, dout, name, value):
    """Sets one element of the input `name` (q, k, v or dout) to `value`.

    Returns the call, `dout`, and a `(queries, heads)` mask of the rows that read the element.
    """
    visible = masked.visible.expand(-1, HEADS, -1)
    affected_rows = torch.zeros(visible.shape[:2], dtype=torch.bool)
    if name in ("k", "v"):
        token = select_partly_masked(visible[:, :GROUP_SIZE].flatten(0, 1).T)
        affected_rows[:, :GROUP_SIZE] = visible[:, :GROUP_SIZE, token]
    else:
        token = select_partly_masked(visible[:, 0])
        affected_rows[token, 0] = True
    label = next((label for label in masked.call.tensors if label in (name, f"{name}_cmp")), None)
    poisoned = (masked.call[label] if label else dout).clone()
    poisoned[..., token, 0, CHANNEL] = value
    if label:
        return masked.call.replace(**{label: poisoned}), dout, affected_rows
    return masked.call, poisoned, affected_rows


def assert_unchanged(actual, clean, exact, name, description):
    """Expects the bits of `clean`, or for bf16 only the same accuracy.

    A non-finite element may switch a bf16 tile to the fp32 fallback, which rounds differently.
    """
    if actual.dtype != torch.bfloat16:
        assert_same_bits(actual, clean, description)
    elif name == "out":
        assert_output_accurate(actual, exact, description)
    else:
        assert_gradient_accurate(actual, exact, clean, description)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("query_count", "key_count"), SIZES)
@pytest.mark.parametrize("make_mask", MASKS)
def test_nonfinite_element_propagates_only_through_visible_pairs(make_mask, query_count, key_count, dtype):
    masked = make_mask(query_count, key_count, dtype)
    dout = torch.randn_like(masked.call["q"])
    exact = compute_results(masked.call.to(torch.float64), dout, reference)
    for isa in backend.iterate_isas():
        clean = compute_results(masked.call, dout)
        for name, value in [(name, x) for name in ("q", "k", "v", "dout") for x in (math.nan, math.inf)]:
            call, poisoned_dout, rows = poison_input(masked, dout, name, value)
            affected_keys = (masked.visible & rows[..., None]).any(0).unflatten(0, (KV_HEADS, -1)).any(1).T
            affected = {
                "out": rows & (name != "dout"),
                "dq": rows,
                "dk": affected_keys,
                "dv": affected_keys & (name != "v"),
            }
            for result_name, actual in compute_results(call, poisoned_dout).items():
                description = f"{result_name} on {isa} with {value} in {name}"
                is_unaffected = ~affected[result_name]
                assert_unchanged(
                    actual[is_unaffected],
                    clean[result_name][is_unaffected],
                    exact[result_name][is_unaffected],
                    result_name,
                    description,
                )
                if math.isnan(value):
                    assert actual[affected[result_name]].isnan().any(-1).all(), description


def assert_nan_where_reference_is(masked, name):
    call, dout, _ = poison_input(masked, torch.randn_like(masked.call["q"]), name, math.nan)
    exact = compute_results(call.to(torch.float64), dout, reference)
    for result_name, actual in compute_results(call, dout).items():
        assert torch.equal(actual.isnan(), exact[result_name].isnan()), result_name


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
@pytest.mark.parametrize("make_mask", MASKS)
def test_reference_and_kernels_agree_on_which_elements_are_nan(make_mask, name):
    assert_nan_where_reference_is(make_mask(*SIZES[1], torch.float32), name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_nan_stays_in_its_document_on_every_backend(name, size, dtype):
    assert_nan_where_reference_is(make_documents(*size, dtype), name)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("layout", [DENSE, PAGED], ids=str)
@pytest.mark.parametrize(("query_count", "key_count"), [*SIZES, (2, 1500)])
def test_visible_value_keeps_its_sign_and_channel(
    check_accuracy, query_count, key_count, layout, value, dtype
):
    """Key 0 is poisoned because the kernels also load it in place of the keys that `key_mask` masks."""
    qs, ks, vs = (
        [randn(length, heads, DIM, dtype=dtype)]
        for length, heads in ((query_count, HEADS), (key_count, KV_HEADS), (key_count, KV_HEADS))
    )
    vs[0][0, 0, 1] = vs[0][-1, 1, CHANNEL] = value
    key_mask = torch.ones(1, -(-key_count // 16) * 16 if layout.page_size else key_count, dtype=torch.bool)
    key_mask[0, 5] = False
    check_accuracy(
        Call("attention", **layout.make_arguments(qs, ks, vs), causal=True, key_mask=key_mask),
        gradients=False,
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("query_count", [1, 4, 40])
@pytest.mark.parametrize("is_boolean", [True, False])
def test_key_masked_only_by_bias_may_be_nonfinite(is_boolean, query_count, dtype):
    visible = torch.arange(70) % 7 != 6
    call = make_call(
        query_count, 70, dtype, sinks=randn(HEADS), bias=visible if is_boolean else visible.float().log()
    )
    checker = AccuracyChecker(call)
    for value in (math.nan, math.inf, torch.finfo(dtype).max):
        poisoned = call.replace(
            **{name: call[name].masked_fill(~visible[:, None, None], value) for name in "kv"}
        )
        for isa in backend.iterate_isas():
            checker.assert_accurate(poisoned.evaluate(), f"{value} on {isa}")


@pytest.mark.cpu_only
@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("query_count", "key_count"), [(3, 1200), (300, 300)])
@pytest.mark.parametrize("make_mask", [make_documents, make_additive_bias])
def test_same_bits_at_any_thread_count(make_mask, query_count, key_count):
    masked = make_mask(query_count, key_count, torch.bfloat16)
    call, dout, _ = poison_input(masked, torch.randn_like(masked.call["q"]), "v", math.inf)
    torch.set_num_threads(1)
    expected = compute_results(call, dout)
    torch.set_num_threads(5)
    for result_name, actual in compute_results(call, dout).items():
        assert_same_bits(actual, expected[result_name], result_name)
