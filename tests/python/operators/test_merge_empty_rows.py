"""`merge_attention` accepts both markers of an empty row: an lse of -inf, and FlashAttention's +inf."""

import math

import pytest
import torch

from operators.harness import Call, randn
from support import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_positive_infinity_marks_an_empty_row(library, dtype):
    is_empty = [torch.rand(2, 3, 40) < 0.5 for _ in range(3)]
    outs = [randn(2, 40, 3, 16, dtype=dtype).masked_fill(rows.mT[..., None], 0) for rows in is_empty]
    lses = [randn(2, 3, 40) for _ in is_empty]

    def merge_with_empty_lses(empty_lses):
        marked = [
            lse.masked_fill(rows, value) for lse, rows, value in zip(lses, is_empty, empty_lses, strict=True)
        ]
        return Call("merge_attention", outs=outs, lses=marked).evaluate(library.merge_attention)

    expected = merge_with_empty_lses([-math.inf] * 3)
    assert expected.results[0].isfinite().all()
    merge_with_empty_lses([math.inf, -math.inf, math.inf]).assert_same_bits(expected)


def test_merging_with_an_empty_partial_is_the_identity(library):
    out, lse = randn(1, 2, 1, 4), randn(1, 1, 2)
    merged = library.merge_attention(
        [torch.full_like(out, math.nan), out], [torch.full_like(lse, math.inf), lse]
    )
    torch.testing.assert_close(merged, (out, lse))
