"""Prefill: attention over a full prompt."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.attention import make_attention_case, make_baselines
from bench.baselines import pytorch
from bench.case import Case, Row
from bench.shapes import Inputs, Shape, make_prefill_shape
from bench.targets import Target, has_dot_product_advantage, make_compute_bound_target, make_fma_bound_target

MAX_FLEX_TOKENS = 1024
GPT_OSS = partial(make_prefill_shape, 64, 8, dim=64, sinks=True)


def make_prefill_case(shape: Shape, target: Target | None, mean_ratio_target: float | None) -> Case:
    inputs = Inputs(shape)
    baselines = make_baselines(inputs)
    # FlexAttention takes seconds to compile, and gains only by skipping blocks that SDPA visits.
    if shape.window or (shape.causal and shape.keys <= MAX_FLEX_TOKENS):
        baselines.append(pytorch.make_baseline(pytorch.FLEX, inputs))
    return make_attention_case(inputs, baselines, target=target, mean_ratio_target=mean_ratio_target)


def make_row(shape: Shape, target: Target | None, mean_ratio_target: float | None = None) -> Row:
    return Row(
        shape.name, partial(make_prefill_case, shape, target, mean_ratio_target), large=shape.keys > 4096
    )


def make_causal_rows() -> Iterator[Row]:
    """Causal prefill. Throughput counts the two GEMMs over visible pairs only.
    Compiled FlexAttention is a baseline up to 1024 tokens, and with a window at any length."""
    for shape in (
        make_prefill_shape(32, 8, 512, 128),
        make_prefill_shape(32, 4, 512, 64),
        make_prefill_shape(32, 8, 1000, 128),
        make_prefill_shape(12, 12, 1024, 64),
        make_prefill_shape(16, 4, 2048, 128),
        make_prefill_shape(16, 4, 2048, 128, layout="BNSD"),
        make_prefill_shape(32, 4, 2048, 64),
        make_prefill_shape(14, 2, 3001, 64),
        make_prefill_shape(8, 2, 4096, 128),
        make_prefill_shape(4, 1, 8192, 64),
        make_prefill_shape(8, 2, 8192, 128),
    ):
        yield make_row(
            shape,
            make_compute_bound_target(2),
            mean_ratio_target=2.5 if has_dot_product_advantage() else None,
        )


def make_dtype_rows() -> Iterator[Row]:
    """Causal prefill in fp32 and fp16."""
    for dtype in (torch.float32, torch.float16):
        for sizes in ((32, 8, 512, 128), (16, 4, 2048, 128), (32, 4, 2048, 64), (2, 1, 8192, 128)):
            yield make_row(make_prefill_shape(*sizes, dtype=dtype), make_fma_bound_target())


def make_short_rows() -> Iterator[Row]:
    """Batches of short sequences, typical of encoders and small decoders."""
    for shape in (
        make_prefill_shape(12, 12, 128, 64, batch=8, causal=False),
        make_prefill_shape(12, 12, 128, 64, batch=8),
        make_prefill_shape(12, 12, 128, 64, batch=8, causal=False, layout="BNSD"),
        make_prefill_shape(12, 12, 64, 64, batch=32, causal=False),
        make_prefill_shape(12, 12, 197, 64, batch=8, causal=False),
        make_prefill_shape(16, 4, 256, 128, batch=4),
    ):
        yield make_row(shape, make_compute_bound_target(2))


def make_gpt_oss_rows() -> Iterator[Row]:
    """The two kinds of gpt-oss layer. SDPA applies the sinks by rescaling with its log-sum-exp."""
    for window, lengths in ((None, (512, 1000, 2048)), (128, (1000, 2048, 8192))):
        for tokens in lengths:
            yield make_row(GPT_OSS(tokens, window=window), make_compute_bound_target(2.5))
