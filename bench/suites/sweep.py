"""Shapes drawn at random from real model families, to find Treadle's lowest speed-ups."""

import dataclasses
import math
import random
from collections.abc import Iterator
from functools import partial

from bench.attention import make_attention_case, make_baselines
from bench.case import Case, Row
from bench.compat_layers import COMPAT_LAYERS
from bench.ragged import make_ragged_case
from bench.shapes import Inputs, Shape
from bench.targets import Target, make_compute_bound_target, make_memory_bound_target, require_speedup

MAX_FLOPS = 12e9
MAX_BYTES = 2**26
#: A smaller KV cache is timed warm, which measures call overhead instead of bandwidth.
MIN_COLD_BYTES = 2**22
PAGE_SIZES = (16, 32, 64, 128, 256)


def make_model_shape(heads: int, kv_heads: int, dim: int, **options: object) -> Shape:
    return Shape(heads, kv_heads, 0, 0, dim, **options)


DECODERS = {
    "GPT-2": make_model_shape(12, 12, 64),
    "SmolLM2-135M": make_model_shape(9, 3, 64),
    "Qwen2.5-0.5B": make_model_shape(14, 2, 64),
    "gpt-oss": make_model_shape(64, 8, 64, sinks=True),
    "gpt-oss, local": make_model_shape(64, 8, 64, sinks=True, window=128),
    "Phi-2": make_model_shape(32, 32, 80),
    "Phi-3-mini": make_model_shape(32, 32, 96),
    "Llama-3-8B": make_model_shape(32, 8, 128),
    "Qwen2.5-14B": make_model_shape(40, 8, 128),
    "StarCoder2-3B": make_model_shape(24, 2, 128),
    "GLM-4-9B": make_model_shape(32, 2, 128),
    "Gemma-2-2B": make_model_shape(8, 4, 256),
    "Gemma-3-1B, local": make_model_shape(4, 1, 256, window=512),
}
ENCODERS = {
    "BERT": make_model_shape(12, 12, 64, causal=False),
    "SigLIP-400M": make_model_shape(16, 16, 72, causal=False),
}
#: Latent attention expands its heads for prefill, and decodes on the shared latent.
PREFILL_MODELS = {
    **DECODERS,
    **ENCODERS,
    "DeepSeek-V2-Lite": make_model_shape(16, 16, 192, distinct_value_dim=128),
}
DECODE_MODELS = {**DECODERS, "DeepSeek-V2-Lite": make_model_shape(16, 1, 576, distinct_value_dim=512)}


def draw_log_uniform(low: int, high: int) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def draw_prefill(model: Shape) -> Shape:
    """Returns a full prompt or, for a quarter of the causal draws, a chunk that follows cached keys."""
    while True:
        queries = draw_log_uniform(100, 4096)
        past = draw_log_uniform(100, 4096) if model.causal and random.random() < 0.25 else 0
        sizes = {"queries": queries, "keys": past + queries, "batch": random.choice((1, 1, 2, 3, 8))}
        shape = dataclasses.replace(model, **sizes, layout=random.choice(("BSND", "BNSD")))
        if shape.flops <= MAX_FLOPS:
            return shape


def draw_decode(model: Shape) -> Shape:
    while True:
        cache_options = random.choice(({}, {"layout": "BNSD"}, {"page_size": random.choice(PAGE_SIZES)}))
        queries = random.choice((1, random.randint(2, 8)))
        sizes = {"queries": queries, "keys": draw_log_uniform(200, 16384), "batch": draw_log_uniform(1, 16)}
        shape = dataclasses.replace(model, **sizes, **cache_options)
        if dataclasses.replace(shape, window=None).traffic <= MAX_BYTES:
            return shape


def make_dense_case(shape: Shape, compat_layer: str | None, cold: bool, target: Target | None) -> Case:
    inputs = Inputs(shape, cold)
    treadle_implementation = COMPAT_LAYERS[compat_layer](inputs) if compat_layer else None
    return make_attention_case(inputs, make_baselines(inputs), treadle_implementation, target=target)


def make_dense_row(model_name: str, shape: Shape, cold: bool, target: Target | None) -> Row:
    is_plain = not (shape.sinks or shape.window or shape.page_size or shape.distinct_value_dim)
    compat_layer = random.choice(list(COMPAT_LAYERS)) if is_plain and random.random() < 0.4 else None
    name = f"{model_name}: {shape.name}" + (f", through {compat_layer}" if compat_layer else "")
    return Row(name, partial(make_dense_case, shape, compat_layer, cold, target))


def make_decode_row(model_name: str, shape: Shape) -> Row:
    cold = shape.traffic >= MIN_COLD_BYTES
    return make_dense_row(
        model_name, shape, cold, make_memory_bound_target(0.85) if cold else require_speedup(1)
    )


def make_ragged_row(model_name: str, model: Shape) -> Row:
    chunks = [draw_log_uniform(100, 600) for _ in range(random.randint(1, 2))]
    prefills = [(queries, queries + random.choice((0, draw_log_uniform(100, 1000)))) for queries in chunks]
    decodes = [(1, draw_log_uniform(100, 3000)) for _ in range(random.randint(3, 12))]
    model = dataclasses.replace(model, page_size=random.choice(PAGE_SIZES))
    name = (
        f"{model_name}: ragged, {model.heads}/{model.kv_heads} heads, dim {model.dim}, "
        f"{' + '.join(map(str, chunks))} tokens and {len(decodes)} decodes, pages of {model.page_size}"
    )
    return Row(name, partial(make_ragged_case, model, prefills + decodes, make_compute_bound_target(2)))


def make_rows() -> Iterator[Row]:
    """Random shapes of real model families (`--seed` draws others), lowest speed-up first. Some call a
    compatibility layer. Decode over 4 MiB or more reads from DRAM. Baselines read dense KV caches, and loop
    over the sequences of a ragged batch. FlexAttention is skipped, since it would compile for every shape."""
    for name, model in PREFILL_MODELS.items():
        yield make_dense_row(name, draw_prefill(model), cold=False, target=make_compute_bound_target(2))
    for name, model in DECODE_MODELS.items():
        yield make_decode_row(name, draw_decode(model))
    for name in random.sample(list(DECODERS), 5):
        yield make_ragged_row(name, DECODERS[name])
