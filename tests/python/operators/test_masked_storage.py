"""Keys and values that are masked for every query of a sequence change no bit of any result or gradient."""

import math

import pytest
import torch

from operators.catalog import NSA_CONFIG
from operators.harness import Call, make_int32, randn
from operators.layouts import (
    INVALID_PAGE_INDICES,
    Layout,
    make_attention_call,
    make_nsa_call,
    make_random_compressed_call,
)
from support import DTYPES

KEY_COUNT = 700
token_index = torch.arange(KEY_COUNT)

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("query_count", [1, 40]),
]


def assert_ignored(call, masked):
    """Poisons the masked elements, and expects the same bits and a zero gradient there.

    `masked` maps a tensor's label to a boolean mask that broadcasts to the tensor.
    """
    clean = call.evaluate()
    for poison in (math.nan, math.inf, 6e4):
        poisoned = call.map(
            lambda label, x, p=poison: x.masked_fill(masked[label], p) if label in masked else x
        )
        poisoned.evaluate().assert_same_bits(clean, f"with {poison}")
    for label in masked.keys() & clean.gradients.keys():
        assert (clean.gradients[label].masked_select(masked[label]) == 0).all()


def assert_tokens_ignored(call, is_masked):
    assert_ignored(call, dict.fromkeys("kv", is_masked[:, None, None]))


def assert_padding_ignored(call):
    masked = {label: x.isnan() for label, x in call.tensors.items() if x.isnan().any()}
    assert masked
    assert_ignored(call.map(lambda _, x: x.nan_to_num(0.5)), masked)


@pytest.mark.parametrize(
    "layout", [Layout(padding=5), Layout("TND", padding=5), Layout(page_size=48)], ids=str
)
def test_padding_and_unused_cache_slots_are_ignored(layout, query_count, dtype):
    assert_padding_ignored(
        make_attention_call([(query_count, 130), (query_count, 51)], dtype=dtype, layout=layout)
    )


def test_keys_before_the_window_are_ignored(query_count, dtype):
    call = make_attention_call([(query_count, KEY_COUNT)], dtype=dtype, causal=True, window=(99, 0))
    assert_tokens_ignored(call, token_index < KEY_COUNT - query_count - 99)


def test_keys_masked_by_key_mask_are_ignored(query_count, dtype):
    key_mask = torch.rand(KEY_COUNT) < 0.6
    assert_tokens_ignored(
        make_attention_call([(query_count, KEY_COUNT)], dtype=dtype, key_mask=key_mask[None]), ~key_mask
    )


@pytest.mark.parametrize(
    "ranges", [[[10, 90], [101, 300]], [[0, 3], [KEY_COUNT - 9, KEY_COUNT - 2]]], ids=["near", "far"]
)
def test_keys_outside_every_key_range_are_ignored(ranges, query_count, dtype):
    key_range = make_int32(ranges).repeat(query_count, 1)
    visible = ((key_range[:, :1] <= token_index) & (token_index < key_range[:, 1:])).any(0)
    assert_tokens_ignored(
        make_attention_call([(2 * query_count, KEY_COUNT)], dtype=dtype, key_range=key_range[None]), ~visible
    )


def test_keys_masked_by_the_intersection_of_masks_are_ignored(query_count, dtype):
    """`key_range` and `window` each leave keys visible that their intersection masks."""
    key_range = make_int32([[0, KEY_COUNT]] + [[0, 0]] * query_count)
    call = make_attention_call(
        [(query_count + 1, KEY_COUNT)], dtype=dtype, window=(20, 0), key_range=key_range[None]
    )
    position = KEY_COUNT - query_count - 1
    assert_tokens_ignored(call, (token_index < position - 20) | (token_index > position))


@pytest.mark.parametrize("block_size", [1, 7, 64])
def test_unselected_blocks_are_ignored(block_size, query_count, dtype):
    # KV head 0 selects even blocks, and KV head 1 odd blocks.
    block_indices = 2 * torch.randint(5, (1, query_count, 2, 3)) + torch.arange(2)[:, None]
    dense = make_attention_call([(query_count, KEY_COUNT)], dtype=dtype)
    call = Call("sparse_attention", **dense.arguments, block_indices=block_indices, block_size=block_size)
    visible = torch.stack(
        [torch.isin(token_index // block_size, block_indices[0, :, head]) for head in range(2)], dim=1
    )
    assert_ignored(call, dict.fromkeys("kv", ~visible[..., None]))


def test_freed_pages_before_the_window_are_ignored(query_count, dtype):
    layout = Layout(page_size=16)
    call = make_attention_call(
        [(query_count, KEY_COUNT)] * 2, dtype=dtype, layout=layout, window=(99, 0), sinks=randn(4)
    )
    table = call["block_table"].clone()
    table[:, : (KEY_COUNT - query_count - 99) // 16] = make_int32(INVALID_PAGE_INDICES)[:, None]
    call.replace(block_table=table).evaluate().assert_same_bits(call.evaluate())


def test_freed_pages_of_unselected_blocks_are_ignored(query_count, dtype):
    paged = make_attention_call([(query_count, KEY_COUNT)], dtype=dtype, layout=Layout(page_size=16))
    block_indices = make_int32([5, 2]).expand(1, query_count, 1, 2)
    call = Call("sparse_attention", **paged.arguments, block_indices=block_indices, block_size=32)
    table = torch.full_like(call["block_table"], INVALID_PAGE_INDICES[1])
    table[:, [4, 5, 10, 11]] = call["block_table"][:, [4, 5, 10, 11]]
    call.replace(block_table=table).evaluate().assert_same_bits(call.evaluate())


def test_unused_compressed_entries_are_ignored(query_count, dtype):
    lengths = [(query_count, 300), (query_count, 77)]
    assert_padding_ignored(make_random_compressed_call(lengths, NSA_CONFIG, dtype=dtype, return_scores=True))


def test_unused_nsa_cache_slots_are_ignored(query_count, dtype):
    assert_padding_ignored(make_nsa_call([(query_count, 150), (query_count, 77)], NSA_CONFIG, dtype=dtype))
