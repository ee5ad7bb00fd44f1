import pytest
import torch

from operators.harness import AccuracyChecker, Call, make_int32, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_attention_call, make_sparse_call
from support import DTYPES

LENGTHS = [(70, 300), (1, 530), (0, 9), (20, 11), (4, 0)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("block_size", "block_count"), [(1, 150), (3, 20), (16, 6), (64, 3), (100, 4), (200, 2), (2000, 1)]
)
def test_accuracy_across_block_sizes(check_accuracy, block_size, block_count, causal, dtype):
    check_accuracy(
        make_sparse_call(LENGTHS, block_size, count=block_count, dtype=dtype, layout=PACKED, causal=causal)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("list_sharing", ["shared", "per KV head", "per query head"])
@pytest.mark.parametrize("heads", [(2, 2), (4, 2), (6, 2), (14, 2), (16, 1), (83, 1)], ids=str)
def test_accuracy_across_gqa_ratios(check_accuracy, heads, list_sharing, dtype):
    list_heads = {"shared": 1, "per KV head": heads[1], "per query head": heads[0]}[list_sharing]
    options = {"dtype": dtype, "layout": PACKED, "causal": True, "sinks": randn(heads[0])}
    check_accuracy(make_sparse_call([(21, 140), (1, 100)], 16, list_heads=list_heads, heads=heads, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layout",
    [
        DENSE,
        Layout("BNSD", padding=3),
        Layout("TND", padding=3),
        PAGED,
        Layout("TND", 5),
        Layout(page_size=100),
    ],
    ids=str,
)
def test_accuracy_across_layouts(check_accuracy, layout, dtype):
    check_accuracy(
        make_sparse_call(LENGTHS, 24, dtype=dtype, layout=layout, causal=True, sinks=randn(4), scale=0.25)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(1, 3), (33, 17), (192, 128), (576, 512)], ids=str)
def test_accuracy_across_head_dimensions(check_accuracy, dims, dtype):
    check_accuracy(
        make_sparse_call([(30, 150), (1, 90)], 32, heads=(8, 2), dims=dims, dtype=dtype, layout=PACKED)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block_size", "block_count"), [(1, 2048), (64, 40)])
def test_decoding_accuracy_with_long_block_lists(check_accuracy, block_size, block_count, dtype):
    options = {"heads": (16, 2), "dtype": dtype, "layout": PAGED, "causal": True, "sinks": 7 + randn(16)}
    check_accuracy(make_sparse_call([(1, 5000), (1, 3001)], block_size, count=block_count, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block_size", [1, 7, 64])
@pytest.mark.usefixtures("isa")
def test_selecting_every_block_is_dense_attention(block_size, dtype):
    dense = make_attention_call([(90, 270)], dtype=dtype, causal=True, sinks=randn(4))
    every_block = torch.rand(1, 90, 2, -(-270 // block_size)).argsort()
    sparse = Call("sparse_attention", **dense.arguments, block_indices=every_block, block_size=block_size)
    AccuracyChecker(dense).assert_accurate(sparse.evaluate(), "every block")


@pytest.mark.parametrize(
    ("blocks", "expected_mean"),
    [([0, 2], 2.5), ([2, 0], 2.5), ([2, 0, 2, 2], 2.5), ([-1, 2, -1, 0], 2.5), ([0, 9, 2, 2**31 - 1], 2.5),
     ([3], 6), ([-1, -1], 0), ([], 0)],
    ids=str,
)  # fmt: skip
def test_order_duplicates_padding_and_out_of_range_blocks_are_ignored(library, blocks, expected_mean):
    v = torch.arange(7.0).view(1, 7, 1, 1)
    out = library.sparse_attention(torch.zeros(1, 1, 1, 1), v, v, make_int32([[[blocks]]]), 2)
    assert out.item() == pytest.approx(expected_mean)


def test_block_index_beyond_int32_does_not_wrap(library):
    v = torch.arange(8.0).view(1, 8, 1, 1)
    blocks = torch.tensor([[[[1, 2**32, 2**62]]]])
    assert library.sparse_attention(torch.zeros(1, 1, 1, 1), v, v, blocks, 4).item() == pytest.approx(5.5)
