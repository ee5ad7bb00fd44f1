"""Each option of `attention` alone and in random combinations, forward and backward."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from operators.harness import AccuracyChecker, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_attention_call
from support import DTYPES, assert_same_bits

B, H, SQ, SK = 2, 4, 70, 290

OPTIONS = {
    "scale": lambda: {"scale": 0.3},
    "zero scale": lambda: {"scale": 0.0},
    "negative scale": lambda: {"scale": -0.2},
    "left window": lambda: {"window": (130, None)},
    "right window": lambda: {"window": (None, 5)},
    "two-sided window": lambda: {"window": (20, 33)},
    "diagonal only": lambda: {"window": (0, 0), "sinks": randn(H)},
    "causal overrides the right window": lambda: {"window": (40, 40), "causal": True},
    "window beyond int32": lambda: {"window": (2**40, 2**62)},
    "bf16 sinks": lambda: {"sinks": randn(H, dtype=torch.bfloat16) + 4},
    "fp16 sinks": lambda: {"sinks": randn(H, dtype=torch.float16) + 4},
    "fp64 sinks": lambda: {"sinks": randn(H, dtype=torch.float64) + 4},
    "extreme sinks": lambda: {"sinks": torch.tensor([-math.inf, -1e30, 100, 0])},
    "alibi": lambda: {"alibi_slopes": torch.rand(H) / 4},
    "alibi per sequence": lambda: {"alibi_slopes": torch.rand(B, H) / 4, "causal": True},
    "small softcap": lambda: {"softcap": 0.8},
    "large softcap": lambda: {"softcap": 50.0},
    "sinks are neither scaled nor capped": lambda: {"softcap": 1.5, "scale": 0.5, "sinks": randn(H) + 6},
    "bias is not capped": lambda: {"softcap": 1.5, "bias": 3 * randn(SK)},
    "bias with -inf": lambda: {"bias": randn(SK).masked_fill(torch.arange(SK) < 200, -math.inf)},
    "key mask": lambda: {"key_mask": torch.rand(B, SK) < 0.5},
    "left padding": lambda: {"key_mask": torch.arange(SK) >= torch.tensor([[130], [SK]]), "causal": True},
}


def make_prefill_and_decode_calls(dtype, **options):
    return [make_attention_call([(query_count, SK)] * B, dtype=dtype, **options) for query_count in (SQ, 2)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("option", OPTIONS)
def test_accuracy_of_each_option(check_accuracy, option, dtype):
    options = OPTIONS[option]()
    # A sink gradient that is rounded to 16 bits cannot meet the tolerance of a more precise dtype.
    has_lower_precision_sinks = options.get("sinks", randn(0)).dtype not in (
        dtype,
        torch.float32,
        torch.float64,
    )
    for call in make_prefill_and_decode_calls(dtype, **options):
        check_accuracy(call, gradients=not has_lower_precision_sinks)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["input dtype", "fp32", "bool"])
@pytest.mark.parametrize(
    "shape", [(B, H, SQ, SK), (B, 1, SQ, SK), (H, SQ, SK), (SQ, SK), (B, 1, 1, SK), (H, SQ, 1)], ids=str
)
def test_bias_broadcasts(check_accuracy, shape, kind, dtype):
    bias = {"input dtype": randn(*shape, dtype=dtype), "fp32": randn(*shape), "bool": randn(*shape) > 0}[kind]
    check_accuracy(make_attention_call([(SQ, SK)] * B, dtype=dtype, bias=bias, causal=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [1, H])
@pytest.mark.parametrize("query_count", [1, SQ])
def test_bias_with_zero_and_masked_tiles_keeps_isolated_scores(check_accuracy, query_count, heads, dtype):
    bias = torch.zeros(1, heads, query_count, 1700)
    bias[..., 512:1536] = -torch.inf
    bias[:, -1, -1, [1023, 1699]] = 5.0
    check_accuracy(make_attention_call([(query_count, 1700)], dtype=dtype, bias=bias))


def test_bias_combines_with_seqused(check_accuracy):
    check_accuracy(make_attention_call([(SQ, 100), (30, SK)], bias=randn(B, H, SQ, SK), causal=True))


def make_random_key_ranges(lengths):
    """Returns a `(query_count, 2)` tensor per sequence. The ranges are independent, and may be empty."""
    return [
        torch.randint(key_count + 1, (query_count, 2), dtype=torch.int32).sort().values
        for query_count, key_count in lengths
    ]


def make_random_key_mask(call, layout):
    if layout.page_size:
        return torch.rand(len(call["block_table"]), call["block_table"].shape[1] * layout.page_size) < 0.7
    return torch.rand(call["k"].shape[:-2]) < 0.7


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [DENSE, PACKED, PAGED], ids=str)
def test_key_range_and_mask_are_relative_to_each_sequence(check_accuracy, layout, dtype):
    lengths = [(SQ, SK), (1, 600), (33, 20)]
    call = make_attention_call(lengths, dtype=dtype, layout=layout)
    check_accuracy(call.replace(key_range=layout.store(make_random_key_ranges(lengths), fill_value=0)))
    check_accuracy(call.replace(key_mask=make_random_key_mask(call, layout)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["chunks", "prefix"])
def test_key_range_expresses_chunked_and_prefix_masks(check_accuracy, pattern, dtype):
    token = torch.arange(SK)
    lo, hi = {"chunks": (token // 100 * 100, token + 1), "prefix": (0 * token, (token + 1).clamp(min=140))}[
        pattern
    ]
    check_accuracy(
        make_attention_call([(SK, SK)], dtype=dtype, key_range=torch.stack([lo, hi], dim=-1)[None])
    )


@pytest.mark.usefixtures("isa")
def test_return_lse_does_not_change_the_output():
    for call in make_prefill_and_decode_calls(torch.bfloat16, causal=True):
        assert_same_bits(call.run()[0], call.replace(return_lse=False).run()[0])


@pytest.mark.parametrize("unused_index", [0, 1], ids=["lse alone", "out alone"])
def test_gradients_from_out_or_lse_alone(unused_index):
    call = make_attention_call([(SQ, SK)], causal=True, sinks=randn(H), bias=randn(SQ, SK))

    def detach_unused_result(function):
        return lambda **arguments: tuple(
            x.detach() if i == unused_index else x for i, x in enumerate(function(**arguments))
        )

    checker = AccuracyChecker(call)
    checker.reference_function = detach_unused_result(checker.reference_function)
    checker.assert_accurate(call.evaluate(detach_unused_result(call.get_function())), "attention")


def make_optional(strategy):
    return st.none() | strategy


@settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 9) | st.integers(0, 80), st.integers(0, 600)), max_size=3),
    group_size=st.integers(1, 5),
    dims=st.tuples(st.integers(8, 70), st.integers(16, 70)),
    dtype=st.sampled_from(DTYPES),
    layout=st.builds(
        Layout, st.sampled_from(["BSND", "BNSD", "TND"]), make_optional(st.integers(1, 70)), st.integers(0, 2)
    ),
    causal=st.booleans(),
    window=st.tuples(make_optional(st.integers(3, 300)), make_optional(st.integers(0, 40))),
    softcap=make_optional(st.sampled_from([2.0, 30.0])),
    extras=st.sets(st.sampled_from(["sinks", "alibi_slopes", "bias", "key_mask", "key_range"])),
)
def test_accuracy_of_random_option_combinations(
    check_accuracy, lengths, group_size, dims, dtype, layout, causal, window, softcap, extras
):
    torch.manual_seed(0)
    # The last sequence provides enough elements for stable error norms.
    lengths, heads = [*lengths, (24, 60)], 2 * group_size
    call = make_attention_call(
        lengths, (heads, 2), dims, dtype, layout, causal=causal, window=window, softcap=softcap
    )
    options = {
        "sinks": randn(heads),
        "alibi_slopes": torch.rand(len(lengths), heads) / 8,
        "key_mask": make_random_key_mask(call, layout),
        "key_range": layout.store(make_random_key_ranges(lengths), fill_value=0),
    }
    if not layout.is_packed and not layout.page_size:
        options["bias"] = randn(heads, call["q"].shape[1], call["k"].shape[1], dtype=dtype)
    check_accuracy(call.replace(**{name: value for name, value in options.items() if name in extras}))
