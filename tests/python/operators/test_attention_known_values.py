"""Small inputs with closed-form results, for edge cases that attention kernels often get wrong."""

import math

import pytest
import torch

from operators.harness import make_int32, randn
from support import DTYPES, assert_output_accurate


def make_sequence(*values, dtype=torch.float32):
    """Returns `values` with shape `(1, length, 1, 1)`. With a head_dim of 1 the default scale is 1."""
    return torch.tensor(values, dtype=dtype).view(1, -1, 1, 1)


def make_zero_sequence(length, dtype=torch.float32):
    return make_sequence(*[0] * length, dtype=dtype)


def approximate_values(x):
    return pytest.approx(x.flatten().tolist(), abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sink_adds_to_the_softmax_denominator(library, dtype):
    sinks = torch.zeros(1, requires_grad=True)
    q, k, v = make_zero_sequence(1, dtype), make_zero_sequence(1, dtype), make_sequence(1, dtype=dtype)
    out, lse = library.attention(q, k, v, sinks=sinks, return_lse=True)
    out.sum().backward()
    assert (out.item(), lse.item(), sinks.grad.item()) == pytest.approx((0.5, math.log(2), -0.25))


@pytest.mark.parametrize("group_size", [5, 19, 83])
def test_each_head_of_a_gqa_group_uses_its_own_sink(library, group_size):
    sinks = torch.linspace(-3, 3, 2 * group_size)
    q, k, v = torch.zeros(1, 30, 2 * group_size, 1), torch.zeros(1, 1, 2, 1), torch.ones(1, 1, 2, 1)
    out = library.attention(q, k, v, sinks=sinks)
    torch.testing.assert_close(out[0, :, :, 0], torch.sigmoid(-sinks).expand(30, -1))


def test_window_bound_is_inclusive(library):
    out = library.attention(
        make_zero_sequence(4), make_zero_sequence(4), make_sequence(0, 1, 2, 3), causal=True, window=(1, 0)
    )
    assert approximate_values(out) == [0, 0.5, 1.5, 2.5]


def test_two_sided_window_covers_both_neighbors(library):
    out = library.attention(
        make_zero_sequence(5), make_zero_sequence(5), make_sequence(0, 1, 2, 3, 4), window=(1, 1)
    )
    assert approximate_values(out) == [0.5, 1, 2, 3, 3.5]


def test_causal_mask_aligns_bottom_right(library):
    out = library.attention(make_zero_sequence(5), make_zero_sequence(2), make_sequence(1, 3), causal=True)
    assert approximate_values(out) == [0, 0, 0, 1, 2]


@pytest.mark.parametrize("kind", ["bool", "-inf"])
def test_fully_masked_row_has_zero_output_and_finite_gradients(library, kind):
    q, k, v = (randn(1, 4, 1, 8).requires_grad_() for _ in range(3))
    visible = (torch.arange(4) != 2)[:, None].expand(4, 4)
    out, lse = library.attention(
        q, k, v, bias=visible if kind == "bool" else visible.float().log(), return_lse=True
    )
    out.sum().backward()
    assert (out[0, 2] == 0).all()
    assert lse[0, 0, 2] == -math.inf
    assert (q.grad[0, 2] == 0).all()
    assert all(x.grad.isfinite().all() for x in (q, k, v))


@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("query_count", [1, 20])
def test_huge_finite_bias_does_not_mask(library, query_count, bias):
    v = make_sequence(1, 2, 3, 6).requires_grad_()
    out = library.attention(
        make_zero_sequence(query_count), make_zero_sequence(4), v, bias=torch.full((query_count, 4), bias)
    )
    out[0, 0].sum().backward()
    assert approximate_values(out) == [3] * query_count
    assert approximate_values(v.grad) == [0.25] * 4


@pytest.mark.parametrize("score", [-1e5, 1e5])
@pytest.mark.parametrize("query_count", [1, 20])
def test_extreme_scores_do_not_overflow_or_underflow(library, query_count, score):
    v = make_sequence(1, 3).requires_grad_()
    out = library.attention(make_sequence(*[1] * query_count), make_sequence(score, score), v)
    out[0, 0].sum().backward()
    assert approximate_values(out) == [2] * query_count
    assert approximate_values(v.grad) == [0.5] * 2


def test_nan_in_unused_cache_slots_is_ignored(library):
    k, v = make_sequence(1, *[math.nan] * 3), make_sequence(7, *[math.nan] * 3)
    assert approximate_values(
        library.attention(make_sequence(1), k, v, block_table=make_int32([[0]]), seqused_k=make_int32([1]))
    ) == [7]


def test_nan_in_masked_keys_is_ignored(library):
    q, k, v = make_sequence(0.5), make_sequence(1, 2, 3, math.nan), make_sequence(4, 5, 6, math.nan)
    out = library.attention(q, k, v, key_mask=torch.tensor([[True, True, True, False]]))
    torch.testing.assert_close(out, library.attention(q, k[:, :3], v[:, :3]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_query_gives_nan_output_and_lse(library, dtype):
    kv = make_sequence(1, 2, 3, 4, dtype=dtype)
    out, lse = library.attention(make_sequence(math.nan, dtype=dtype), kv, kv, return_lse=True)
    assert out.isnan().all()
    assert lse.isnan().all()


def test_strided_channels_match_contiguous(library):
    q, k, v = (randn(1, 6, 1, 40)[..., ::5] for _ in range(3))
    expected = library.attention(q.contiguous(), k.contiguous(), v.contiguous())
    torch.testing.assert_close(library.attention(q, k, v), expected)


def test_unused_packed_tail_has_zero_output_and_gradients(library):
    q, k, v = (randn(7, 1, 8).requires_grad_() for _ in range(3))
    out = library.attention(q, k, v, cu_seqlens_q=make_int32([0, 2, 5]), cu_seqlens_k=make_int32([0, 2, 5]))
    out.sum().backward()
    for x in (out, q.grad, k.grad, v.grad):
        assert (x[5:] == 0).all()
        assert (x[:5] != 0).all()


def test_lse_gradient_matches_closed_form(library):
    q, k, v = randn(1, 5, 1, 8).requires_grad_(), randn(1, 9, 1, 8), randn(1, 9, 1, 8)
    library.attention(q, k, v, scale=0.4, return_lse=True)[1].sum().backward()
    q_rows, k_rows = q.detach()[0, :, 0].double(), k[0, :, 0].double()
    assert_output_accurate(q.grad[0, :, 0], 0.4 * (0.4 * q_rows @ k_rows.T).softmax(-1) @ k_rows)
