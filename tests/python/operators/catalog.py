"""An example call of every operator in each main variant, for the tests that apply to all operators.

`CATALOG` maps a name to a function of `(dtype, n)` that returns a `Call`. `n` is roughly the number of tokens
or rows.
"""

from dataclasses import replace

import torch

import treadle
from operators import layouts, weights
from operators.harness import Call, make_int32, randn
from operators.quantized_caches import quantize_caches
from treadle import reference

NSA_CONFIG = treadle.nsa.Config(
    compress_block=8,
    compress_stride=4,
    select_block=8,
    select_count=4,
    first_blocks=1,
    local_blocks=1,
    window=9,
)
DENSE, PACKED, PAGED = (replace(x, fill_value=0.5) for x in (layouts.DENSE, layouts.PACKED, layouts.PAGED))

CATALOG = {}


def register_example(make_call):
    CATALOG[make_call.__name__.removeprefix("make_")] = make_call
    return make_call


def make_example(name, dtype=torch.float32, n=70):
    return CATALOG[name](dtype, n)


@register_example
def make_attention(dtype, n):
    return layouts.make_attention_call(
        [(n, n + 5)] * 2, dtype=dtype, layout=DENSE, causal=True, sinks=randn(4)
    )


@register_example
def make_attention_masked(dtype, n):
    return make_attention(dtype, n).replace(
        bias=randn(1, 4, n, n + 5, dtype=dtype),
        key_mask=torch.rand(2, n + 5) < 0.8,
        key_range=torch.stack([torch.randint(3, (2, n)), torch.full((2, n), n + 4)], dim=-1).int(),
        alibi_slopes=reference.alibi_slopes(4),
        softcap=5.0,
    )


