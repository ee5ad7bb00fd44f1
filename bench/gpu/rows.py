"""The GPU workloads, with their targets on an H100."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from bench.attention import make_attention_case, sample_queries
from bench.baselines.pytorch import Method, make_baseline
from bench.case import Case, Implementation, Row, Run
from bench.gpu import linear_rows
from bench.gpu.baselines import CUDNN, FLASH, FLEX, WINDOWED_FLASH, run_fla_nsa
from bench.machine import cycle_copies
from bench.report import format_duration
from bench.shapes import (
    Inputs,
    Shape,
    make_decode_shape,
    make_prefill_shape,
    make_random_tensor,
    transpose_heads,
)
from bench.suites import grouped, nsa, nsa_compressed, quantized_decode, rotary, training
from bench.targets import TREADLE, Target, require_bandwidth_fraction, require_speedup
from treadle import reference

DENSE_METHODS = (CUDNN, FLASH)
CUDNN_PARITY = require_speedup(1, CUDNN.name)
MEMORY_BOUND = require_bandwidth_fraction(0.85)
PLAIN = "plain"
FLA = "fla-core"
GROUPED_MM = "grouped_mm"
BACKWARD_TO_FORWARD_FLOPS = 2.5
#: The target seconds of compressed decode, by (batch, entries).
COMPRESSED_SECONDS = {(15, 1024): 12e-6, (15, 2048): 16e-6, (10, 4096): 20e-6}


def prepare_backward(forward: Callable[..., Tensor], *inputs: Tensor, dout: Tensor) -> Run:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = forward(*leaves)
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)


def adapt_method(method: Method, shape: Shape) -> Callable[..., Tensor]:
    """Returns `method` as a function of (batch, seq, heads, dim) tensors."""
    attend = method.build(shape)
    return lambda *qkv: transpose_heads(attend(*map(transpose_heads, qkv), None))


def make_forward_case(shape: Shape) -> Case:
    inputs = Inputs(shape, cold=shape.queries == 1)
    methods = DENSE_METHODS[:1] if shape.distinct_value_dim else DENSE_METHODS
    return make_attention_case(
        inputs, [make_baseline(method, inputs) for method in methods], target=CUDNN_PARITY
    )


def make_quantized_decode_case(shape: Shape, format_name: str) -> Case:
    return quantized_decode.make_cases(shape)[format_name]


def make_backward_case(shape: Shape, **options: Any) -> Case:
    step = training.Step(shape)
    prepare = partial(prepare_backward, dout=step.grad)
    attend = step.bind_options(partial(treadle.attention, **options))
    return Case(
        treadle=Implementation(TREADLE, partial(prepare, attend, *step.tensors)),
        baselines=[
            Implementation(x.name, partial(prepare, adapt_method(x, shape), *step.tensors))
            for x in DENSE_METHODS
        ],
        tolerance=training.GRADIENT_TOLERANCE[shape.dtype],
        flops=BACKWARD_TO_FORWARD_FLOPS * shape.flops,
        target=None if options else CUDNN_PARITY,
    )


def make_option_case(shape: Shape, option: str, is_backward: bool) -> Case:
    """Times `option` against the same call without it. `key_range` covers all keys, so FLOPs are equal."""
    step, tokens = training.Step(shape), shape.queries
    value = {
        "softcap": lambda: 30.0,
        "alibi_slopes": lambda: torch.rand(shape.heads),
        "dropout_p": lambda: 0.1,
        "bias": lambda: make_random_tensor(tokens, tokens),
        "key_range": lambda: torch.tensor([0, tokens]).repeat(shape.batch, tokens, 1),
    }[option]()

    def prepare(**options: Any) -> Run:
        attend = step.bind_options(partial(treadle.attention, **options))
        if is_backward:
            return prepare_backward(attend, *step.tensors, dout=step.grad)
        return partial(attend, *step.tensors)

    return Case(
        treadle=Implementation(TREADLE, partial(prepare, **{option: value})),
        baselines=[Implementation(PLAIN, prepare, same_result=False)],
        flops=(BACKWARD_TO_FORWARD_FLOPS if is_backward else 1) * shape.flops,
        target=require_speedup(0.6, PLAIN),
    )


def make_window_case(shape: Shape) -> Case:
    inputs = Inputs(shape)
    baselines = [make_baseline(FLEX, inputs, slow=True), make_baseline(WINDOWED_FLASH, inputs)]
    return make_attention_case(inputs, baselines, target=require_speedup(2, FLEX.name))


def make_window_training_case(shape: Shape) -> Case:
    step = training.Step(shape)
    return Case(
        treadle=Implementation(TREADLE, step.prepare_treadle),
        baselines=[Implementation(FLEX.name, partial(step.prepare_baseline, FLEX), slow=True)],
        compute_expected=step.compute_expected,
        sample=step.select_first_group,
        tolerance=training.GRADIENT_TOLERANCE[shape.dtype],
        flops=training.STEP_TO_FORWARD_FLOPS * shape.flops,
        target=require_speedup(2, FLEX.name),
    )


def make_bias_grad_case(rows: int, width: int, groups: int) -> Case:
    return replace(grouped.make_bias_grad_case(rows, width, groups), target=MEMORY_BOUND)


def make_grouped_case(rows: int, weight_shape: tuple[int, int, int], is_backward: bool = False) -> Case:
    case = grouped.make_matmul_case(rows, weight_shape, require_speedup(1, GROUPED_MM))
    if not is_backward:
        return replace(case, baselines=case.baselines[:1])
    experts, k, n = weight_shape
    ends = grouped.draw_group_sizes(rows, experts).cumsum(0, dtype=torch.int32)
    inputs = (make_random_tensor(rows, k), make_random_tensor(*weight_shape))
    prepare = partial(prepare_backward, dout=make_random_tensor(rows, n))
    return Case(
        treadle=Implementation(
            TREADLE, partial(prepare, partial(treadle.grouped_matmul, ends=ends), *inputs)
        ),
        baselines=[Implementation(GROUPED_MM, partial(prepare, partial(F.grouped_mm, offs=ends), *inputs))],
        flops=2 * case.flops,
        target=case.target,
    )


def make_rotary_case(tokens: int) -> Case:
    x = make_random_tensor(1, tokens, 32, 128)
    cos, sin = treadle.rotary_tables(tokens, 128, device=x.device)
    xs = cycle_copies(x)
    return Case(
        treadle=Implementation.from_callable(TREADLE, lambda: treadle.rotary(*next(xs), cos, sin)),
        baselines=rotary.make_baselines(xs, cos, sin, interleaved=False),
        compute_expected=lambda: reference.rotary(x.double(), cos.double(), sin.double()),
        traffic=2 * x.nbytes,
        target=MEMORY_BOUND,
    )


def make_compressed_case(batch: int, entries: int, seconds: float) -> Case:
    target = Target(
        f"at most {format_duration(seconds)}", lambda metrics: metrics.seconds[TREADLE] <= seconds
    )
    case = nsa_compressed.make_compressed_case(batch, entries)
    return replace(case, baselines=case.baselines[:1], target=target)


def make_nsa_case(shape: Shape, is_backward: bool) -> Case:
    problem = nsa.Problem(Inputs(shape))
    qkv, gates = (problem.inputs.q, *problem.raw), problem.gates

    def run_treadle(q: Tensor, *kv: Tensor) -> Tensor:
        compressed = [treadle.nsa.compress(x, None, nsa.CONFIG) for x in kv]
        return treadle.nsa.attention(q, compressed, kv, kv, gates, nsa.CONFIG)

    def make_implementation(name: str, forward: Callable[..., Tensor], **options: bool) -> Implementation:
        if is_backward:
            return Implementation(
                name, partial(prepare_backward, forward, *qkv, dout=qkv[0].flip(1)), **options
            )
        return Implementation.from_callable(name, partial(forward, *qkv), **options)

    baselines = [make_implementation(CUDNN.name, adapt_method(CUDNN, shape), same_result=False)]
    if gates.is_cuda and find_spec("fla"):
        baselines.append(make_implementation(FLA, partial(run_fla_nsa, gates), same_result=False, slow=True))
    return Case(
        treadle=make_implementation(TREADLE, run_treadle),
        baselines=baselines,
        compute_expected=None if is_backward else problem.compute_expected_sample,
        sample=sample_queries,
        flops=(BACKWARD_TO_FORWARD_FLOPS if is_backward else 1) * nsa.count_sparse_flops(shape),
        target=require_speedup(4, CUDNN.name) & require_speedup(2, FLA),
    )


def make_latent_case(batch: int, queries: int, keys: int, heads: int, selected: int | None) -> Case:
    """Dimensions 576/512 with v a view of k: token-sparse, or dense if `selected` is None."""
    q, k = make_random_tensor(batch, queries, heads, 576), make_random_tensor(batch, keys, 1, 576)
    indices = selected and torch.rand(batch, queries, 1, keys).argsort()[..., :selected].int()

    def attend(library: Any, q: Tensor, k: Tensor) -> Tensor:
        if indices is None:
            return library.attention(q, k, k[..., :512])
        return library.sparse_attention(q, k, k[..., :512], indices[-len(q) :, -q.shape[1] :], 1)

    flops = 2.0 * batch * queries * heads * (selected or keys) * (576 + 512)
    return Case(
        treadle=Implementation.from_callable(TREADLE, partial(attend, treadle, q, k)),
        baselines=[],
        compute_expected=lambda: attend(reference, q[-1:, -2:].double(), k[-1:].double()),
        sample=lambda out: out[-1:, -2:],
        flops=flops,
        traffic=0 if selected else k.nbytes,
        target=selected and Target("500 TFLOP/s", lambda metrics: flops / metrics.seconds[TREADLE] >= 500e12),
    )


def make_dense_rows(size_divisor: int) -> Iterator[Row]:
    shapes = [
        make_prefill_shape(
            heads, heads, tokens // size_divisor, dim, batch=max(1, 16384 // tokens // size_divisor)
        )
        for dim in (64, 128, 256)
        for heads in [max(1, 2048 // dim // size_divisor)]
        for tokens in (512, 2048, 16384)
    ]
    shapes.append(make_prefill_shape(32, 8, 16384 // size_divisor, 128))
    shapes.append(make_prefill_shape(28, 4, 3000 // size_divisor, 128, batch=3))
    shapes.append(make_prefill_shape(16, 16, 4096 // size_divisor, 192, distinct_value_dim=128, batch=4))
    for shape in shapes:
        yield Row(f"forward, {shape.name}", partial(make_forward_case, shape))
    for shape in shapes:
        yield Row(f"backward, {shape.name}", partial(make_backward_case, shape))
    shape = make_prefill_shape(32, 8, 8192 // size_divisor, 128)
    yield Row(f"deterministic backward, {shape.name}", partial(make_backward_case, shape, deterministic=True))
    for option in ("softcap", "alibi_slopes", "dropout_p", "bias", "key_range"):
        for direction in ("forward", "backward"):
            build = partial(make_option_case, shape, option, direction == "backward")
            yield Row(f"option {option}, {direction}, {shape.name}", build)
    for heads, dim, window in ((64, 64, 128), (32, 128, 4096)):
        shape = make_prefill_shape(
            heads, 8, 8192 // size_divisor, dim, window=window // size_divisor, sinks=True
        )
        yield Row(f"forward, {shape.name}", partial(make_window_case, shape))
        yield Row(f"training step, {shape.name}", partial(make_window_training_case, shape))
    for batch, page_size in ((1, None), (8, None), (8, 128), (64, None), (64, 16)):
        shape = make_decode_shape(32, 8, 8192 // size_divisor, 128, batch=batch, page_size=page_size)
        yield Row(f"decode, {shape.name}", partial(make_forward_case, shape))
    for shape in (
        make_decode_shape(64, 8, 2000 // size_divisor, 64, batch=24),
        make_decode_shape(8, 1, 32768 // size_divisor, 128),
    ):
        yield Row(f"decode, {shape.name}", partial(make_forward_case, shape))


def make_rows(size_divisor: int) -> Iterator[Row]:
    """`size_divisor` divides the token counts."""
    yield from make_dense_rows(size_divisor)
    for batch, page_size in ((8, None), (64, 16)):
        shape = make_decode_shape(32, 8, 8192 // size_divisor, 128, batch=batch, page_size=page_size)
        for format_name in ("fp8", "int8"):
            build = partial(make_quantized_decode_case, shape, format_name)
            yield Row(f"decode, {format_name} cache, {shape.name}", build)
    for (batch, entries), seconds in COMPRESSED_SECONDS.items():
        name = f"compressed decode, batch {batch}, {entries} entries"
        yield Row(name, partial(make_compressed_case, batch, entries, seconds))
    shape = make_prefill_shape(16, 1, 65536 // size_divisor, 128)
    for direction in ("forward", "backward"):
        yield Row(f"NSA {direction}, {shape.name}", partial(make_nsa_case, shape, direction == "backward"))
    for batch, queries, heads, selected in (
        (1, 4096 // size_divisor, 128, 2048 // size_divisor),
        (64, 1, 128, None),
        (64, 1, 16, None),
    ):
        keys = 8192 // size_divisor
        name = f"latent, batch {batch}, {queries} queries, {heads} heads, {selected or 'all'} of {keys} keys"
        yield Row(name, partial(make_latent_case, batch, queries, keys, heads, selected))
    for experts, k, n, row_counts in ((32, 2880, 5760, (4, 128, 16384)), (128, 2048, 768, (8, 2048, 65536))):
        weight_shape = (experts, *(max(8, size // size_divisor // 8 * 8) for size in (k, n)))
        for rows in row_counts:
            rows = max(4, rows // size_divisor)
            name = "{} experts, {}x{}, ".format(*weight_shape) + f"{rows} rows"
            yield Row(f"grouped_matmul, {name}", partial(make_grouped_case, rows, weight_shape))
        yield Row(f"grouped_matmul backward, {name}", partial(make_grouped_case, rows, weight_shape, True))
    tokens = 16384 // size_divisor
    for width, groups in ((2880, 32), (1024, 2048 // size_divisor)):
        build = partial(make_bias_grad_case, tokens, width, groups)
        yield Row(f"grouped_bias_add_grad, {tokens}x{width} in {groups} groups", build)
    for length in (tokens // 8, tokens):
        yield Row(f"rotary, {length}x32x128", partial(make_rotary_case, length))
    yield from linear_rows.make_rows(size_divisor)
