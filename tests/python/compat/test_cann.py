"""CANN's `flash_attn`, `flash_attn_metadata` and `grouped_bias_add_grad`."""

import math

import pytest
import torch

from compat.assertions import assert_matches_reference, assert_rejects
from compat.references import attend_dense, attend_sequences, make_cu_seqlens, make_int32, paginate
from support import DTYPES
from treadle import cann

CAUSAL_MASK = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
MASKS = {
    "all": ({}, {}),
    "causal": ({"mask_mode": 3}, {"causal": True}),
    "window": ({"mask_mode": 4, "win_left": 6, "win_right": 2}, {"window": (6, 2)}),
    "open window": ({"mask_mode": 4, "win_left": 3}, {"window": (3, -1)}),
}
POOL_CONVERTERS = {
    "PA_BBND": lambda pool: pool,
    "PA_BNBD": lambda pool: pool.transpose(1, 2).contiguous(),
    "PA_NZ": lambda pool: torch.stack(pool.transpose(1, 2).split(16, dim=-1), dim=2),
}
LAYOUTS = [
    *((layout, kv, layout) for layout in ("BSND", "BNSD", "TND") for kv in (layout, *POOL_CONVERTERS)),
    ("BNSD", "BNSD", "BSND"),
    ("BNSD", "PA_NZ", "BSND"),
]
Q_USED, KV_USED = [6, 1, 8], [40, 17, 3]


def store_sequences(sequences, layout, padding):
    """Stores `sequences` in `layout`, each followed by at least one row filled with `padding`.

    Returns `(tensor, cu_seqlens)`, where `cu_seqlens` is None unless `layout` is TND.
    """
    max_length = max(map(len, sequences))
    row_counts = [len(x) + 1 if layout == "TND" else max_length + 1 for x in sequences]
    padded = [
        torch.cat((x, x.new_full((n - len(x), *x.shape[1:]), padding)))
        for x, n in zip(sequences, row_counts, strict=True)
    ]
    if layout == "TND":
        return torch.cat(padded), make_cu_seqlens(row_counts)
    dense = torch.stack(padded)
    return dense.transpose(1, 2).contiguous() if layout == "BNSD" else dense, None


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize(("layout_q", "layout_kv", "layout_out"), LAYOUTS)
def test_accuracy_across_layouts_masks_and_lengths(layout_q, layout_kv, layout_out, with_sinks, mask):
    qs = torch.randn(sum(Q_USED), 4, 32).split(Q_USED)
    ks, vs = (x.split(KV_USED) for x in torch.randn(2, sum(KV_USED), 2, 32))
    sinks = torch.randn(4) if with_sinks else None
    outs, lses = attend_sequences(qs, ks, vs, scale=0.2, sinks=sinks, **MASKS[mask][1])
    expected_lse = store_sequences([lse.T for lse in lses], "TND" if layout_q == "TND" else "BSND", math.inf)[
        0
    ].mT

    common_options = {
        "layout_q": layout_q,
        "layout_kv": layout_kv,
        "layout_out": layout_out,
        **MASKS[mask][0],
    }
    common_options.update(
        seqused_q=make_int32(*Q_USED), seqused_kv=make_int32(*KV_USED), max_seqlen_q=8, max_seqlen_kv=40
    )
    q, common_options["cu_seqlens_q"] = store_sequences(qs, layout_q, math.nan)
    if layout_kv in POOL_CONVERTERS:
        *pools, table = paginate(16, ks, vs)
        k, v = map(POOL_CONVERTERS[layout_kv], pools)
    else:
        k, common_options["cu_seqlens_kv"] = store_sequences(ks, layout_kv, math.nan)
        v, _ = store_sequences(vs, layout_kv, math.nan)
        table = None
    out, lse = cann.flash_attn(
        q,
        k,
        v,
        table,
        sinks=sinks,
        metadata=cann.flash_attn_metadata(4, 2, 32, batch_size=3, **common_options),
        softmax_scale=0.2,
        attn_mask=None if mask == "all" else CAUSAL_MASK,
        return_softmax_lse=True,
        **common_options,
    )
    torch.testing.assert_close((out, lse), (store_sequences(outs, layout_out, 0)[0], expected_lse))
    assert out.is_contiguous()


def test_defaults_are_a_scale_of_one_and_a_single_zero_for_lse():
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    expected = attend_dense(q, k, v, scale=1)[0], torch.zeros(1)
    torch.testing.assert_close(cann.flash_attn(q, k, v), expected)
    assert cann.flash_attn_metadata(2, 2, 8).dtype == torch.int32


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_match_the_reference(dtype):
    def run_compat(q, k, v, sinks):
        layouts = {"layout_q": "BNSD", "layout_kv": "BNSD"}
        return cann.flash_attn(q, k, v, sinks=sinks, softmax_scale=0.125, mask_mode=3, **layouts)[0]

    def compute_reference(*inputs):
        return attend_dense(*(x.transpose(1, 2) for x in inputs[:3]), causal=True, sinks=inputs[3])[0]

    inputs = torch.randn(2, 8, 40, 64), *torch.randn(2, 2, 2, 70, 64), torch.randn(8)
    assert_matches_reference(run_compat, compute_reference, [x.to(dtype) for x in inputs])


