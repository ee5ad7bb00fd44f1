"""`treadle.flash_attn` against FlashAttention-2's documented semantics, except for the KV cache."""

import functools
import inspect
import math

import pytest
import torch

import treadle
from compat.assertions import assert_matches_reference, assert_rejects
from compat.references import (
    attend_dense,
    attend_packed,
    make_cu_seqlens,
    make_int32,
    paginate,
    rotate_pairs,
)
from support import DTYPES
from treadle import flash_attn as fa

Q_LENGTHS, K_LENGTHS = [7, 0, 70, 9], [7, 3, 140, 4]
VARLEN_ARGUMENTS = make_cu_seqlens(Q_LENGTHS), make_cu_seqlens(K_LENGTHS), max(Q_LENGTHS), max(K_LENGTHS)
SLOPES = torch.linspace(0.01, 0.3, 16).view(4, 4)
OPTIONS = {
    "default": {},
    "causal": {"causal": True, "softmax_scale": 0.3},
    "window": {"window_size": (5, 2)},
    "open left": {"window_size": (-1, 3)},
    "open right": {"window_size": (0, -1)},
    "causal window": {"causal": True, "window_size": [4, 4]},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": SLOPES[1]},
    "alibi by sequence": {"alibi_slopes": SLOPES, "causal": True},
    "sinks": {"sinks": torch.tensor([-1.0, 0.5, 2.0, 4.0]), "causal": True},
}
parametrize_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def to_reference_options(options):
    names = {"softmax_scale": "scale", "window_size": "window", "alibi_slopes": "slopes"}
    return {names.get(name, name): value for name, value in options.items()}


def test_signatures_match_flash_attention_2():
    options = (
        "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 alibi_slopes=None "
        "deterministic=False return_attn_probs=False"
    )
    lengths = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
    expected = {
        fa.flash_attn_func: f"q k v {options}",
        fa.flash_attn_kvpacked_func: f"q kv {options}",
        fa.flash_attn_qkvpacked_func: f"qkv {options}",
        fa.flash_attn_varlen_func: f"q k v {lengths} {options} block_table=None",
        fa.flash_attn_varlen_kvpacked_func: f"q kv {lengths} {options}",
        fa.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {options}",
        fa.flash_attn_with_kvcache: (
            "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
            "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
            "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
            "return_softmax_lse=False"
        ),
        fa.apply_rotary_emb: (
            "x cos sin interleaved=False inplace=False seqlen_offsets=0 cu_seqlens=None max_seqlen=None"
        ),
    }
    for function, signature in expected.items():
        parameters = inspect.signature(function).parameters.values()
        positional = [p.replace(annotation=p.empty) for p in parameters if p.kind != p.KEYWORD_ONLY]
        assert " ".join(map(str, positional)) == signature


def test_upstream_module_paths_are_importable():
    from treadle.flash_attn.bert_padding import unpad_input
    from treadle.flash_attn.flash_attn_interface import flash_attn_with_kvcache
    from treadle.flash_attn.layers.rotary import apply_rotary_emb

    assert unpad_input is fa.unpad_input
    assert flash_attn_with_kvcache is fa.flash_attn_with_kvcache
    assert apply_rotary_emb is fa.apply_rotary_emb


@parametrize_options
@pytest.mark.parametrize(("query_count", "key_count"), [(9, 40), (12, 5)])
def test_dense_functions_match_the_reference(query_count, key_count, options):
    q, kv = torch.randn(4, query_count, 4, 16), torch.randn(4, key_count, 2, 2, 16)

    def compute_reference(q, kv):
        return attend_dense(q, *kv.unbind(2), **to_reference_options(options))[0]

    assert_matches_reference(
        lambda q, kv: fa.flash_attn_func(q, *kv.unbind(2), **options), compute_reference, [q, kv]
    )
    assert_matches_reference(
        functools.partial(fa.flash_attn_kvpacked_func, **options), compute_reference, [q, kv]
    )


