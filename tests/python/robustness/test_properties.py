"""Property tests: every operator is accurate over random shapes, strides, lengths, block tables and options.

The examples are derandomized. `TREADLE_EXAMPLES` sets their number per operator, 60 by default.
"""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

from operators import layouts as storage_layouts
from operators.harness import Call, make_int32, randn
from robustness.strategies import (
    draw_head_counts,
    draw_nsa_config,
    draw_restrided_call,
    make_dtypes,
    make_layouts,
    make_optional,
    make_sizes,
)
from treadle import reference

CALL_STRATEGIES = {}


def register_strategy(draw_call):
    name = draw_call.__name__.removeprefix("draw_")
    CALL_STRATEGIES[name] = st.composite(draw_call)()
    return CALL_STRATEGIES[name]


def make_batches(strategy):
    return st.lists(strategy, min_size=1, max_size=3)


def draw_attention_sizes(draw):
    dtype = draw(make_dtypes())
    dims = make_sizes(130, min_size=2 if dtype == torch.float32 else 16)
    return {"heads": draw(draw_head_counts()), "dims": (draw(dims), draw(dims)), "dtype": dtype}


def draw_lengths(draw, dtype):
    """Draws `(query_count, key_count)` pairs, plus one that stabilizes 16-bit error norms."""
    lengths = draw(
        make_batches(st.tuples(make_sizes(70), make_sizes(300)) | st.tuples(make_sizes(4), make_sizes(1100)))
    )
    return lengths if dtype == torch.float32 else [*lengths, (40, 60)]


def draw_options(draw, options):
    """Draws a subset of `options`, which maps an argument's name to a function that returns its value."""
    return {name: options[name]() for name in sorted(draw(st.sets(st.sampled_from(sorted(options)))))}


def draw_broadcast_shape(draw, shape):
    return [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, len(shape))) :]


@register_strategy
def draw_attention(draw):
    shapes, layout = draw_attention_sizes(draw), draw(make_layouts())
    lengths = draw_lengths(draw, shapes["dtype"])
    call = storage_layouts.make_attention_call(lengths, layout=layout, **shapes)
    batch, heads = len(lengths), call["q"].shape[-2]
    key_capacity = (
        call["block_table"].shape[1] * layout.page_size if layout.page_size else call["k"].shape[-3]
    )
    mask_shape = (key_capacity,) if layout.is_packed and not layout.page_size else (batch, key_capacity)

    def make_key_range():
        ranges = [
            torch.randint(-2, key_count + 3, (query_count, 2)).sort().values
            for query_count, key_count in lengths
        ]
        return layout.store(ranges, fill_value=0).int()

    def draw_bias():
        values = randn(*draw_broadcast_shape(draw, (batch, heads, call["q"].shape[1], key_capacity)) or [1])
        return values > -1 if draw(st.booleans()) else values.to(call.dtype)

    options = {
        "scale": lambda: draw(st.sampled_from([-0.1, 0.05, 0.2])),
        "causal": lambda: True,
        "window": lambda: (draw(make_optional(make_sizes(300))), draw(make_optional(make_sizes(40)))),
        "softcap": lambda: draw(st.sampled_from([2.0, 30.0])),
        "sinks": lambda: randn(heads),
        "alibi_slopes": lambda: torch.rand(draw(st.sampled_from([(heads,), (batch, heads)]))) / 8,
        "key_mask": lambda: torch.rand(mask_shape) < draw(st.sampled_from([0.1, 0.9])),
        "key_range": make_key_range,
        "return_lse": lambda: False,
    }
    if not layout.is_packed and not layout.page_size:
        options["bias"] = draw_bias
    return call.replace(**draw_options(draw, options))


@register_strategy
def draw_sparse_attention(draw):
    shapes = draw_attention_sizes(draw)
    lengths = draw_lengths(draw, shapes["dtype"])
    options = {"scale": lambda: 0.2, "causal": lambda: True, "sinks": lambda: randn(shapes["heads"][0])}
    return storage_layouts.make_sparse_call(
        lengths,
        draw(make_sizes(300, min_size=1)),
        list_heads=draw(st.sampled_from([1, *shapes["heads"]])),
        count=draw(make_sizes(20)),
        layout=draw(make_layouts()),
        **shapes,
        **draw_options(draw, options),
    )