@register_example
def make_attention_packed(dtype, n):
    lengths, layout = [(n, n + 9), (0, 3), (n // 3, n // 3)], replace(PACKED, padding=2)
    return layouts.make_attention_call(lengths, dtype=dtype, layout=layout, window=(40, 3), scale=0.2)


@register_example
def make_attention_paged(dtype, n):
    return layouts.make_attention_call(
        [(3, 5 * n), (3, n)], dtype=dtype, layout=PAGED, causal=True, sinks=randn(4)
    )


@register_example
def make_attention_int8(dtype, n):
    return quantize_caches(make_attention_paged(dtype, n), "int8")


@register_example
def make_attention_fp8(dtype, n):
    return quantize_caches(make_attention(dtype, n), "fp8")


@register_example
def make_merge_attention(dtype, n):
    outs = [randn(2, n, 4, 32, dtype=dtype) for _ in range(3)]
    return Call("merge_attention", outs=outs, lses=[randn(2, 4, n) for _ in outs])


@register_example
def make_append_kv(dtype, n):
    k_cache, v_cache = randn(2, n + 9, 3, 32, dtype=dtype), randn(2, n + 9, 3, 24, dtype=dtype)
    k, v = randn(2, n, 3, 32, dtype=dtype), randn(2, n, 3, 24, dtype=dtype)
    return Call("append_kv", k_cache=k_cache, v_cache=v_cache, k=k, v=v, start=make_int32([9, 2]))


@register_example
def make_append_kv_paged(dtype, n):
    _, ks, vs = layouts.make_random_qkv([(0, n + 9), (0, n + 2)], dtype=dtype)
    new_tokens = [ks[0][9:], ks[1][2:]]
    return Call(
        "append_kv",
        k_cache=PAGED.store_keys(ks),
        v_cache=PAGED.store_keys(vs),
        k=-PACKED.store(new_tokens),
        v=2 * PACKED.store(new_tokens),
        start=make_int32([9, 2]),
        block_table=PAGED.make_block_table(ks),
        cu_seqlens=PACKED.make_cu_seqlens(new_tokens),
    )


@register_example
def make_append_kv_int8(dtype, n):
    return quantize_caches(make_append_kv_paged(dtype, n), "int8")


@register_example
def make_sparse_attention(dtype, n):
    return layouts.make_sparse_call(
        [(n, n + 5)] * 2, 8, dtype=dtype, layout=DENSE, causal=True, sinks=randn(4)
    )


@register_example
def make_sparse_attention_paged(dtype, n):
    return layouts.make_sparse_call([(3, 5 * n), (3, n)], 32, count=40, dtype=dtype, layout=PAGED)


@register_example
def make_compress(dtype, n):
    return Call(
        "nsa.compress", x=randn(2, n, 3, 32, dtype=dtype), weight=randn(8, 3, dtype=dtype), cfg=NSA_CONFIG
    )


@register_example
def make_compress_packed(dtype, n):
    x = randn(2 * n, 3, 32, dtype=dtype)
    return Call(
        "nsa.compress", x=x, weight=None, cfg=NSA_CONFIG, cu_seqlens=make_int32([0, n // 2, n // 2, 2 * n])
    )


@register_example
def make_append_compressed(dtype, n):
    return Call(
        "nsa.append_compressed",
        cache_cmp=randn(2, n // 4, 3, 32, dtype=dtype),
        cache=randn(2, n, 3, 32, dtype=dtype),
        weight=randn(8, 3, dtype=dtype),
        cfg=NSA_CONFIG,
        start=make_int32([0, n // 2]),
        seqlens=make_int32([n, n]),
    )


@register_example
def make_compressed_attention(dtype, n):
    options = {"dtype": dtype, "layout": DENSE, "return_scores": True, "max_seqlen": 2 * n}
    return layouts.make_random_compressed_call([(n, 2 * n), (n, n)], NSA_CONFIG, **options)


@register_example
def make_compressed_attention_paged(dtype, n):
    return layouts.make_random_compressed_call([(1, 9 * n), (1, n)], NSA_CONFIG, dtype=dtype, layout=PAGED)


@register_example
def make_nsa_attention(dtype, n):
    return layouts.make_nsa_call([(n, n)] * 2, NSA_CONFIG, dtype=dtype, layout=DENSE)


@register_example
def make_nsa_attention_packed(dtype, n):
    return layouts.make_nsa_call([(n, n), (n // 3, n // 3)], NSA_CONFIG, dtype=dtype, layout=PACKED)


@register_example
def make_nsa_attention_paged(dtype, n):
    return layouts.make_nsa_call([(3, 5 * n + 3), (3, n + 3)], NSA_CONFIG, dtype=dtype, layout=PAGED)


@register_example
def make_bmm(dtype, n):
    return Call("bmm", batch1=randn(3, n, n + 7, dtype=dtype), batch2=randn(3, n + 7, 45, dtype=dtype))


@register_example
def make_baddbmm(dtype, n):
    return Call(
        "baddbmm", input=randn(n, 45, dtype=dtype), **make_bmm(dtype, n).arguments, beta=0.5, alpha=0.25
    )


@register_example
def make_baddbmm_out(dtype, n):
    return make_baddbmm(dtype, n).replace(out=randn(3, n, 45, dtype=dtype))


@register_example
def make_rotary(dtype, n):
    cos, sin = reference.rotary_tables(n + 9, 24)
    return Call("rotary", x=randn(2, n, 4, 32, dtype=dtype), cos=cos, sin=sin, offset=make_int32([9, 2]))


@register_example
def make_rotary_in_place(dtype, n):
    positions = torch.randint(n + 9, (2, n), dtype=torch.int32)
    return make_rotary(dtype, n).replace(offset=0, positions=positions, interleaved=True, inplace=True)


def _make_group_sizes(n):
    return make_int32([n // 4, 0, n - n // 4])


@register_example
def make_grouped_matmul(dtype, n):
    x, weight, bias = randn(n, 37, dtype=dtype), randn(3, 37, 45, dtype=dtype), randn(3, 45, dtype=dtype)
    return Call("grouped_matmul", x=x, weight=weight, bias=bias, sizes=_make_group_sizes(n))


@register_example
def make_grouped_bias_add(dtype, n):
    x, bias = randn(n, 150, dtype=dtype), randn(3, 150, dtype=dtype)
    return Call("grouped_bias_add", x=x, bias=bias, ends=_make_group_sizes(n).cumsum(0).int())


@register_example
def make_grouped_bias_add_grad(dtype, n):
    return Call("grouped_bias_add_grad", grad=randn(n, 150, dtype=dtype), sizes=_make_group_sizes(n))


@register_example
def make_grouped_bias_add_grad_3d(dtype, n):
    return Call("grouped_bias_add_grad", grad=randn(3, n, 150, dtype=dtype))


@register_example
def make_quantize_tensor(dtype, n):
    return Call("quantize_tensor", x=randn(2, n, 75, dtype=dtype), format="int8", block_shape=(1, 32))


@register_example
def make_dequantize_tensor(dtype, n):
    return Call("dequantize_tensor", x=reference.quantize_tensor(randn(2, n, 96), "mxfp4"), dtype=dtype)


@register_example
def make_linear(dtype, n):
    return weights.make_linear_call(n, 45, 77, "float", dtype)


@register_example
def make_linear_quantized(dtype, n):
    call = weights.make_linear_call(2 * n, 45, 77, "int8 16x48", dtype)
    return call.replace(x=call["x"].view(2, n, 77))


@register_example
def make_apply_moe(dtype, n):
    return weights.make_moe_call(n, "float", dtype, sizes=(45, 37))


@register_example
def make_apply_moe_quantized(dtype, n):
    return weights.make_moe_call(n, "mxfp4", dtype, sizes=(96, 64), activation="swiglu_oai")


DIFFERENTIABLE = [name for name in CATALOG if make_example(name, n=8).differentiable_labels]