@parametrize_options
def test_varlen_functions_match_the_reference(options):
    q, kv = torch.randn(sum(Q_LENGTHS), 4, 16), torch.randn(sum(K_LENGTHS), 2, 2, 16)

    def compute_reference(q, kv):
        return attend_packed(q, *kv.unbind(1), Q_LENGTHS, K_LENGTHS, **to_reference_options(options))[0]

    def run_unpacked(q, kv):
        return fa.flash_attn_varlen_func(q, *kv.unbind(1), *VARLEN_ARGUMENTS, **options)

    assert_matches_reference(run_unpacked, compute_reference, [q, kv])
    assert_matches_reference(
        lambda *x: fa.flash_attn_varlen_kvpacked_func(*x, *VARLEN_ARGUMENTS, **options),
        compute_reference,
        [q, kv],
    )

    k_pool, v_pool, table = paginate(16, kv[:, 0].split(K_LENGTHS), kv[:, 1].split(K_LENGTHS))
    paged = fa.flash_attn_varlen_func(q, k_pool, v_pool, *VARLEN_ARGUMENTS, **options, block_table=table)
    torch.testing.assert_close(paged, compute_reference(q, kv))


@parametrize_options
def test_qkvpacked_functions_match_the_reference(options):
    assert_matches_reference(
        functools.partial(fa.flash_attn_qkvpacked_func, **options),
        lambda qkv: attend_dense(*qkv.unbind(2), **to_reference_options(options))[0],
        [torch.randn(4, 20, 3, 4, 16)],
    )
    assert_matches_reference(
        lambda qkv: fa.flash_attn_varlen_qkvpacked_func(
            qkv, make_cu_seqlens(Q_LENGTHS), max(Q_LENGTHS), **options
        ),
        lambda qkv: attend_packed(*qkv.unbind(1), Q_LENGTHS, Q_LENGTHS, **to_reference_options(options))[0],
        [torch.randn(sum(Q_LENGTHS), 3, 4, 16)],
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_sinks_get_gradients_in_every_dtype(dtype):
    inputs = [x.to(dtype) for x in (torch.randn(2, 70, 8, 64), *torch.randn(2, 2, 70, 2, 64), torch.randn(8))]
    assert_matches_reference(
        lambda q, k, v, sinks: fa.flash_attn_func(q, k, v, causal=True, sinks=sinks),
        lambda q, k, v, sinks: attend_dense(q, k, v, causal=True, sinks=sinks)[0],
        inputs,
    )


def test_return_attn_probs_gives_lse_with_empty_rows_at_plus_infinity():
    q, k, v = torch.randn(sum(Q_LENGTHS), 4, 16), *torch.randn(2, sum(K_LENGTHS), 2, 16)
    result = fa.flash_attn_varlen_func(q, k, v, *VARLEN_ARGUMENTS, causal=True, return_attn_probs=True)
    torch.testing.assert_close(result, (*attend_packed(q, k, v, Q_LENGTHS, K_LENGTHS, causal=True), None))

    q, k, v = torch.randn(1, 5, 1, 8), *torch.randn(2, 1, 2, 1, 8)
    q[0, 4] = math.nan
    out, lse, _ = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert not out[0, :3].any()
    assert lse[0, 0, :3].tolist() == [math.inf] * 3
    assert lse[0, 0, 3].isfinite()
    assert lse[0, 0, 4].isnan()


def test_dropout_matches_treadle_attention():
    q, k, v = torch.randn(3, 1, 30, 2, 8)
    torch.manual_seed(3)
    out = fa.flash_attn_func(q, k, v, 0.4)
    torch.manual_seed(3)
    assert torch.equal(out, treadle.attention(q, k, v, dropout_p=0.4))
    assert not torch.allclose(out, fa.flash_attn_func(q, k, v))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("start", [3, make_int32(9, 0)], ids=["int", "tensor"])
def test_rotary_matches_the_reference(start, inplace, interleaved, dtype):
    cos, sin = (table.to(dtype) for table in treadle.rotary_tables(20, 16))
    positions = torch.as_tensor(start).view(-1, 1) + torch.arange(6)

    def run_compat(x):
        x_copy = x.clone()
        out = fa.apply_rotary_emb(x_copy, cos, sin, interleaved, inplace, start)
        assert torch.equal(x_copy, out if inplace else x)
        return out

    x = torch.randn(2, 6, 3, 24, dtype=dtype)
    assert_matches_reference(run_compat, lambda x: rotate_pairs(x, cos, sin, positions, interleaved), [x])


def test_packed_rotary_matches_the_reference():
    cos, sin = treadle.rotary_tables(20, 8)
    assert_matches_reference(
        lambda x: fa.apply_rotary_emb(
            x, cos, sin, False, False, make_int32(5, 1), make_cu_seqlens([2, 3]), 3
        ),
        lambda x: rotate_pairs(x, cos, sin, make_int32(5, 6, 1, 2, 3), False),
        [torch.randn(5, 2, 8)],
    )


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64], ids=str)
def test_pad_inverts_unpad(mask_dtype):
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], dtype=mask_dtype)
    tokens, indices, *lengths = fa.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()])
    assert indices.tolist() == [1, 2, 3, 8, 10]
    torch.testing.assert_close(lengths, [make_int32(0, 3, 3, 5), 3, make_int32(3, 0, 2)])

    padded = fa.pad_input(tokens, indices, 3, 4)
    valid_mask = mask[..., None, None].expand_as(x).float()
    assert torch.equal(padded, x * valid_mask)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], valid_mask)