def draw_nsa_arguments(draw):
    """Draws arguments whose `lengths` are `(query_count, token_count)`, with equal query counts if dense."""
    shapes, layout = draw_attention_sizes(draw), draw(make_layouts(padded=False))
    lengths = draw_lengths(draw, shapes["dtype"])
    lengths = [
        (query_count if layout.is_packed else lengths[-1][0], prefix_length)
        for query_count, prefix_length in lengths
    ]
    lengths = [(query_count, query_count + prefix_length) for query_count, prefix_length in lengths]
    return {"lengths": lengths, "cfg": draw(draw_nsa_config()), "layout": layout, **shapes}


@register_strategy
def draw_compressed_attention(draw):
    options = draw_options(draw, {"scale": lambda: 0.2, "return_scores": lambda: True})
    return storage_layouts.make_random_compressed_call(**draw_nsa_arguments(draw), **options)


@register_strategy
def draw_nsa_attention(draw):
    arguments = draw_nsa_arguments(draw)
    if arguments["layout"].is_packed and not arguments["layout"].page_size:
        arguments["lengths"] = [(query_count, query_count) for query_count, _ in arguments["lengths"]]
    return storage_layouts.make_nsa_call(**arguments)


@register_strategy
def draw_merge_attention(draw):
    *batch, token_count, heads = (
        *draw(st.lists(st.integers(0, 3), max_size=1)),
        draw(make_sizes(40)),
        draw(make_sizes(5, 1)),
    )
    shape = (*batch, token_count, heads, draw(make_sizes(130, min_size=2)))
    dtype, partials = draw(make_dtypes()), range(draw(st.integers(1, 5)))
    lses = [randn(*batch, heads, token_count) for _ in partials]
    for lse in lses[1:]:
        lse[torch.rand_like(lse) < 0.2] = -math.inf
    return Call("merge_attention", outs=[randn(*shape, dtype=dtype) for _ in partials], lses=lses)


def draw_sequences(draw, lengths, dtype):
    return storage_layouts.make_random_sequences(
        lengths, draw(st.integers(1, 4)), draw(make_sizes(130, min_size=1)), dtype
    )


def make_block_table_argument(layout, tokens, name="block_table"):
    return {name: layout.make_block_table(tokens)} if layout.page_size else {}


@register_strategy
def draw_append_kv(draw):
    source, cache = draw(make_layouts(paged=False, padded=False)), draw(make_layouts(["BSND", "BNSD"]))
    starts, counts = zip(*draw(make_batches(st.tuples(make_sizes(130), make_sizes(40)))), strict=True)
    counts = counts if source.is_packed else counts[:1] * len(counts)
    ks = draw_sequences(draw, map(sum, zip(starts, counts, strict=True)), draw(make_dtypes()))
    value_dim = draw(make_sizes(70, min_size=1))
    vs = [randn(*k.shape[:2], value_dim, dtype=k.dtype) for k in ks]
    new_ks, new_vs = ([-x[start:] for x, start in zip(xs, starts, strict=True)] for xs in (ks, vs))
    return Call(
        "append_kv",
        k_cache=cache.store_keys(ks),
        v_cache=cache.store_keys(vs),
        k=source.store(new_ks),
        v=source.store(new_vs),
        start=make_int32(starts),
        cu_seqlens=source.make_cu_seqlens(new_ks) if source.is_packed else None,
        **make_block_table_argument(cache, ks),
    )


def draw_compression_weight(draw, cfg, x):
    return randn(cfg.compress_block, x.shape[-2], dtype=x.dtype) if draw(st.booleans()) else None


@register_strategy
def draw_compress(draw):
    cfg, layout = draw(draw_nsa_config()), draw(make_layouts(paged=False, padded=False))
    lengths = draw(make_batches(make_sizes(130)))
    xs = draw_sequences(
        draw, lengths if layout.is_packed else lengths[:1] * len(lengths), draw(make_dtypes())
    )
    offsets = layout.make_cu_seqlens(xs) if layout.is_packed else None
    weight = draw_compression_weight(draw, cfg, xs[0])
    return Call("nsa.compress", x=layout.store(xs), weight=weight, cfg=cfg, cu_seqlens=offsets)


@register_strategy
def draw_append_compressed(draw):
    cfg, lengths = draw(draw_nsa_config()), draw(make_batches(make_sizes(130)))
    cache, cache_cmp = draw(make_layouts(["BSND", "BNSD"])), draw(make_layouts(["BSND", "BNSD"]))
    xs = draw_sequences(draw, lengths, draw(make_dtypes()))
    entries = [torch.zeros_like(x[: storage_layouts.count_entries(len(x), cfg)]) for x in xs]
    return Call(
        "nsa.append_compressed",
        cache_cmp=cache_cmp.store_keys(entries),
        cache=cache.store_keys(xs),
        weight=draw_compression_weight(draw, cfg, xs[0]),
        cfg=cfg,
        start=make_int32([draw(st.integers(0, length)) for length in lengths]),
        seqlens=make_int32(lengths),
        **make_block_table_argument(cache, xs),
        **make_block_table_argument(cache_cmp, entries, "block_table_cmp"),
    )