@pytest.mark.parametrize("spare_pages", [0, 20])
@pytest.mark.parametrize("invalid_page", [-1, 999])
def test_nz_table_entries_are_checked_only_where_they_are_read(invalid_page, spare_pages):
    q, k, v = torch.randn(1, 1, 2, 32), *torch.randn(2, 1, 32, 2, 32)
    *pools, table = paginate(16, k, v, spare_pages=spare_pages)
    table[0, 1] = invalid_page

    def attend(key_count):
        return cann.flash_attn(
            q,
            *map(POOL_CONVERTERS["PA_NZ"], pools),
            table,
            seqused_kv=make_int32(key_count),
            layout_kv="PA_NZ",
        )

    torch.testing.assert_close(attend(16)[0], attend_dense(q, k[:, :16], v[:, :16], scale=1)[0])
    with assert_rejects(cann.flash_attn, f"block_table.*{invalid_page}"):
        attend(17)


@pytest.mark.parametrize(
    ("options", "error_message"),
    [
        ({"mask_mode": 2}, "mask_mode must be"),
        ({"mask_mode": 3, "win_left": 4}, "must be -1 with mask_mode 3"),
        ({"mask_mode": 4, "win_right": -2}, "at least -1"),
        ({"attn_mask": CAUSAL_MASK}, "attn_mask must be None"),
        ({"mask_mode": 3, "attn_mask": CAUSAL_MASK[:4, :4]}, r"fixed .* triangle.*has shape \(4, 4\)"),
        ({"mask_mode": 3, "attn_mask": CAUSAL_MASK.T}, r"attn_mask\[0, 1\] is 0"),
        ({"mask_mode": 4, "attn_mask": torch.ones_like(CAUSAL_MASK)}, r"attn_mask\[0, 0\] is 1"),
        ({"layout_q": "BSH"}, "layout_q must be"),
        ({"layout_kv": "TND"}, "layout_kv must be"),
        ({"layout_q": "TND", "layout_kv": "TND"}, "layout_out must be"),
        ({"layout_q": "TND", "layout_kv": "TND", "layout_out": "TND"}, "cu_seqlens_q must be given"),
        ({"cu_seqlens_kv": make_int32(0, 4)}, "cu_seqlens_kv must be None"),
        ({"block_table": make_int32(0)[None]}, "block_table must be None"),
        ({"layout_kv": "PA_BBND"}, "block_table must be given"),
        ({"layout_kv": "PA_BBND", "block_table": make_int32(0)[None]}, "seqused_kv"),
        ({"layout_kv": "PA_NZ", "block_table": make_int32(0)[None]}, "k must have 5 axes"),
        ({"seqused_kv": make_int32(5)}, "seqused_kv"),
    ],
)
def test_flash_attn_rejects_invalid_arguments(options, error_message):
    with assert_rejects(cann.flash_attn, error_message):
        cann.flash_attn(*torch.zeros(3, 1, 4, 2, 16), **options)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mask_edited_after_a_call_is_rejected(mode):
    with mode():
        x, mask = torch.zeros(1, 4, 2, 16), CAUSAL_MASK.bool()
        cann.flash_attn(x, x, x, mask_mode=3, attn_mask=mask)
        mask[3, 1] = True
        with assert_rejects(cann.flash_attn, r"attn_mask\[3, 1\] is True"):
            cann.flash_attn(x, x, x, mask_mode=3, attn_mask=mask)


def test_compiled_graph_validates_the_mask():
    x = torch.randn(1, 4, 2, 16)
    compiled = torch.compile(cann.flash_attn, fullgraph=True, backend="aot_eager")
    out, _ = compiled(x, x, x, mask_mode=3, attn_mask=CAUSAL_MASK)
    torch.testing.assert_close(out, attend_dense(x, x, x, scale=1, causal=True)[0])
    with pytest.raises(RuntimeError, match="attn_mask must be CANN's fixed"):
        compiled(x, x, x, mask_mode=3, attn_mask=1 - CAUSAL_MASK)


@pytest.mark.parametrize(
    ("sizes", "options", "error_message"),
    [
        ((3, 2, 64), {}, "num_heads_q"),
        ((2, 2, 0), {}, "head_dim"),
        ((2, 2, 64), {"mask_mode": 1}, "mask_mode"),
        ((2, 2, 64), {"layout_kv": "NZ"}, "layout_kv"),
    ],
)
def test_flash_attn_metadata_rejects_invalid_arguments(sizes, options, error_message):
    with assert_rejects(cann.flash_attn_metadata, error_message):
        cann.flash_attn_metadata(*sizes, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped_bias_add_grad_sums_each_group(dtype):
    grad, sizes = torch.randint(-4, 5, (40, 10)).to(dtype), [5, 0, 25, 10]
    expected = torch.stack([group.double().sum(0) for group in grad.split(sizes)]).to(dtype)
    assert torch.equal(cann.grouped_bias_add_grad(grad, make_cu_seqlens(sizes)[1:]), expected)
    assert torch.equal(cann.grouped_bias_add_grad(grad, torch.tensor(sizes), 1), expected)
    equal_groups = grad.view(4, 10, 10)
    assert torch.equal(cann.grouped_bias_add_grad(equal_groups), equal_groups.double().sum(1).to(dtype))


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        ((make_int32(4), 2), "group_idx_type"),
        ((make_int32(3, 2, 4),), "group_idx"),
        ((make_int32(1, 2), 1), "group_idx"),
        ((), "grad_y"),
    ],
)
def test_grouped_bias_add_grad_rejects_invalid_arguments(arguments, error_message):
    with assert_rejects(cann.grouped_bias_add_grad, error_message):
        cann.grouped_bias_add_grad(torch.ones(4, 3), *arguments)
