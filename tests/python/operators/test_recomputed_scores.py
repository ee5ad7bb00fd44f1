"""The backward pass recomputes the forward pass's scores consistently, at any magnitude.

Each row's probabilities sum to 1, so with `loss = out.sum()` each channel of dV sums to the row count.
"""

import pytest
import torch

import backend
import treadle
from operators.harness import Call, make_int32, randn
from support import DTYPES, GRADIENT_TOLERANCES

KEY_COUNT, DIM = 200, 64
BATCH_SIZE = 4  # independent samples per test

pytestmark = [pytest.mark.cpu_only, pytest.mark.parametrize("dtype", DTYPES)]


def make_inputs(query_count, head_count, dtype, key_count=KEY_COUNT):
    q = 1000 * randn(BATCH_SIZE, query_count, head_count, DIM)
    k = 1000 * randn(BATCH_SIZE, key_count, 1, DIM)
    v = randn(BATCH_SIZE, key_count, 1, DIM)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype)}


def assert_probabilities_sum_to_one(call, value_label="v"):
    row_count = call["q"].shape[1] * call["q"].shape[2]
    for isa in backend.iterate_isas():
        dv = call.evaluate(upstream=[torch.ones_like(call["q"])]).gradients[value_label]
        error = (dv.double().sum(1) / row_count - 1).abs().max()
        assert error <= GRADIENT_TOLERANCES[call.dtype], isa


@pytest.mark.parametrize(
    ("query_count", "head_count"), [(1, 1), (1, 3), (4, 2), (1, 12), (16, 1), (70, 1), (130, 2)]
)
def test_dense_probabilities_sum_to_one(query_count, head_count, dtype):
    assert_probabilities_sum_to_one(Call("attention", **make_inputs(query_count, head_count, dtype)))


@pytest.mark.parametrize("query_count", [1, 24])
def test_single_key_has_probability_one(query_count, dtype):
    assert_probabilities_sum_to_one(Call("attention", **make_inputs(query_count, 1, dtype, key_count=1)))


@pytest.mark.parametrize("query_count", [1, 12])
def test_probabilities_sum_to_one_when_large_terms_cancel(query_count, dtype):
    """The scores are small although their terms are large, so they depend on the order of summation."""
    inputs = make_inputs(query_count, 1, dtype)
    half = DIM // 2
    inputs["q"][..., half:], inputs["k"][..., half:] = inputs["q"][..., :half], -inputs["k"][..., :half]
    assert_probabilities_sum_to_one(Call("attention", **inputs))
    assert_probabilities_sum_to_one(
        Call(
            "sparse_attention",
            **inputs,
            block_indices=make_int32([0, 2]).expand(BATCH_SIZE, query_count, 1, 2),
            block_size=16,
        )
    )


@pytest.mark.parametrize(
    ("query_count", "head_count", "list_heads"),
    [(1, 1, 1), (45, 1, 1), (45, 3, 1), (9, 12, 1), (9, 12, 12), (5, 20, 1)],
)
def test_sparse_probabilities_sum_to_one(query_count, head_count, list_heads, dtype):
    block_indices = torch.randint(4, (BATCH_SIZE, query_count, list_heads, 3))
    assert_probabilities_sum_to_one(
        Call(
            "sparse_attention",
            **make_inputs(query_count, head_count, dtype),
            block_indices=block_indices,
            block_size=40,
            causal=True,
        )
    )


@pytest.mark.parametrize(("query_count", "head_count"), [(1, 4), (1, 16), (25, 3)])
def test_compressed_probabilities_sum_to_one(query_count, head_count, dtype):
    q, k, v = make_inputs(query_count, head_count, dtype).values()
    cfg = treadle.nsa.Config(compress_block=1, compress_stride=1)
    call = Call(
        "nsa.compressed_attention",
        q=q,
        k_cmp=k,
        v_cmp=v,
        cfg=cfg,
        seqlens=make_int32([KEY_COUNT] * BATCH_SIZE),
    )
    assert_probabilities_sum_to_one(call, "v_cmp")


def test_probabilities_sum_to_one_after_fp32_fallback(dtype):
    """Nearly subnormal outputs make the forward pass recompute the query tile in fp32."""
    inputs = make_inputs(40, 1, dtype)
    inputs["v"] *= 1e-30
    assert_probabilities_sum_to_one(Call("attention", **inputs))
