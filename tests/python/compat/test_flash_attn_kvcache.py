"""`flash_attn_with_kvcache` against a reference that processes one sequence at a time."""

import contextlib
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import treadle
from compat.assertions import assert_matches_reference, assert_rejects
from compat.references import attend_dense, make_int32, paginate, rotate_pairs
from support import DTYPES
from treadle.flash_attn import flash_attn_with_kvcache

BATCH_SIZE, CAPACITY, CACHE_SEQLENS, LEFT_PAD = 3, 48, make_int32(30, 4, 41), make_int32(7, 4, 0)
MASKS = {"all": {}, "causal": {"causal": True}, "window": {"window_size": (9, 1)}}


def make_random_caches(row_count=BATCH_SIZE, dtype=torch.float32):
    return torch.randn(2, row_count, CAPACITY, 2, 16, dtype=dtype).unbind()


def poison_unused_slots(caches, rows, starts, ends):
    """Fills `caches` with NaN, except for `cache[row, start:end]` of each sequence."""
    for cache in caches:
        valid_tokens = [
            cache[row, start:end].clone() for row, start, end in zip(rows, starts, ends, strict=True)
        ]
        cache.fill_(math.nan)
        for row, start, end, tokens in zip(rows, starts, ends, valid_tokens, strict=True):
            cache[row, start:end] = tokens


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("rotary", [None, "default", "halves"])
@pytest.mark.parametrize("storage", ["dense", "spare rows", "indexed rows", "paged"])
@pytest.mark.parametrize(("new_count", "left_padded"), [(1, False), (5, False), (5, True)])
def test_append_rotary_and_attention_match_the_reference(new_count, left_padded, storage, rotary, mask):
    q, k, v = torch.randn(BATCH_SIZE, new_count, 4, 16), *torch.randn(2, BATCH_SIZE, new_count, 2, 16)
    slopes, sinks = torch.rand(BATCH_SIZE, 4) / 4, torch.randn(4)
    options = {**MASKS[mask], "alibi_slopes": slopes, "sinks": sinks, "softcap": 5.0, "softmax_scale": 0.3}
    rows = make_int32(4, 0, 2) if storage == "indexed rows" else range(BATCH_SIZE)
    starts = LEFT_PAD * left_padded
    caches = make_random_caches(5 if "rows" in storage else BATCH_SIZE)
    poison_unused_slots(caches, rows, starts, CACHE_SEQLENS)

    rotated_q, rotated_k = q, k
    if rotary:
        options["rotary_cos"], options["rotary_sin"] = tables = treadle.rotary_tables(CAPACITY, 8)
        if rotary == "halves":
            options["rotary_interleaved"] = False
        positions = CACHE_SEQLENS[:, None] + torch.arange(new_count)
        rotated_q = rotate_pairs(
            q, *tables, positions[:, :1] if mask == "all" else positions, rotary == "default"
        )
        rotated_k = rotate_pairs(k, *tables, positions, rotary == "default")
    updated = [cache.clone() for cache in caches]
    for b, row in enumerate(rows):
        for cache, tokens in zip(updated, (rotated_k, v), strict=True):
            cache[row, CACHE_SEQLENS[b] : CACHE_SEQLENS[b] + new_count] = tokens[b]
    ks, vs = (
        [cache[row, starts[b] : CACHE_SEQLENS[b] + new_count] for b, row in enumerate(rows)]
        for cache in updated
    )
    window = options.get("window_size", (-1, -1))
    expected = attend_dense(
        rotated_q,
        ks,
        vs,
        scale=0.3,
        causal=mask == "causal",
        window=window,
        softcap=5.0,
        slopes=slopes,
        sinks=sinks,
    )

    if left_padded:
        options["cache_leftpad"] = LEFT_PAD
    if storage == "indexed rows":
        options["cache_batch_idx"] = rows
    if storage == "paged":
        *pools, options["block_table"] = paginate(8, *caches, *updated)
        caches, updated = pools[:2], pools[2:]
    lengths = CACHE_SEQLENS.clone()
    result = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=lengths, return_softmax_lse=True, **options
    )
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(list(caches), updated, equal_nan=True)
    assert torch.equal(lengths, CACHE_SEQLENS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("storage", ["dense", "shared row", "paged"])
@pytest.mark.parametrize("cache_seqlens", [None, 20])
def test_read_only_call_matches_the_reference(cache_seqlens, storage, dtype):
    rows = make_int32(1, 1, 0) if storage == "shared row" else torch.arange(BATCH_SIZE)

    def run_compat(q, *caches):
        options = {"cache_batch_idx": rows} if storage == "shared row" else {}
        if storage == "paged":
            *caches, options["block_table"] = paginate(16, *caches)
        return flash_attn_with_kvcache(q, *caches, cache_seqlens=cache_seqlens, causal=True, **options)

    def compute_reference(q, k, v):
        return attend_dense(q, k[rows, :cache_seqlens], v[rows, :cache_seqlens], causal=True)[0]

    inputs = [torch.randn(BATCH_SIZE, 2, 4, 16, dtype=dtype), *make_random_caches(dtype=dtype)]
    assert_matches_reference(run_compat, compute_reference, inputs, gradients=False)


def test_sequences_may_write_to_different_slots_of_one_row():
    q, k, v = torch.randn(3, BATCH_SIZE, 1, 2, 16)
    caches, rows, lengths = make_random_caches(), make_int32(2, 0, 2), make_int32(5, 5, 9)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, cache_batch_idx=rows)
    for cache, new in zip(caches, (k, v), strict=True):
        assert torch.equal(cache[rows, lengths], new[:, 0])
    ks, vs = (
        [cache[row, : length + 1] for row, length in zip(rows, lengths, strict=True)] for cache in caches
    )
    torch.testing.assert_close(out, attend_dense(q, ks, vs)[0])