def test_unpad_stores_unused_tokens_without_counting_them():
    mask, unused = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0]]), torch.tensor([[0, 0, 1, 1], [0, 1, 0, 0]])
    tokens, _, *lengths = fa.unpad_input(torch.arange(8).view(2, 4), mask, unused)
    assert tokens.tolist() == [0, 1, 2, 3, 4, 5]
    torch.testing.assert_close(lengths, [make_int32(0, 4, 6), 4, make_int32(2, 1)])


def test_compiles_into_one_graph():
    function = functools.partial(fa.flash_attn_qkvpacked_func, window_size=(3, -1))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_matches_reference(
        compiled, lambda qkv: attend_dense(*qkv.unbind(2), window=(3, -1))[0], [torch.randn(2, 9, 3, 2, 8)]
    )


X = torch.zeros(1, 4, 2, 8)


@pytest.mark.parametrize(
    ("function", "arguments", "options", "error_message"),
    [
        (fa.flash_attn_func, (X, X, X[:, :3]), {}, "v"),
        (fa.flash_attn_func, (X.double(),) * 3, {}, "q"),
        (fa.flash_attn_func, (X, X, X), {"window_size": (1,)}, "window_size"),
        (fa.flash_attn_func, (X, X, X), {"softcap": -1.0}, "softcap"),
        (fa.flash_attn_func, (X, X, X), {"alibi_slopes": torch.ones(3)}, "alibi_slopes"),
        (fa.flash_attn_func, (X, X, X), {"return_softmax": True}, "return_softmax"),
        (fa.flash_attn_kvpacked_func, (X, X), {}, "kv must have 5 axes"),
        (fa.flash_attn_qkvpacked_func, (torch.zeros(1, 4, 2, 2, 8),), {}, "qkv must"),
        (
            fa.flash_attn_varlen_func,
            (X[0], X[0], X[0], make_int32(0, 4), make_int32(0, 5), 4, 5),
            {},
            "cu_seqlens_k",
        ),
        (
            fa.flash_attn_varlen_qkvpacked_func,
            (torch.zeros(4, 3, 2, 8), make_int32(0, 5), 5),
            {},
            r"cu_seqlens\b",
        ),
        (fa.apply_rotary_emb, (X, torch.ones(4, 4), torch.ones(4, 4)), {"seqlen_offsets": 1}, "position"),
        (fa.unpad_input, (X, torch.ones(1, 5)), {}, "attention_mask"),
        (fa.pad_input, (X[0], torch.arange(3), 1, 4), {}, "indices must have"),
        (fa.pad_input, (X[0], torch.arange(4), 1, 3), {}, "indices must lie"),
    ],
)
def test_invalid_argument_is_rejected_by_name(function, arguments, options, error_message):
    with assert_rejects(function, error_message):
        function(*arguments, **options)


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_3_argument_order_is_rejected(causal):
    """FlashAttention-3 has no `dropout_p`: `softmax_scale` and `causal` directly follow the tensors."""
    x, cu_seqlens = torch.ones(1, 4, 2, 8), make_cu_seqlens([4])
    with pytest.raises(TypeError, match="flash_attn_func: softmax_scale must be a number, but is a bool"):
        fa.flash_attn_func(x, x, x, 0.125, causal)
    with pytest.raises(TypeError, match="softmax_scale must be a number, but is a bool"):
        fa.flash_attn_varlen_func(x[0], x[0], x[0], cu_seqlens, cu_seqlens, 4, 4, 0.125, causal)
    with pytest.raises(TypeError, match="softmax_scale must be a number, but is a bool"):
        fa.flash_attn_qkvpacked_func(torch.ones(1, 4, 3, 2, 8), 0.125, causal)
