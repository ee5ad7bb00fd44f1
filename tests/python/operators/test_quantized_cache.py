"""Attention over int8 and fp8 KV caches, against fp64 on the dequantized values."""

from dataclasses import replace

import pytest
import torch

import backend
import support
import treadle
from operators import layouts
from operators.catalog import NSA_CONFIG
from operators.harness import Call, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout
from operators.quantized_caches import FORMATS, poison_elements, poison_scales, quantize_caches
from treadle import reference

BF16 = torch.bfloat16
every_format = pytest.mark.parametrize("format", FORMATS)
decode_and_prefill = pytest.mark.parametrize("query_count", [2, 150], ids=["decode", "prefill"])


def make_call(format, lengths, heads=(4, 2), dims=(32, 32), dtype=BF16, **options):
    return quantize_caches(layouts.make_attention_call(lengths, heads, dims, dtype, **options), format)


def add_outliers(call):
    """Gives tokens and heads scales of either sign that differ by up to 2^8."""
    for cache, max_exponent in ((call["k"], 1), (call["v"], 4)):
        exponents = torch.rand(cache.scales.shape) * 2 * max_exponent - max_exponent
        cache.scales.mul_(exponents.exp2() * torch.randn(exponents.shape).sign())
    return call


@every_format
@pytest.mark.parametrize("dtype", support.DTYPES)
@pytest.mark.parametrize(
    "layout", [replace(DENSE, padding=3), Layout("BNSD"), PACKED, PAGED, Layout("BNSD", page_size=5)], ids=str
)
def test_every_layout_is_accurate(check_accuracy, format, dtype, layout):
    lengths = [(1, 1100), (3, 130), (70, 141), (2, 0), (1, 1)]
    call = make_call(format, lengths, dims=(64, 40), dtype=dtype, layout=layout, causal=True)
    check_accuracy(add_outliers(call))


@every_format
@pytest.mark.parametrize("group_size", [*range(1, 10), 16])
def test_decoding_is_accurate_for_every_group_size(check_accuracy, format, group_size):
    lengths = [(1, 128 + group_size), (1, group_size)]
    check_accuracy(add_outliers(make_call(format, lengths, (3 * group_size, 3), (128, 64))))


@every_format
@decode_and_prefill
@pytest.mark.parametrize("dims", [(1, 3), (17, 95), (80, 96), (576, 512), (1024, 1024)], ids=str)
def test_head_dimensions_are_accurate(check_accuracy, format, query_count, dims):
    check_accuracy(make_call(format, [(query_count, 67)], (2, 1), dims))


@every_format
@decode_and_prefill
@pytest.mark.parametrize(
    "option", ["window", "modifiers", "head_bias", "shared_bias", "key_mask", "key_range"]
)
def test_options_are_accurate(check_accuracy, format, query_count, option):
    options = {
        "window": {"window": (140, 0), "sinks": randn(4), "scale": -0.1},
        "modifiers": {"softcap": 2.0, "alibi_slopes": reference.alibi_slopes(4)},
        "head_bias": {"bias": randn(1, 4, query_count, 300, dtype=BF16)},
        "shared_bias": {"bias": torch.arange(300) >= 200},
        "key_mask": {"key_mask": torch.rand(1, 300) < 0.5},
        "key_range": {"key_range": torch.randint(150, (1, query_count, 2)) + torch.tensor([0, 150])},
    }[option]
    check_accuracy(make_call(format, [(query_count, 300)], **options))


@every_format
@decode_and_prefill
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_dropout_drops_the_same_weights_as_with_a_float_cache(isa, format, query_count, dtype):
    call = make_call(format, [(query_count, 200)], dtype=dtype, dropout_p=0.3, return_lse=False)
    values = {name: reference.dequantize_tensor(call[name]) for name in "kv"}
    torch.manual_seed(3)
    (expected,) = call.replace(q=call["q"].float(), **values).run()
    torch.manual_seed(3)
    support.assert_output_accurate(call.run()[0], expected.double(), unfused=lambda: expected * (1 + 2**-8))


