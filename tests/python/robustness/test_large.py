"""More than 2**31 elements, a million keys, and allocations beyond the address space.

The large tensors have zero strides, and so take no memory. `operators/test_strides_and_empty_tensors.py`
tests offsets beyond 32 bits.
"""

import pytest
import torch

import treadle
from operators.harness import AccuracyChecker, Call, make_int32, randn
from operators.layouts import DENSE, PAGED, make_attention_call, make_random_compressed_call
from support import DTYPES, assert_output_accurate, assert_same_bits

pytestmark = pytest.mark.cpu_only

LONG_LENGTH = 2**20 + 3


def expand_past_int32(x, *shape):
    large = x.expand(shape)
    assert large.numel() > 2**31
    return large


def test_reduction_over_more_than_2_pow_31_elements():
    row, row_count = torch.arange(1024).bfloat16(), 2**21 + 2**10
    sums = treadle.grouped_bias_add_grad(
        expand_past_int32(row, row_count, 1024), ends=make_int32([5, row_count]), out_dtype=torch.float32
    )
    assert_output_accurate(sums, torch.tensor([[5], [row_count - 5]]) * row.double())


def test_bmm_operand_with_more_than_2_pow_31_elements():
    a, b = randn(1, 1, 2**12), randn(1, 2**12, 1)
    out = treadle.bmm(expand_past_int32(a, 1, 2**19 + 1, 2**12), b)
    assert_output_accurate(out, (a.double() @ b.double()).expand_as(out))


def test_bias_with_more_than_2_pow_31_elements():
    token_count = 50_000
    x, key_bias = randn(1, token_count, 1, 8), randn(token_count)
    call = Call(
        "attention",
        q=x,
        k=x,
        v=x,
        causal=True,
        window=(9, 0),
        bias=expand_past_int32(key_bias, token_count, token_count),
    )
    tail_call = call.replace(q=x[:, -20:], k=x[:, -29:], v=x[:, -29:], bias=key_bias[-29:])
    assert_output_accurate(
        call.run()[0][:, -20:], AccuracyChecker(tail_call, gradients=False).exact.results[0]
    )


@pytest.mark.parametrize("storage", ["paged", "packed"])
def test_keys_stored_beyond_token_2_pow_32(storage):
    q, k, v = randn(1, 3, 4, 32), randn(1, 16, 2, 32), randn(1, 16, 2, 32)
    if storage == "paged":
        pools = (expand_past_int32(x, 2**33, 16, 2, 32) for x in (k, v))
        out = treadle.attention(
            q, *pools, block_table=torch.tensor([[2**33 - 1]]), seqused_k=make_int32([16])
        )
    else:
        k, v = k[:, :1].expand_as(k), v[:, :1].expand_as(v)
        packed = (expand_past_int32(x[0, 0], 2**33, 2, 32) for x in (k, v))
        lengths = {"cu_seqlens_k": torch.tensor([0, 2**33 - 16, 2**33]), "seqused_k": make_int32([0, 16])}
        out = treadle.attention(q[0], *packed, cu_seqlens_q=make_int32([0, 0, 3]), **lengths)[None]
    assert_same_bits(out, treadle.attention(q, k, v))


def test_max_key_length_is_accepted_and_longer_is_rejected():
    max_length = 2**31 - 129
    q, k, v = randn(1, 3, 2, 8), randn(1, 1, 1, 8), randn(1, 1, 1, 8)

    def attend_to_last_keys(length):
        keys, values = (x.expand(1, length, 1, 8) for x in (k, v))
        return treadle.attention(
            q, keys, values, window=(200, 0), alibi_slopes=torch.ones(2), return_lse=True
        )

    torch.testing.assert_close(attend_to_last_keys(max_length), attend_to_last_keys(300))
    with pytest.raises(ValueError, match=f"the limit is {max_length}"):
        attend_to_last_keys(max_length + 1)


@pytest.mark.parametrize(("layout", "dtype"), [(DENSE, DTYPES[0]), (PAGED, DTYPES[1])], ids=str)
def test_decoding_over_a_million_keys(check_accuracy, layout, dtype):
    call = make_attention_call(
        [(1, LONG_LENGTH)], (4, 1), (4, 16), dtype, layout, causal=True, sinks=randn(4) + 12
    )
    check_accuracy(call, gradients=False)


def test_selecting_blocks_among_a_million_tokens(check_accuracy):
    cfg = treadle.nsa.Config(compress_block=256, compress_stride=128, select_block=512)
    call = make_random_compressed_call([(1, LONG_LENGTH)], cfg, (4, 1), (16, 16), return_scores=True)
    check_accuracy(call, gradients=False)


def test_failed_allocation_raises_memory_error():
    ones = torch.ones(1, 1, 16)
    with pytest.raises(MemoryError):  # the partial sums exceed the address space
        treadle.grouped_bias_add_grad(ones.expand(1, 2**52, 16))
    assert (treadle.grouped_bias_add_grad(ones.expand(1, 300, 16)) == 300).all()
