"""Attention, forward and backward, in every dense, packed and paged layout."""

import math

import pytest
import torch

from operators.harness import Call, make_int32, randn
from operators.layouts import DENSE, PACKED, Layout, make_attention_call, make_random_qkv
from support import DTYPES

# (query_count, key_count) of each sequence, and the number of padding tokens after each.
BATCHES = {
    "variable": ([(70, 70), (1, 150), (19, 133), (30, 11)], 0),
    "truncated": ([(33, 129), (2, 40), (50, 50)], 7),
    "empty": ([(0, 0), (40, 140), (0, 20), (6, 0), (3, 17), (0, 0)], 0),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])
@pytest.mark.parametrize("order", ["BSND", "BNSD", "TND"])
@pytest.mark.parametrize("has_sinks", [False, True], ids=["plain", "sinks"])
def test_accuracy_across_layouts_lengths_and_sinks(check_accuracy, has_sinks, order, page_size, batch, dtype):
    lengths, padding = BATCHES[batch]
    layout, sinks = Layout(order, page_size, padding), 2 * randn(6) if has_sinks else None
    check_accuracy(make_attention_call(lengths, (6, 2), dtype=dtype, layout=layout, causal=True, sinks=sinks))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("page_size", [1, 3, 17, 128, 200, 1000])
def test_accuracy_at_any_page_size(check_accuracy, page_size, dtype):
    lengths, layout = [(1, 700), (40, 300), (2, 128), (4, 1)], Layout("TND", page_size)
    check_accuracy(make_attention_call(lengths, dtype=dtype, layout=layout, causal=True, window=(600, None)))


def test_sequences_may_share_pages(check_accuracy):
    q, k, v = randn(3, 2, 4, 32), randn(5, 16, 2, 32), randn(5, 16, 2, 32)
    table = make_int32([[4, 1, 0], [4, 1, 2], [4, 4, 4]])
    check_accuracy(
        Call("attention", q=q, k=k, v=v, block_table=table, seqused_k=make_int32([40, 48, 35]), causal=True)
    )


@pytest.mark.parametrize("layout", [Layout(padding=3), Layout("TND", padding=3)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("isa")
def test_padding_rows_are_zero(layout, dtype):
    call = make_attention_call(
        [(20, 150), (0, 4), (70, 9), (3, 0)], dtype=dtype, layout=layout, sinks=randn(4)
    )
    evaluation = call.evaluate()
    out, lse = evaluation.results
    is_padding = call["q"].isnan().all(-1)
    assert (out[is_padding] == 0).all()
    assert (lse.mT[is_padding] == -math.inf).all()
    for name in "qkv":
        assert (evaluation.gradients[name][call[name].isnan()] == 0).all()


@pytest.mark.usefixtures("isa")
def test_lse_of_a_row_without_keys_is_its_sink():
    call = make_attention_call([(5, 0), (5, 2)], causal=True, sinks=randn(4))
    out, lse = call.run()
    assert (out[0] == 0).all()
    torch.testing.assert_close(lse[0], call["sinks"][:, None].expand(4, 5))
    torch.testing.assert_close(lse[1, :, :3], call["sinks"][:, None].expand(4, 3))
    assert (call.replace(sinks=None).run()[1][0] == -math.inf).all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)], ids=["BSND", "BNSD", "SBND"])
def test_output_has_the_stride_order_of_q(order):
    call = make_attention_call([(10, 12)] * 3, dims=(32, 24))
    out, _ = call.replace(q=call["q"].permute(order).contiguous().permute(order)).run()
    assert out.permute(order).is_contiguous()


@pytest.mark.parametrize("layout", [DENSE, PACKED], ids=str)
def test_lse_has_heads_before_tokens(layout):
    _, lse = Call("attention", **layout.make_arguments(*make_random_qkv([(5, 7)] * 3)), return_lse=True).run()
    assert lse.shape == ((4, 15) if layout.is_packed else (3, 4, 5))