@every_format
@pytest.mark.parametrize("layout", [DENSE, PAGED], ids=str)
@pytest.mark.parametrize(("heads", "list_heads"), [((4, 2), 2), ((4, 2), 4), ((16, 1), 1)], ids=str)
def test_sparse_attention_is_accurate(check_accuracy, format, layout, heads, list_heads):
    call = layouts.make_sparse_call(
        [(20, 300), (3, 77)], 24, list_heads=list_heads, count=9, heads=heads, dtype=BF16, layout=layout
    )
    check_accuracy(add_outliers(quantize_caches(call.replace(causal=True), format)))


@every_format
@decode_and_prefill
@pytest.mark.parametrize("layout", [DENSE, PAGED], ids=str)
def test_compressed_attention_is_accurate(check_accuracy, format, query_count, layout):
    lengths = [(query_count, 4500 if query_count == 2 else 600), (query_count, 160)]
    call = layouts.make_random_compressed_call(
        lengths, NSA_CONFIG, dtype=BF16, layout=layout, return_scores=True
    )
    check_accuracy(quantize_caches(call, format))


@every_format
def test_nsa_attention_is_accurate(check_accuracy, format):
    call = layouts.make_nsa_call([(2, 200), (2, 50)], NSA_CONFIG, layout=PAGED)
    check_accuracy(quantize_caches(call, format))


