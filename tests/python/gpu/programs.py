"""A call of every public function that accepts CUDA tensors, built on the CPU and moved with `to`."""

from dataclasses import dataclass
from functools import partial

import torch

import treadle
from operators.catalog import CATALOG, NSA_CONFIG, make_example
from operators.harness import Call, make_int32, randn
from treadle import reference
from treadle.flash_attn.layers.rotary import apply_rotary_emb


@dataclass
class Program:
    call: Call
    function: object = None  # None selects the function that `call` names
    is_differentiable: bool = True

    def to(self, device):
        return Program(self.call.map(lambda _, x: x.to(device)), self.function, self.is_differentiable)

    def evaluate(self):
        """Returns the results, then the gradients. Unlike `Call.evaluate`, it creates no host tensor."""
        call = self.call.with_requires_grad() if self.is_differentiable else self.call
        results = call.run(self.function)
        leaves = [x for x in call.tensors.values() if x.requires_grad]
        if not leaves:
            return results
        gradients = torch.autograd.grad(results[0], leaves, results[0].detach().cos(), materialize_grads=True)
        return [*(x.detach() for x in results), *gradients]


def _make_operator_program(name):
    return Program(make_example(name))


OPERATORS = {name: partial(_make_operator_program, name) for name in CATALOG}
COMPOSITES = {}


def register_program(make_program):
    COMPOSITES[make_program.__name__.removeprefix("make_")] = make_program
    return make_program


def _make_qkv(*token_shape):
    return {"q": randn(*token_shape, 4, 32), "k": randn(*token_shape, 2, 32), "v": randn(*token_shape, 2, 32)}


@register_program
def make_sdpa_top_left():
    operands = {"query": randn(2, 4, 20, 32), "key": randn(2, 2, 50, 32), "value": randn(2, 2, 50, 32)}
    return Program(Call("scaled_dot_product_attention", **operands, is_causal=True, enable_gqa=True))


@register_program
def make_sdpa_broadcast():
    operands = {"query": randn(3, 2, 4, 20, 32), "key": randn(4, 50, 32), "value": randn(50, 32)}
    return Program(Call("scaled_dot_product_attention", **operands, attn_mask=randn(20, 50)))


@register_program
def make_flash_varlen():
    offsets = {"cu_seqlens_q": make_int32([0, 9, 60]), "cu_seqlens_k": make_int32([0, 30, 60])}
    options = {"max_seqlen_q": 51, "max_seqlen_k": 30, "causal": True, "sinks": randn(4)}
    return Program(Call("flash_attn.flash_attn_varlen_func", **_make_qkv(60), **offsets, **options))


def _make_kvcache_program(**options):
    cos, sin = reference.rotary_tables(40, 16)
    caches = {"k_cache": randn(3, 40, 2, 32), "v_cache": randn(3, 40, 2, 32)}
    call = Call(
        "flash_attn_with_kvcache", **_make_qkv(2, 3), **caches, rotary_cos=cos, rotary_sin=sin, **options
    )

    def run_decoding_step(k_cache, v_cache, **arguments):
        out, lse = treadle.flash_attn.flash_attn_with_kvcache(
            k_cache=k_cache, v_cache=v_cache, **arguments, return_softmax_lse=True
        )
        # `Call.run` returns only the written tensors, so fold `out` and `lse` into one of them.
        v_cache[:2, :3, :, :] += out[:, :, :2] + lse.mT[:, :, :2, None]

    return Program(call, run_decoding_step)


@register_program
def make_flash_kvcache():
    return _make_kvcache_program(cache_seqlens=20, causal=True)


@register_program
def make_flash_kvcache_with_batch_indices():
    return _make_kvcache_program(
        cache_seqlens=make_int32([30, 9]),
        cache_batch_idx=make_int32([2, 0]),
        cache_leftpad=make_int32([4, 0]),
    )


@register_program
def make_flash_rotary():
    cos, sin = reference.rotary_tables(40, 16)
    call = Call("rotary", x=randn(2, 9, 4, 32), cos=cos, sin=sin, seqlen_offsets=make_int32([3, 20]))
    return Program(call, apply_rotary_emb)


@register_program
def make_cann_paged():
    operands = {"q": randn(2, 3, 4, 32), "k": randn(9, 2, 2, 16, 16), "v": randn(9, 2, 2, 16, 16)}
    pages = {
        "block_table": make_int32([[4, 1], [7, 0]]),
        "seqused_kv": make_int32([30, 17]),
        "layout_kv": "PA_NZ",
    }
    return Program(Call("cann.flash_attn", **operands, **pages, softmax_scale=0.2, mask_mode=3))


@register_program
def make_cann_grouped():
    call = Call("cann.grouped_bias_add_grad", grad_y=randn(40, 10), group_idx=make_int32([5, 5, 40]))
    return Program(call, is_differentiable=False)


def make_cann_nsa():
    """Its lengths are host lists, so it is the only program that a CUDA graph cannot capture."""
    operands = {"query": randn(2, 20, 4, 32), "key": randn(6, 16, 64), "value": randn(6, 16, 64)}
    heads = {"scale_value": 0.2, "head_num": 4, "key_value_head_num": 2, "layout": "BSND"}
    sizes = {
        "select_block_size": 64,
        "select_block_count": 5,
        "compress_block_size": 32,
        "compress_stride": 16,
    }
    pages = {"page_block_size": 16, "block_table": make_int32([[4, 1, 2], [5, 0, 3]])}
    counts = {"actual_seq_qlen": [20, 3], "actual_cmp_seq_kvlen": [40, 33]}
    return Program(Call("cann.nsa_compress_attention_infer", **operands, **heads, **sizes, **pages, **counts))


def _make_nsa_layer_program(method, **inputs):
    """Wraps `method(layer, **inputs)`. The parameters are arguments of the call, so `to` moves them too."""
    layer = treadle.nsa.NativeSparseAttention(48, 4, 2, 16, NSA_CONFIG)
    names, weights = zip(*layer.state_dict().items(), strict=True)
    wrapper = torch.nn.Module()
    wrapper.layer, wrapper.forward = layer, partial(method, layer)

    def run(weights, **inputs):
        parameters = {f"layer.{name}": x for name, x in zip(names, weights, strict=True)}
        return torch.func.functional_call(wrapper, parameters, kwargs=inputs)

    return Program(Call("NativeSparseAttention", weights=weights, **inputs), run)


@register_program
def make_nsa_layer():
    return _make_nsa_layer_program(
        lambda layer, **inputs: layer(**inputs), x=randn(70, 48), cu_seqlens=make_int32([0, 21, 70])
    )


@register_program
def make_nsa_layer_decoding():
    @torch.no_grad()
    def decode(layer, prompt, token):
        cache = layer.new_cache(2, 50)
        return layer(prompt, cache=cache), layer(token, cache=cache)

    inputs = {"prompt": randn(2, 40, 48), "token": randn(2, 1, 48)}
    decoding = _make_nsa_layer_program(decode, **inputs)
    return Program(decoding.call, decoding.function, is_differentiable=False)


CAPTURABLE = OPERATORS | COMPOSITES
PROGRAMS = CAPTURABLE | {"cann_nsa": make_cann_nsa}