def test_empty_cache_gives_zeros_and_an_infinite_lse():
    q = torch.randn(BATCH_SIZE, 1, 4, 16)
    out, lse = flash_attn_with_kvcache(q, *make_random_caches(), cache_seqlens=0, return_softmax_lse=True)
    assert not out.any()
    assert (lse == math.inf).all()


def test_decoding_token_by_token_equals_prefill_with_16_bit_tables():
    q, k, v = torch.randn(3, 1, 6, 2, 16, dtype=torch.bfloat16)
    tables = [table.bfloat16() for table in treadle.rotary_tables(CAPACITY, 16)]
    decode_caches = make_random_caches(1, torch.bfloat16)
    prefill_caches = make_random_caches(1, torch.bfloat16)
    prefill = flash_attn_with_kvcache(q, *prefill_caches, k, v, *tables, 0, causal=True)
    steps = [
        flash_attn_with_kvcache(q[:, [t]], *decode_caches, k[:, [t]], v[:, [t]], *tables, t) for t in range(6)
    ]
    torch.testing.assert_close(torch.cat(steps, dim=1), prefill, atol=1e-2, rtol=1e-2)
    assert torch.equal(decode_caches[0][:, :6], prefill_caches[0][:, :6])


def test_runs_outside_no_grad_and_records_nothing():
    q, k, v = torch.randn(3, BATCH_SIZE, 1, 2, 16, requires_grad=True)
    caches = make_random_caches()
    out = flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=CACHE_SEQLENS, cache_batch_idx=make_int32(2, 1, 0)
    )
    assert not any(x.requires_grad for x in (out, *caches))
    assert torch.is_grad_enabled()


NEW_KV = dict.fromkeys("kv", torch.ones(BATCH_SIZE, 1, 2, 16))
ROTARY_TABLES = dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(8, 8))


@pytest.mark.parametrize(
    ("options", "error_message"),
    [
        ({"k": NEW_KV["k"], "cache_seqlens": 1}, "v is None"),
        (NEW_KV, "needs cache_seqlens"),
        (ROTARY_TABLES, "need new k and v"),
        ({**NEW_KV, "cache_seqlens": 1, "rotary_cos": ROTARY_TABLES["rotary_cos"]}, "rotary_sin"),
        ({**NEW_KV, **ROTARY_TABLES, "cache_seqlens": 8}, "position"),
        ({**NEW_KV, "cache_seqlens": make_int32(0, 0, CAPACITY)}, "cache_seqlens"),
        ({"cache_seqlens": CAPACITY + 1}, "cache_seqlens"),
        ({"cache_seqlens": make_int32(1, 2)}, "cache_seqlens must be"),
        ({**NEW_KV, "cache_seqlens": 1, "cache_leftpad": torch.ones(BATCH_SIZE)}, "cache_leftpad must be"),
        ({**NEW_KV, "cache_seqlens": 1, "cache_leftpad": make_int32(0, -1, 0)}, "cache_leftpad must not"),
        ({**NEW_KV, "cache_seqlens": 1, "cache_batch_idx": make_int32(0, 1, 3)}, "cache_batch_idx"),
        (
            {**NEW_KV, "cache_seqlens": 5, "cache_batch_idx": make_int32(2, 0, 2)},
            "cache_batch_idx maps two writes to slot 5 of row 2",
        ),
        (
            {**NEW_KV, "cache_seqlens": make_int32(0, 0, CAPACITY), "cache_batch_idx": make_int32(2, 0, 2)},
            "cache_seqlens",
        ),
        (
            {**NEW_KV, "cache_seqlens": make_int32(0, 0, -1), "cache_batch_idx": make_int32(2, 0, 2)},
            "cache_seqlens",
        ),
        (
            {"cache_batch_idx": make_int32(0, 1, 2), "block_table": make_int32(0, 1, 2)[:, None]},
            "cache_batch_idx must be None",
        ),
    ],
)
def test_invalid_argument_is_rejected_by_name_before_any_write(options, error_message):
    caches = make_random_caches()
    originals = [cache.clone() for cache in caches]
    with assert_rejects(flash_attn_with_kvcache, error_message):
        flash_attn_with_kvcache(torch.ones(BATCH_SIZE, 1, 4, 16), *caches, **options)
    torch.testing.assert_close(list(caches), originals, atol=0, rtol=0)


@pytest.mark.parametrize(
    "invalid_option", [{"alibi_slopes": torch.ones(5)}, {"softcap": -1.0}, {"softmax_scale": "a"}]
)
@pytest.mark.parametrize(
    "context",
    [contextlib.nullcontext, lambda: FlopCounterMode(display=False)],
    ids=["plain", "dispatch mode"],
)
def test_invalid_attention_option_is_rejected_before_any_write(invalid_option, context):
    q, k, v = torch.ones(3, 1, 1, 2, 8)
    caches = torch.zeros(2, 1, 4, 2, 8)
    with context(), pytest.raises((ValueError, TypeError), match=next(iter(invalid_option))):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=1, **invalid_option)
    assert not caches.any()


@torch.no_grad()
def test_compiled_call_is_validated_before_any_write():
    q, k, v = torch.ones(3, 1, 1, 2, 8)
    caches = [torch.zeros(1, 4, 2, 8) for _ in range(2)]
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True)
    with pytest.raises(ValueError, match="softcap"):
        compiled(q, *caches, k, v, cache_seqlens=make_int32(1), softcap=-1.0)
    assert not any(cache.any() for cache in caches)
    torch.testing.assert_close(compiled(q, *caches, k, v, cache_seqlens=make_int32(0)), v)
    assert all(cache[:, 0].all() for cache in caches)
