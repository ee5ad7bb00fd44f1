"""`nsa.attention`: the gated sum of the compressed, selected and local branches."""

from dataclasses import replace

import pytest
import torch

import treadle
from operators.catalog import NSA_CONFIG
from operators.harness import AccuracyChecker, Call, Evaluation, make_int32, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_attention_call, make_nsa_call
from support import DTYPES, assert_same_bits
from treadle.nsa import Config

BATCHES = {
    "dense": ([(150, 150)] * 2, DENSE),
    "BNSD": ([(90, 90)], Layout("BNSD")),
    "shorter than a window": ([(7, 7)] * 3, DENSE),
    "packed": ([(140, 140), (0, 0), (5, 5), (61, 61)], PACKED),
    "dense cache": ([(2, 300), (2, 41), (2, 2)], DENSE),
    "paged decode": ([(1, 700), (1, 64), (1, 1), (1, 9)], PAGED),
    "paged mixed": ([(1, 300), (40, 100), (12, 12)], Layout("TND", page_size=5)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", BATCHES)
def test_accuracy_across_layouts(check_accuracy, batch, dtype):
    lengths, layout = BATCHES[batch]
    check_accuracy(make_nsa_call(lengths, NSA_CONFIG, (6, 2), (40, 24), dtype, layout, scale=0.2))


@pytest.mark.parametrize("alignment", ["overlap", "cann"])
def test_accuracy_with_the_published_config(check_accuracy, alignment):
    check_accuracy(
        make_nsa_call([(50, 1500)], Config(alignment=alignment), (16, 1), (192, 128), torch.bfloat16)
    )


def test_gates_are_not_normalized(check_accuracy):
    call = make_nsa_call([(60, 60)], NSA_CONFIG)
    check_accuracy(call.replace(gates=3 * randn(1, 60, 4, 3)))


def test_seqlens_defaults_to_the_selected_key_count(check_accuracy):
    check_accuracy(make_nsa_call([(3, 120)] * 2, NSA_CONFIG).replace(seqlens=None))


def test_accuracy_with_an_unused_packed_tail(check_accuracy):
    call = make_nsa_call([(50, 50), (30, 30)], NSA_CONFIG, layout=PACKED)
    check_accuracy(call.replace(cu_seqlens=make_int32([0, 50, 71])))


@pytest.mark.usefixtures("isa")
def test_block_indices_match_compressed_attention():
    call = make_nsa_call([(150, 150)], NSA_CONFIG, scale=0.5)
    out, blocks = call.run()
    assert_same_bits(
        blocks, treadle.nsa.compressed_attention(call["q"], *call["compressed"], NSA_CONFIG, scale=0.5)[1]
    )
    assert_same_bits(call.replace(return_indices=False).run()[0], out)


@pytest.mark.parametrize(
    ("branch", "window"), [(1, None), (2, NSA_CONFIG.window - 1)], ids=["selected", "local"]
)
@pytest.mark.usefixtures("isa")
def test_one_hot_gates_with_every_block_selected_match_dense_attention(branch, window):
    cfg = replace(NSA_CONFIG, select_count=20)

    def attend_with_nsa(q, k, v, **_):
        compressed = (treadle.nsa.compress(k, None, cfg), treadle.nsa.compress(v, None, cfg))
        gates = torch.eye(3)[branch].expand(*q.shape[:-1], 3)
        return treadle.nsa.attention(q, compressed, (k, v), (k, v), gates, cfg)

    dense = make_attention_call([(150, 150)], causal=True, window=(window, None), return_lse=False)
    AccuracyChecker(dense).assert_accurate(dense.evaluate(attend_with_nsa), "nsa")


def decode_token_by_token(q, k, v, weight, gates):
    """Returns the outputs and block indices of decoding from paged caches that are initialized to NaN."""
    table, compressed_table = torch.randperm(40).view(2, 20), torch.randperm(20).view(2, 10)
    token_caches = tuple(k.new_full((40, 5, *k.shape[2:]), torch.nan) for _ in range(2))
    compressed = tuple(k.new_full((20, 3, *k.shape[2:]), torch.nan) for _ in range(2))
    steps = []
    for t in range(q.shape[1]):
        token_slice, start, seqlens = slice(t, t + 1), make_int32([t, t]), make_int32([t + 1, t + 1])
        treadle.append_kv(*token_caches, k[:, token_slice], v[:, token_slice], start=start, block_table=table)
        for target, source in zip(compressed, token_caches, strict=True):
            tables = {"block_table": table, "block_table_cmp": compressed_table}
            treadle.nsa.append_compressed(
                target, source, weight, NSA_CONFIG, start=start, seqlens=seqlens, **tables
            )
        options = {
            "seqlens": seqlens,
            "block_tables": (compressed_table, table, table),
            "return_indices": True,
        }
        steps.append(
            treadle.nsa.attention(
                q[:, token_slice],
                compressed,
                token_caches,
                token_caches,
                gates[:, token_slice],
                NSA_CONFIG,
                **options,
            )
        )
    return [torch.cat(results, dim=1) for results in zip(*steps, strict=True)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("isa")
def test_decoding_matches_prefill(dtype):
    call, weight = make_nsa_call([(75, 75)] * 2, NSA_CONFIG, dtype=dtype), randn(8, 2, dtype=dtype) / 2
    k, v = call["selected"]
    compressed = tuple(treadle.nsa.compress(x, weight, NSA_CONFIG) for x in (k, v))
    out, blocks = decode_token_by_token(call["q"], k, v, weight, call["gates"])

    prefill = call.replace(compressed=compressed, local=(k, v))
    AccuracyChecker(prefill, gradients=False).assert_accurate(Evaluation([out, blocks], {}), "decoding")
    selection_call = Call(
        "nsa.compressed_attention", q=call["q"], k_cmp=compressed[0], v_cmp=compressed[1], cfg=NSA_CONFIG
    )
    AccuracyChecker(selection_call, gradients=False).assert_accurate(
        Evaluation([selection_call.run()[0], blocks], {}), "decoding"
    )
