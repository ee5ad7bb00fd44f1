import pytest
import torch

import treadle
from operators.harness import Call, make_int32, randn
from operators.layouts import DENSE, PAGED, Layout, count_entries, make_random_sequences
from support import DTYPES, assert_output_accurate, assert_same_bits
from treadle import reference
from treadle.nsa import Config

BLOCKS_AND_STRIDES = [(32, 16), (16, 16), (12, 3), (1, 1), (64, 8)]


def make_config(block, stride):
    return Config(compress_block=block, compress_stride=stride, select_block=4 * stride)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_weighted", [False, True], ids=["mean", "weighted"])
@pytest.mark.parametrize(("block", "stride"), BLOCKS_AND_STRIDES)
def test_accuracy_across_blocks_and_strides(check_accuracy, block, stride, is_weighted, dtype):
    weight, cfg = randn(block, 3, dtype=dtype) if is_weighted else None, make_config(block, stride)
    check_accuracy(Call("nsa.compress", x=randn(2, 205, 3, 72, dtype=dtype), weight=weight, cfg=cfg))
    offsets = make_int32([0, 0, block - 1, 2 * block - 1, 250, 250, 390])
    check_accuracy(
        Call("nsa.compress", x=randn(400, 3, 33, dtype=dtype), weight=weight, cfg=cfg, cu_seqlens=offsets)
    )


@pytest.mark.parametrize(
    ("length", "expected_count"), [(0, 0), (15, 0), (31, 0), (32, 1), (47, 1), (48, 2), (512, 31)]
)
def test_output_has_one_entry_per_complete_window(library, length, expected_count):
    assert library.nsa.compress(randn(2, length, 3, 4), None, Config()).shape == (2, expected_count, 3, 4)


def test_mean_and_weighted_sum_match_known_values(library):
    x, weight = torch.arange(7.0).view(1, 7, 1, 1), torch.tensor([[1.0], [10], [100], [1000]])
    assert library.nsa.compress(x, None, make_config(4, 2)).flatten().tolist() == [1.5, 3.5]
    assert library.nsa.compress(x, weight, make_config(4, 2)).flatten().tolist() == [3210, 5432]


def test_packed_output_has_a_fixed_shape_and_a_zero_tail(library):
    y, offsets = library.nsa.compress(
        torch.ones(130, 1, 2), None, Config(), cu_seqlens=make_int32([0, 50, 60, 125])
    )
    assert offsets.tolist() == [0, 2, 2, 5]
    assert y[:, 0, 0].tolist() == [1, 1, 1, 1, 1, 0, 0, 0]


def test_tokens_outside_every_window_are_ignored(check_accuracy):
    x = randn(130, 2, 16)
    x[48:60], x[124:] = torch.nan, torch.nan
    check_accuracy(
        Call("nsa.compress", x=x, weight=randn(32, 2), cfg=Config(), cu_seqlens=make_int32([0, 50, 60, 125]))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("source_layout", "target_layout"),
    [(DENSE, DENSE), (PAGED, Layout(page_size=3)), (Layout(page_size=5), DENSE), (DENSE, PAGED)],
    ids=str,
)
@pytest.mark.parametrize(("block", "stride"), BLOCKS_AND_STRIDES[:3])
@pytest.mark.usefixtures("isa")
def test_append_writes_only_the_new_entries(block, stride, source_layout, target_layout, dtype):
    cfg, weight, old_value = make_config(block, stride), randn(block, 2, dtype=dtype), 77
    starts, lengths = [0, 47, 48, 48, 5, 100], [200, 48, 49, 48, 9, 163]
    tokens = make_random_sequences(lengths, 2, 40, dtype)
    exact = [reference.nsa.compress(x[None].double(), weight.double(), cfg)[0] for x in tokens]
    for entries, start in zip(exact, starts, strict=True):
        entries[: count_entries(start, cfg)] = old_value
    expected = target_layout.store_keys(exact).nan_to_num(old_value)
    cache_cmp = torch.full_like(expected, old_value, dtype=dtype)

    treadle.nsa.append_compressed(
        cache_cmp,
        source_layout.store_keys(tokens),
        weight,
        cfg,
        start=make_int32(starts),
        seqlens=make_int32(lengths),
        block_table=source_layout.make_block_table(tokens) if source_layout.page_size else None,
        block_table_cmp=target_layout.make_block_table(exact) if target_layout.page_size else None,
    )
    assert (cache_cmp[expected == old_value] == old_value).all()
    assert_output_accurate(cache_cmp, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("isa")
def test_incremental_append_matches_compress(dtype):
    x, cfg = randn(1, 100, 2, 24, dtype=dtype), Config()
    expected = treadle.nsa.compress(x, None, cfg)
    cache_cmp = torch.zeros_like(expected)
    for t in range(100):
        treadle.nsa.append_compressed(
            cache_cmp, x, None, cfg, start=make_int32([t]), seqlens=make_int32([t + 1])
        )
    assert_same_bits(cache_cmp, expected)