@every_format
@decode_and_prefill
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("mask", ["causal", "bias", "key_mask"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_reaches_only_the_rows_that_see_it(check_accuracy, format, query_count, dtype, mask, name):
    is_visible = torch.arange(171) != 170
    options = {"causal": True, "bias": is_visible, "key_mask": is_visible[None]}
    call = make_call(format, [(query_count, 171)], (6, 3), dtype=dtype, **{mask: options[mask]})
    poison_scales(call[name], (0, 170, 0))
    if format == "fp8":
        poison_elements(call[name], (0, 170, 1, 5))
    check_accuracy(call)
    assert call.run()[0].isnan().any() == (mask == "causal")


@every_format
def test_unmasked_nan_scale_propagates(check_accuracy, format):
    call = make_call(format, [(1, 128)])
    poison_scales(call["v"], (0, 9, 1))
    check_accuracy(call)
    assert call.run()[0].isnan().all(-1).flatten().tolist() == [False, False, True, True]


@every_format
@decode_and_prefill
def test_every_code_is_decoded(check_accuracy, format, query_count):
    """Includes -128 and the fp8 subnormals, which `quantize_tensor` produces never and rarely."""
    call = make_call(format, [(query_count, 64)], dtype=torch.float32)
    for name in "kv":
        codes = torch.randperm(call[name].data.numel()).view(call[name].shape) % 256 - 128
        is_nan = (codes & 0x7F == 0x7F) & (format == "fp8")
        call[name].data.view(torch.int8).copy_(codes.masked_fill(is_nan, 1))
    check_accuracy(call)
    check_accuracy(call.to(BF16))


def make_hard_qkv(case, query_count):
    """Returns inputs for which rounded queries or probabilities would break the accuracy rule."""
    q, k, v = randn(1, query_count, 8, 64), randn(1, 1100, 2, 64), randn(1, 1100, 2, 64)
    if case == "query_outlier":  # It multiplies zeros, so the scores depend on the smallest elements.
        q[:, :, :4, 0], k[:, :, 0, 0] = 3e4, 0
    elif case == "large_keys":
        q[..., 0], k[..., 1:] = 300, k[..., 1:] * 30
        k[..., 0] = 0
    elif case == "cancelling_values":
        k[:, 1::2], v[:, 1::2] = k[:, ::2], -v[:, ::2] * 1.001
    elif case == "dominant_key":  # The other keys have equal probabilities, too small for 16 bits.
        q, k, v = torch.ones_like(q), torch.zeros_like(k), v + 3
        k[:, ::128] = 1.4
        v[:, ::128] = torch.tensor([1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 1.0, -1.0, 0.0]).view(9, 1, 1) * 5
    elif case == "tiny_values":
        v *= 1e-30
    return q.to(BF16), k, v


@every_format
@pytest.mark.parametrize("query_count", [1, 64], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    "case", ["query_outlier", "large_keys", "cancelling_values", "dominant_key", "tiny_values"]
)
def test_hard_inputs_are_accurate(check_accuracy, format, query_count, case):
    q, k, v = make_hard_qkv(case, query_count)
    check_accuracy(quantize_caches(Call("attention", q=q, k=k, v=v), format))


def test_compressed_attention_is_accurate_where_values_cancel(check_accuracy):
    q, k, v = make_hard_qkv("cancelling_values", 1)
    call = layouts.make_compressed_call((list(q), list(k), list(v)), [4404], NSA_CONFIG, return_scores=True)
    check_accuracy(quantize_caches(call, "int8"))


def test_largest_integer_sums_do_not_overflow(check_accuracy):
    elements = torch.full((1, 511, 1, 576), -128, dtype=torch.int8)
    cache = treadle.QuantizedTensor(elements, torch.full((1, 511, 1, 1), 1e-4), "int8")
    q = torch.full((1, 1, 2, 576), 1.99, dtype=BF16)
    check_accuracy(Call("attention", q=q, k=cache, v=cache, return_lse=True))


@every_format
@pytest.mark.parametrize("query_count", [1, 64], ids=["decode", "prefill"])
@pytest.mark.parametrize("case", ["random", "query_outlier", "cancelling_values", "masked_nan"])
def test_thread_count_changes_no_bits(format, query_count, case):
    q, k, v = make_hard_qkv(case, query_count)
    call = quantize_caches(Call("attention", q=q, k=k, v=v, return_lse=True), format)
    if case == "masked_nan":
        call = call.replace(bias=torch.arange(1100) != 700)
        (poison_elements if format == "fp8" else poison_scales)(call["v"], (0, 700, 1))
    for isa in backend.iterate_isas():
        torch.set_num_threads(1)
        expected = call.evaluate()
        torch.set_num_threads(5)
        call.evaluate().assert_same_bits(expected, isa)


@every_format
def test_autocast_converts_only_the_queries(format):
    call = make_call(format, [(2, 50)], dtype=torch.float32, return_lse=False)
    with torch.autocast("cpu", BF16):
        (actual,) = call.run()
    support.assert_same_bits(actual, call.to(BF16).run()[0])


def test_backward_pass_is_rejected():
    call = make_call("int8", [(2, 50)], return_lse=False)
    out = treadle.attention(call["q"].requires_grad_(), call["k"], call["v"])
    with pytest.raises(ValueError, match="a call with quantized k and v has no gradient"):
        out.sum().backward()


def make_cache(format, **options):
    return reference.quantize_tensor(torch.ones(1, 6, 2, 32), format, **options)


@pytest.mark.parametrize(
    ("make_k", "error", "message"),
    [
        (lambda: torch.ones(1, 6, 2, 32), TypeError, "must both be quantized or both be float, but only v"),
        (lambda: make_cache("int8").data, TypeError, "must both be quantized or both be float, but only v"),
        (lambda: make_cache("fp8"), TypeError, "v must be float8_e4m3fn, but is int8"),
        (lambda: make_cache("mxfp4"), ValueError, "k must have the format 'int8' or 'fp8', but has 'mxfp4'"),
        (
            lambda: make_cache("int8", block_shape=(1, 16)),
            ValueError,
            r"k_scales must have shape \(1, 6, 2, 1\), but has \(1, 6, 2, 2\)",
        ),
        (
            lambda: make_cache("int8", scale_dtype=torch.float8_e8m0fnu),
            TypeError,
            "k_scales must be float32, but is float8_e8m0fnu",
        ),
    ],
)
def test_invalid_cache_is_rejected(make_k, error, message):
    with pytest.raises(error, match=f"attention: .*{message}"):
        treadle.attention(torch.ones(1, 1, 2, 32), make_k(), make_cache("int8"))
