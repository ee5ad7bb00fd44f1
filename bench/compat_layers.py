"""Treadle called through each compatibility layer, for dense attention without sinks or a window."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

import treadle
import treadle.cann
import treadle.flash_attn
from bench.baselines.pytorch import is_square_causal, make_full_mask
from bench.case import Implementation, Run
from bench.shapes import Inputs, transpose_heads
from bench.targets import TREADLE

CANN_CAUSAL = 3


def prepare_sdpa(function: Callable[..., Tensor], inputs: Inputs) -> Run:
    shape, q, caches = inputs.shape, transpose_heads(inputs.q), inputs.cycle_caches(transpose_heads)
    causal, mask = is_square_causal(shape), make_full_mask(shape)
    return lambda: function(q, *next(caches), mask, is_causal=causal, enable_gqa=True)


def make_sdpa_function(inputs: Inputs) -> Implementation:
    return Implementation(
        TREADLE, partial(prepare_sdpa, treadle.scaled_dot_product_attention, inputs), transpose_heads
    )


@contextmanager
def activate_treadle() -> Iterator[None]:
    activate_flash_attention_impl("treadle")
    try:
        yield
    finally:
        restore_flash_attention_impl()


def make_sdpa_switch(inputs: Inputs) -> Implementation:
    prepare = partial(prepare_sdpa, F.scaled_dot_product_attention, inputs)
    return Implementation(TREADLE, prepare, transpose_heads, context=activate_treadle)


def make_flash_attn(inputs: Inputs) -> Implementation:
    q, caches, causal = inputs.q, inputs.cycle_caches(), inputs.shape.causal
    return Implementation.from_callable(
        TREADLE, lambda: treadle.flash_attn.flash_attn_func(q, *next(caches), causal=causal)
    )


def make_cann_flash_attn(inputs: Inputs) -> Implementation:
    shape, q, caches = inputs.shape, inputs.q, inputs.cycle_caches()
    options = {"softmax_scale": shape.dim**-0.5, "mask_mode": CANN_CAUSAL if shape.causal else 0}
    return Implementation.from_callable(
        TREADLE, lambda: treadle.cann.flash_attn(q, *next(caches), **options)[0]
    )


COMPAT_LAYERS: dict[str, Callable[[Inputs], Implementation]] = {
    "scaled_dot_product_attention": make_sdpa_function,
    "the SDPA switch": make_sdpa_switch,
    "flash_attn_func": make_flash_attn,
    "cann.flash_attn": make_cann_flash_attn,
}
