"""`nsa.compressed_attention`: its output, its block scores and its top-k block selection."""

import math

import pytest
import torch

import treadle
from operators.harness import make_int32, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, count_entries, make_random_compressed_call
from support import DTYPES, assert_output_accurate
from treadle.nsa import Config

# (compress_block, compress_stride, select_block)
SIZES = [(32, 16, 64), (16, 16, 16), (8, 2, 4), (6, 3, 15), (4, 4, 32), (1, 1, 1), (40, 1, 150)]


def make_config(sizes, **fields):
    return Config(
        **dict(zip(("compress_block", "compress_stride", "select_block"), sizes, strict=True)), **fields
    )


def run_with_probabilities(library, probabilities, length, cfg):
    """Runs the last query of `length` tokens, with keys chosen so that its softmax is `probabilities`.

    Returns the selected block indices and the block scores.
    """
    keys = probabilities.log().clamp(min=-200).view(1, -1, 1, 1)
    _, blocks, scores = library.nsa.compressed_attention(
        torch.ones(1, 1, 1, 1), keys, keys, cfg, seqlens=make_int32([length]), return_scores=True
    )
    return blocks.flatten().tolist(), scores.flatten()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("alignment", ["overlap", "cann"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_accuracy_across_block_sizes(check_accuracy, sizes, alignment, dtype):
    cfg = make_config(sizes, alignment=alignment, select_count=6)
    long_length = 300 * sizes[1] + 1  # three KV tiles
    lengths = [(40, long_length), (1, 2 * long_length), (70, 70), (0, 50), (3, sizes[0] + 1)]
    check_accuracy(make_random_compressed_call(lengths, cfg, dtype=dtype, layout=PACKED, return_scores=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("query_count", [1, 3, 37])
@pytest.mark.parametrize("layout", [DENSE, Layout("BNSD"), PAGED, Layout("TND", page_size=7)], ids=str)
def test_accuracy_across_layouts(check_accuracy, layout, query_count, dtype):
    lengths = [(query_count, 2500), (query_count, 40), (query_count, 777)]
    check_accuracy(
        make_random_compressed_call(
            lengths, Config(), dtype=dtype, layout=layout, scale=0.3, return_scores=True
        )
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [(3, 3), (10, 2), (16, 1), (19, 1), (83, 1)], ids=str)
def test_scores_sum_over_the_gqa_group(check_accuracy, heads, dtype):
    lengths = [(15, 3000), (1, 17_000)]  # the second sequence uses split-KV
    check_accuracy(
        make_random_compressed_call(
            lengths, Config(), heads, (48, 24), dtype, layout=PACKED, return_scores=True
        )
    )


@pytest.mark.parametrize(
    ("select_count", "first_blocks", "local_blocks"),
    [(1, 0, 0), (5, 0, 0), (3, 1, 2), (8, 3, 0), (8, 0, 4), (100, 1, 2)],
)
def test_forced_blocks_are_selected(check_accuracy, select_count, first_blocks, local_blocks):
    cfg = make_config(
        (4, 2, 4), select_count=select_count, first_blocks=first_blocks, local_blocks=local_blocks
    )
    check_accuracy(make_random_compressed_call([(300, 300)], cfg), gradients=False)


def test_lengths_default_to_the_query_counts(check_accuracy):
    for lengths, layout in ([(100, 100)] * 2, DENSE), ([(100, 100), (0, 0), (47, 47)], PACKED):
        call = make_random_compressed_call(
            lengths, make_config((8, 4, 8), select_count=5), layout=layout, return_scores=True
        )
        check_accuracy(call.replace(seqlens=None))


def test_max_seqlen_sets_the_width_of_the_scores(check_accuracy):
    call = make_random_compressed_call([(2, 200), (2, 90)], Config(), return_scores=True, max_seqlen=1000)
    assert call.run()[2].shape == (2, 2, 2, 16)
    check_accuracy(call)


def test_unused_packed_queries_select_no_blocks(check_accuracy):
    call = make_random_compressed_call([(5, 200), (2, 90)], Config(), layout=PACKED, return_scores=True)
    check_accuracy(call.replace(q=torch.cat([call["q"], torch.full((3, 4, 32), math.nan)])))


@pytest.mark.parametrize("alignment", ["overlap", "cann"])
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_scores_are_weighted_by_token_overlap(library, sizes, alignment):
    block, stride, select_block = sizes
    cfg, length = make_config(sizes, alignment=alignment), 290 * stride + 3
    probabilities = randn(count_entries(length, cfg)).softmax(0)
    _, scores = run_with_probabilities(library, probabilities, length, cfg)

    expected_scores = [0.0] * math.ceil(length / select_block)
    token_shift = stride if alignment == "cann" else 0
    for entry, probability in enumerate(probabilities.tolist()):
        for token in range(max(entry * stride - token_shift, 0), entry * stride - token_shift + block):
            expected_scores[token // select_block] += probability / stride
    assert_output_accurate(scores, torch.tensor(expected_scores, dtype=torch.float64))


@pytest.mark.parametrize(
    ("alignment", "expected"), [("overlap", [0.55, 0.55, 0.9, 0]), ("cann", [1.1, 0, 0.9, 0])]
)
def test_alignment_determines_block_scores_and_selection(library, alignment, expected):
    probabilities = torch.zeros(31)
    probabilities[11], probabilities[18] = 0.55, 0.45
    cfg = Config(alignment=alignment, select_count=4)
    blocks, scores = run_with_probabilities(library, probabilities, 512, cfg)
    assert scores.tolist() == pytest.approx([0, 0, *expected, 0, 0], abs=1e-6)
    assert blocks == [0, 4 if alignment == "overlap" else 2, 6, 7]


def test_ties_select_the_lower_block_index(library):
    blocks, _ = run_with_probabilities(library, torch.ones(256), 257 * 16, Config(select_count=6))
    assert blocks == [0, 1, 2, 3, 63, 64]


def run_prefill(library, length):
    entries = randn(1, count_entries(length, Config()), 1, 8)
    return library.nsa.compressed_attention(randn(1, length, 1, 8), entries, entries, Config())


def test_short_sequence_pads_block_indices(library):
    assert run_prefill(library, 100)[1][0, -1, 0].tolist() == [0, 1] + [-1] * 14


def test_last_block_is_selected_before_any_entry_covers_it(library):
    assert run_prefill(library, 130)[1][0, -1, 0].tolist() == [0, 1, 2] + [-1] * 13


@pytest.mark.parametrize("length", [20, 100])
def test_queries_before_the_first_entry_have_zero_output(library, length):
    out, blocks = run_prefill(library, length)
    assert (out[0, :31] == 0).all()
    assert (out[0, 31:] != 0).all()
    assert (blocks[0, :31, 0] == make_int32([0] + [-1] * 15)).all()


@pytest.mark.usefixtures("isa")
def test_nan_scores_give_valid_block_indices():
    entries = randn(1, 127, 1, 8)
    q = torch.full((1, 1, 1, 8), math.nan)
    out, blocks = treadle.nsa.compressed_attention(q, entries, entries, Config(), seqlens=make_int32([2048]))
    blocks = blocks.flatten().tolist()
    assert out.isnan().all()
    assert blocks == sorted(set(blocks))
    assert (blocks[0], blocks[-2:]) == (0, [30, 31])
