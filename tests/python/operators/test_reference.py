"""All other tests rely on the reference and the accuracy rule, so these check them independently."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import support
from operators.harness import Call, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_attention_call, make_random_qkv
from treadle import reference


def test_attention_agrees_with_pytorch():
    call = make_attention_call([(40, 40)] * 2, dtype=torch.float64, causal=True, return_lse=False)
    q, k, v = (call[name].transpose(1, 2) for name in "qkv")
    expected = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(reference.attention(**call.arguments), expected)


def test_attention_has_the_same_jacobian_in_forward_and_reverse_mode():
    qkv = [randn(1, 4, 2, 3, dtype=torch.float64) for _ in range(3)]

    def attend(*tensors):
        return reference.attention(*tensors, causal=True)

    expected = torch.autograd.functional.jacobian(attend, tuple(qkv))
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        torch.testing.assert_close(transform(attend, argnums=(0, 1, 2))(*qkv), expected)


def test_attention_agrees_with_the_formula_term_by_term():
    q, k, v = (x[0] for x in make_random_qkv([(5, 9)], dims=(3, 2), dtype=torch.float64))
    sinks, slopes, bias = randn(4).double(), torch.rand(4).double(), randn(4, 5, 9).double()
    options = {"scale": 0.7, "softcap": 2.0, "window": (3, 1), "return_lse": True}
    out, lse = reference.attention(
        q[None], k[None], v[None], sinks=sinks, alibi_slopes=slopes, bias=bias, **options
    )
    for i, h in torch.cartesian_prod(torch.arange(5), torch.arange(4)).tolist():
        p, denominator, numerator = i + 9 - 5, math.exp(sinks[h]), 0
        for j in range(p - 3, min(p + 1, 8) + 1):
            capped = 2 * math.tanh(0.7 * (q[i, h] @ k[j, h // 2]) / 2)
            weight = math.exp(capped + bias[h, i, j] - slopes[h] * abs(p - j))
            denominator, numerator = denominator + weight, numerator + weight * v[j, h // 2]
        torch.testing.assert_close(out[0, i, h], numerator / denominator)
        assert lse[0, h, i].item() == pytest.approx(math.log(denominator))


@pytest.mark.parametrize("layout", [DENSE, PACKED, PAGED, Layout("TND", page_size=3, padding=2)], ids=str)
def test_layouts_hold_the_same_sequences(layout):
    qs, ks, vs = make_random_qkv([(5, 40), (0, 3), (7, 0), (9, 9)], dtype=torch.float64)
    out = Call("attention", **layout.make_arguments(qs, ks, vs), causal=True).run(reference.attention)[0]
    for stored, q, k, v in zip(layout.load(out, qs), qs, ks, vs, strict=True):
        torch.testing.assert_close(stored, reference.attention(q[None], k[None], v[None], causal=True)[0])


@pytest.mark.parametrize("dtype", support.HALF_DTYPES)
def test_accuracy_rule_allows_at_most_twice_the_rounding_error(dtype):
    exact = torch.randn(10_000, dtype=torch.float64)
    noise = torch.randn_like(exact) * exact * support.compute_rms(exact.to(dtype) - exact)
    support.assert_output_accurate((exact + 1.5 * noise).to(dtype), exact)
    with pytest.raises(AssertionError):
        support.assert_output_accurate((exact + 2 * noise).to(dtype), exact)


@pytest.mark.parametrize("wrong_value", [math.nan, math.inf, 1.01])
def test_accuracy_rule_detects_one_wrong_element(wrong_value):
    exact = torch.ones(1000, dtype=torch.float64)
    actual = exact.float().index_fill(0, torch.tensor(7), wrong_value)
    with pytest.raises(AssertionError):
        support.assert_output_accurate(actual, exact)
    with pytest.raises(AssertionError):
        support.assert_lse_accurate(actual, exact)
    with pytest.raises(AssertionError):
        support.assert_gradient_accurate(actual, exact, unfused=exact.float())
