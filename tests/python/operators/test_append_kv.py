import pytest
import torch

import treadle
from operators.harness import AccuracyChecker, Call, make_int32, randn
from operators.layouts import DENSE, PACKED, Layout, make_attention_call, make_random_qkv
from support import DTYPES, assert_same_bits

CACHE_LAYOUTS = [
    DENSE,
    Layout("BNSD"),
    Layout(page_size=1),
    Layout(page_size=5),
    Layout("BNSD", page_size=16),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_layout", CACHE_LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("source_layout", "token_counts"), [(DENSE, [1] * 3), (DENSE, [21] * 3), (PACKED, [40, 0, 3])], ids=str
)
@pytest.mark.usefixtures("isa")
def test_writes_only_the_new_tokens(source_layout, token_counts, cache_layout, dtype):
    starts = [0, 15, 59]
    _, ks, vs = make_random_qkv(
        [(0, start + n) for start, n in zip(starts, token_counts, strict=True)], (3, 3), (33, 8), dtype
    )

    def zero_new_tokens(sequences):
        return [
            torch.cat([x[:start], torch.zeros_like(x[start:])])
            for x, start in zip(sequences, starts, strict=True)
        ]

    def slice_new_tokens(sequences):
        return [x[start:] for x, start in zip(sequences, starts, strict=True)]

    k_cache = cache_layout.store_keys(zero_new_tokens(ks))
    v_cache = cache_layout.store_keys(zero_new_tokens(vs))
    treadle.append_kv(
        k_cache,
        v_cache,
        source_layout.store(slice_new_tokens(ks)),
        source_layout.store(slice_new_tokens(vs)),
        start=make_int32(starts),
        block_table=cache_layout.make_block_table(ks) if cache_layout.page_size else None,
        cu_seqlens=source_layout.make_cu_seqlens(slice_new_tokens(ks)) if source_layout.is_packed else None,
    )
    assert_same_bits(k_cache, cache_layout.store_keys(ks))
    assert_same_bits(v_cache, cache_layout.store_keys(vs))


@pytest.mark.parametrize("axis", [0, 2, 3], ids=["stacked", "by head", "by channel"])
def test_caches_may_share_one_allocation(check_accuracy, axis):
    shape = [2, 10, 3, 8]
    shape[axis] *= 2
    k_cache, v_cache = randn(*shape).chunk(2, axis)
    k, v = randn(2, 4, 3, 8), randn(2, 4, 3, 8)
    check_accuracy(Call("append_kv", k_cache=k_cache, v_cache=v_cache, k=k, v=v, start=make_int32([6, 1])))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.usefixtures("isa")
def test_decoding_from_a_paged_cache_matches_prefill(dtype):
    def decode(q, k, v, return_lse, **options):
        table = torch.randperm(20).view(2, 10)
        k_cache, v_cache = (torch.full((20, 4, 2, 32), torch.nan, dtype=dtype) for _ in range(2))
        rows = []
        for t in range(q.shape[1]):
            token_slice, start = slice(t, t + 1), make_int32([t, t])
            treadle.append_kv(
                k_cache, v_cache, k[:, token_slice], v[:, token_slice], start=start, block_table=table
            )
            rows.append(
                treadle.attention(
                    q[:, token_slice], k_cache, v_cache, block_table=table, seqused_k=start + 1, **options
                )
            )
        return torch.cat(rows, dim=1)

    call = make_attention_call(
        [(40, 40)] * 2, dtype=dtype, causal=True, window=(17, 0), sinks=randn(4), return_lse=False
    )
    AccuracyChecker(call, gradients=False).assert_accurate(call.evaluate(decode, gradients=False), "decoding")
