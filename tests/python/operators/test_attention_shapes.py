"""Sizes on both sides of each tiling boundary of the attention kernels.

A sequence has `query_count * group_size` rows per KV head, in query tiles of up to 64. Row counts of 1, 2,
3-4, 5-8 and above use different microkernels. A KV tile has 128 keys, or 512 where a small-M tile reads one
head at a time. Split-KV decoding starts at 512 keys, and a backward work item owns up to 256 keys.
"""

import pytest
import torch

from operators.harness import randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_attention_call
from support import DTYPES

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.parametrize(
    ("query_count", "group_size"),
    [
        (1, 1),
        (2, 1),
        (1, 2),
        (3, 1),
        (1, 4),
        (1, 5),
        (7, 1),
        (2, 4),
        (3, 3),
        (1, 16),
        (17, 1),
        (11, 3),
        (7, 7),
    ],
)
def test_accuracy_at_small_m(check_accuracy, query_count, group_size, dtype):
    lengths, heads = [(query_count, 200), (query_count, 37), (query_count, 530)], (3 * group_size, 3)
    check_accuracy(make_attention_call(lengths, heads, (72, 72), dtype, causal=True, sinks=randn(heads[0])))


@pytest.mark.parametrize("layout", [DENSE, Layout("BNSD"), Layout(page_size=1)], ids=str)
@pytest.mark.parametrize("group_size", range(1, 9))
def test_decoding_accuracy_in_each_kv_layout(check_accuracy, group_size, layout, dtype):
    """The key counts cover every remainder modulo the four read streams, and the window starts mid-tile."""
    lengths = [(1, key_count) for key_count in (3, 514, 641, 1300)]
    check_accuracy(
        make_attention_call(lengths, (5 * group_size, 5), (64, 80), dtype, layout, window=(1150, 0)),
        gradients=False,
    )


@pytest.mark.parametrize("layout", [DENSE, Layout("BNSD")], ids=str)
@pytest.mark.parametrize("bias_heads", [1, 8])
def test_decoding_with_a_bias_that_masks_whole_tiles(check_accuracy, bias_heads, layout, dtype):
    bias = randn(4, bias_heads, 1, 1200)
    bias[:, :2, :, :700], bias[0] = -torch.inf, -torch.inf
    check_accuracy(make_attention_call([(1, 1200)] * 4, (8, 4), dtype=dtype, layout=layout, bias=bias))


@pytest.mark.parametrize("row_count", [63, 64, 65, 129])
def test_accuracy_at_query_tile_boundaries(check_accuracy, row_count, dtype):
    check_accuracy(make_attention_call([(row_count, 150)], (2, 2), dtype=dtype, causal=True))


@pytest.mark.parametrize("key_count", [1, 2, 127, 128, 129, 255, 256, 257, 513])
def test_accuracy_at_kv_tile_boundaries(check_accuracy, key_count, dtype):
    check_accuracy(make_attention_call([(35, key_count), (1, key_count)], dtype=dtype, layout=PACKED))


@pytest.mark.parametrize("key_count", [511, 512, 513, 1025, 4100])
@pytest.mark.parametrize(("query_count", "group_size"), [(1, 1), (1, 8), (4, 6)])
def test_split_kv_decoding_counts_the_sink_once(check_accuracy, query_count, group_size, key_count, dtype):
    sinks = 7 + randn(2 * group_size)  # comparable to the log-sum-exp of all the keys
    lengths, heads = [(query_count, key_count)] * 2, (2 * group_size, 2)
    check_accuracy(make_attention_call(lengths, heads, (64, 64), dtype, PAGED, causal=True, sinks=sinks))


@pytest.mark.parametrize("group_size", [5, 19, 83])
@pytest.mark.parametrize("query_count", [1, 27])
def test_query_tiles_that_straddle_gqa_groups_use_per_head_sinks_and_slopes(
    check_accuracy, query_count, group_size, dtype
):
    heads = 2 * group_size
    options = {"sinks": torch.linspace(-2, 5, heads), "alibi_slopes": torch.rand(heads) / 4}
    check_accuracy(make_attention_call([(query_count, 45)], (heads, 2), dtype=dtype, causal=True, **options))


@pytest.mark.parametrize(
    "dims",
    [(1, 1), (2, 3), (7, 5), (15, 17), (33, 31), (80, 80), (96, 96), (128, 128), (129, 65), (192, 128),
     (256, 256), (576, 512), (1023, 1), (1, 1023), (1024, 1024)],
    ids=str,
)  # fmt: skip
def test_accuracy_across_head_dimensions(check_accuracy, dims, dtype):
    lengths = [(40, 140), (1, 30), (2, 30), (4, 30)]
    check_accuracy(make_attention_call(lengths, dims=dims, dtype=dtype, layout=PACKED, causal=True))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 70)}], ids=str)
def test_accuracy_of_a_long_sequence_with_one_kv_head(check_accuracy, options, dtype):
    check_accuracy(make_attention_call([(700, 700)], (2, 1), (64, 64), dtype, **options))


def test_sink_gradients_sum_over_query_tiles(check_accuracy, dtype):
    # There is one gradient per head, and a stable error norm needs enough of them.
    heads = 32
    check_accuracy(make_attention_call([(300, 30)] * 2, (heads, 4), (16, 16), dtype, sinks=randn(heads)))


def test_accuracy_of_many_short_sequences(check_accuracy, dtype):
    lengths = torch.randint(0, 7, (100, 2)).tolist()
    check_accuracy(make_attention_call(lengths, dtype=dtype, layout=PACKED, causal=True))
