"""A compressed entry count that is inconsistent with the sequence length is rejected."""

import pytest
import torch

from operators.harness import make_int32, randn
from operators.layouts import DENSE, PACKED, PAGED, Layout, make_nsa_call, make_random_compressed_call
from treadle.nsa import Config

TOKEN_COUNT = 656  # 40 compressed entries


@pytest.mark.parametrize(("layout", "stored_count"), [(DENSE, 40), (PACKED, 40), (PAGED, 48)], ids=str)
def test_decoding_without_seqlens_is_rejected(layout, stored_count):
    call = make_random_compressed_call([(1, TOKEN_COUNT)], Config(), layout=layout).replace(seqlens=None)
    with pytest.raises(
        ValueError, match=f"k_cmp stores {stored_count} entries .* 1 queries .* give 0 entries. Pass seqlens"
    ):
        call.run()


def test_packed_sequence_with_surplus_entries_is_rejected():
    call = make_random_compressed_call([(100, 100), (40, 64)], Config(), layout=PACKED).replace(seqlens=None)
    with pytest.raises(ValueError, match=r"k_cmp stores 3 entries .* 40 queries .* give 1 entries"):
        call.run()


@pytest.mark.parametrize("layout", [PACKED, Layout("TND", page_size=4)], ids=str)
def test_padding_to_the_longest_sequence_needs_no_seqlens(check_accuracy, layout):
    call = make_random_compressed_call([(100, 100), (40, 40)], Config(), layout=layout)
    check_accuracy(call.replace(seqlens=None), gradients=False)


@pytest.mark.parametrize(("layout", "entry_count"), [(DENSE, 5), (PACKED, 6)], ids=str)
def test_uncompressed_tensors_as_compressed_are_rejected(layout, entry_count):
    call = make_nsa_call([(100, 100)], Config(), layout=layout)
    uncompressed = tuple(x.clone() for x in call["selected"])
    with pytest.raises(ValueError, match=f"compressed holds 100 entries, but 100 tokens give {entry_count}"):
        call.replace(compressed=uncompressed).run()


@pytest.mark.parametrize("branch", ["selected", "local"])
@pytest.mark.parametrize("layout", [DENSE, PAGED], ids=str)
def test_token_cache_as_compressed_is_rejected(layout, branch):
    call = make_nsa_call([(1, 100)], Config(), layout=layout)
    with pytest.raises(ValueError, match=r"compressed holds \d+ entries, but \d+ tokens give \d+"):
        call.replace(compressed=call[branch]).run()


def test_compressed_cache_may_have_any_capacity():
    call = make_nsa_call([(1, 100)], Config()).replace(seqlens=make_int32([100]))
    padded = tuple(torch.cat([x, randn(1, 95, *x.shape[2:])], dim=1) for x in call["compressed"])
    call.replace(compressed=padded).evaluate(gradients=False).assert_same_bits(call.evaluate(gradients=False))
