import math

import pytest
import torch

import treadle
from operators.harness import AccuracyChecker, Call, randn
from operators.layouts import make_attention_call
from support import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("partial_count", [1, 2, 7])
@pytest.mark.parametrize("shape", [(2, 30, 3, 64), (50, 4, 17), (400, 2, 1)], ids=str)
def test_accuracy_across_shapes_and_partial_counts(check_accuracy, shape, partial_count, dtype):
    outs = [randn(*shape, dtype=dtype) for _ in range(partial_count)]
    check_accuracy(
        Call("merge_attention", outs=outs, lses=[3 * randn(*shape[:-1]).mT.contiguous() for _ in outs])
    )


@pytest.mark.parametrize("lse_offset", [-1000, 1000])
def test_accuracy_with_large_lse_magnitudes(check_accuracy, lse_offset):
    lses = [lse_offset + randn(2, 3, 20), lse_offset + randn(2, 3, 20), randn(2, 3, 20) - 2000]
    check_accuracy(Call("merge_attention", outs=[randn(2, 20, 3, 16) for _ in lses], lses=lses))


def test_accuracy_with_rows_empty_in_some_or_all_partials(check_accuracy):
    is_empty = [torch.rand(2, 3, 40) < 0.5 for _ in range(3)]
    outs = [randn(2, 40, 3, 16).masked_fill(rows.mT[..., None], 0) for rows in is_empty]
    check_accuracy(
        Call(
            "merge_attention",
            outs=outs,
            lses=[randn(2, 3, 40).masked_fill(rows, -math.inf) for rows in is_empty],
        )
    )


def test_merging_empty_rows_gives_an_empty_row(library):
    out, lse = library.merge_attention([torch.zeros(1, 1, 1, 4)] * 2, [torch.full((1, 1, 1), -math.inf)] * 2)
    assert (out == 0).all()
    assert lse.item() == -math.inf


@pytest.mark.usefixtures("isa")
def test_merged_split_kv_attention_matches_unsplit():
    def attend_split_kv(q, k, v, sinks, causal, return_lse):
        prefix = treadle.attention(q, k[:, :150], v[:, :150], sinks=sinks, return_lse=return_lse)
        empty = treadle.attention(q, k[:, :0], v[:, :0], return_lse=return_lse)
        suffix = treadle.attention(q, k[:, 150:], v[:, 150:], causal=causal, return_lse=return_lse)
        return treadle.merge_attention(*zip(prefix, empty, suffix, strict=True))

    call = make_attention_call([(50, 200)] * 2, causal=True, sinks=3 + randn(4))
    AccuracyChecker(call).assert_accurate(call.evaluate(attend_split_kv), "split-KV attention")