@register_strategy
def draw_rotary(draw):
    layout, lengths = draw(make_layouts(paged=False, padded=False)), draw(make_batches(make_sizes(40)))
    xs = draw_sequences(
        draw, lengths if layout.is_packed else lengths[:1] * len(lengths), draw(make_dtypes())
    )
    x, max_offset = layout.store(xs), draw(make_sizes(300, min_size=1))
    cos, sin = reference.rotary_tables(max(lengths) + max_offset, 2 * draw(st.integers(0, x.shape[-1] // 2)))
    position_options = [
        {},
        {"offset": max_offset},
        {"offset": torch.randint(max_offset + 1, (len(xs),)).int()},
        {"positions": torch.randint(len(cos), x.shape[:-2]).int()},
    ]
    return Call(
        "rotary",
        x=x,
        cos=cos,
        sin=sin,
        cu_seqlens=layout.make_cu_seqlens(xs) if layout.is_packed else None,
        **position_options[draw(st.integers(0, len(position_options) - 1))],
        **draw_options(draw, {"interleaved": lambda: True, "inplace": lambda: True}),
    )


def draw_out_dtype(draw):
    return {"out_dtype": torch.float32} if draw(st.booleans()) else {}


@register_strategy
def draw_bmm(draw):
    batch, m, k, n = draw(st.tuples(st.integers(1, 3), make_sizes(140), make_sizes(1100), make_sizes(300)))
    dtype = draw(make_dtypes())
    a, b = randn(batch, m, k, dtype=dtype), randn(batch, k, n, dtype=dtype)
    return Call("bmm", batch1=a, batch2=b, **draw_out_dtype(draw))


@register_strategy
def draw_baddbmm(draw):
    bmm_call = draw(draw_bmm)
    shape = (*bmm_call["batch1"].shape[:2], bmm_call["batch2"].shape[2])
    factors = st.sampled_from([1, 0, -0.5, 3.0])
    addend = randn(*draw_broadcast_shape(draw, shape), dtype=bmm_call.dtype)
    call = Call("baddbmm", input=addend, **bmm_call.arguments, beta=draw(factors), alpha=draw(factors))
    if "out_dtype" in call.arguments or draw(st.booleans()):
        return call
    return call.replace(out=randn(*shape, dtype=call.dtype))


def draw_grouped_rows(draw):
    """Draws `x`, the number of groups, and the `sizes` or `ends` argument that partitions its rows."""
    counts = make_int32(draw(st.lists(make_sizes(20) | make_sizes(600), min_size=1, max_size=4)))
    x = randn(int(counts.sum()), draw(make_sizes(140)), dtype=draw(make_dtypes()))
    return x, len(counts), {"sizes": counts} if draw(st.booleans()) else {"ends": counts.cumsum(0).int()}


@register_strategy
def draw_grouped_matmul(draw):
    (x, group_count, group_argument), n = draw_grouped_rows(draw), draw(make_sizes(140))
    weight = randn(group_count, x.shape[1], n, dtype=x.dtype)
    bias = randn(group_count, n, dtype=x.dtype) if draw(st.booleans()) else None
    return Call("grouped_matmul", x=x, weight=weight, bias=bias, **group_argument)


@register_strategy
def draw_grouped_bias_add(draw):
    x, group_count, group_argument = draw_grouped_rows(draw)
    return Call("grouped_bias_add", x=x, bias=randn(group_count, x.shape[1], dtype=x.dtype), **group_argument)


@register_strategy
def draw_grouped_bias_add_grad(draw):
    x, group_count, group_argument = draw_grouped_rows(draw)
    if draw(st.booleans()):
        x, group_argument = randn(group_count, *x.shape, dtype=x.dtype), {}
    return Call("grouped_bias_add_grad", grad=x, **group_argument, **draw_out_dtype(draw))


@pytest.mark.parametrize("name", CALL_STRATEGIES)
@settings(
    max_examples=int(os.environ.get("TREADLE_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_accuracy_of_random_calls(check_accuracy, name, data, seed):
    torch.manual_seed(seed)
    call = data.draw(CALL_STRATEGIES[name].flatmap(draw_restrided_call))
    note(call.map(lambda _, x: f"{x.dtype} {list(x.shape)} with strides {x.stride()}").arguments)
    check_accuracy(call)
