"""PyTorch attention baselines. Masks and views are created before timing, since a model reuses them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.baselines.kernels import Kernel, run_matmuls, run_sdpa, run_sdpa_with_padded_values
from bench.case import Implementation, Run
from bench.shapes import Inputs, Shape, transpose_heads

#: (q, k, v, sinks) -> out. Tensors are (batch, heads, seq, dim).
Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

MAX_DECODE_QUERIES = 16


def make_additive_mask(shape: Shape, queries: tuple[int, int], keys: tuple[int, int]) -> Tensor | None:
    """Returns the mask of the half-open ranges `queries` and `keys`, or None if every pair is visible."""
    visible = shape.is_visible(torch.arange(*queries)[:, None], torch.arange(*keys))
    if not shape.causal or visible.all():
        return None
    return torch.zeros(visible.shape, dtype=shape.dtype).masked_fill_(~visible, -math.inf)


def is_square_causal(shape: Shape) -> bool:
    """Returns whether SDPA's top-left aligned `is_causal` expresses the mask of `shape`."""
    return shape.causal and shape.queries == shape.keys and not shape.window


def make_full_mask(shape: Shape) -> Tensor | None:
    """Returns the mask of all queries and keys, or None if `is_square_causal` makes it unnecessary."""
    return None if is_square_causal(shape) else make_additive_mask(shape, (0, shape.queries), (0, shape.keys))


def select_fused_kernel(shape: Shape) -> Kernel:
    return run_sdpa_with_padded_values if shape.distinct_value_dim else run_sdpa


def build_sdpa(shape: Shape) -> Attend:
    causal, mask, kernel = is_square_causal(shape), make_full_mask(shape), select_fused_kernel(shape)
    return lambda q, k, v, sinks: kernel(q, k, v, mask, causal, None if sinks is None else sinks[:, None])


def build_folded(shape: Shape, kernel: Kernel | None = None) -> Attend:
    """Folds the query heads of each KV head into the query axis, so that K and V are read once."""
    kernel = kernel or select_fused_kernel(shape)
    first_key, _ = keys = shape.get_key_range(0, shape.queries)
    mask = make_additive_mask(shape, (0, shape.queries), keys)
    mask = None if mask is None else mask.repeat(shape.group_size, 1)
    folded_shape = (shape.batch, shape.kv_heads, shape.group_size * shape.queries, shape.dim)
    out_shape = (shape.batch, shape.heads, shape.queries, shape.value_dim)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if first_key:
            k, v = k[:, :, first_key:], v[:, :, first_key:]
        if sinks is not None:
            sinks = sinks.view(shape.kv_heads, -1).repeat_interleave(shape.queries, dim=1)
        return kernel(q.reshape(folded_shape), k, v, mask, False, sinks).reshape(out_shape)

    return attend


def build_chunked(shape: Shape, chunk: int, kernel: Kernel | None = None) -> Attend:
    """Runs folded attention on each `chunk` queries, over their visible key range only."""
    build_cached = functools.cache(build_folded)
    parts = []
    for start in range(0, shape.queries, chunk):
        end = min(start + chunk, shape.queries)
        first_key, end_key = shape.get_key_range(start, end)
        part = dataclasses.replace(shape, queries=end - start, keys=end_key - first_key)
        parts.append((build_cached(part, kernel), slice(first_key, end_key)))

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        k, v = k.contiguous(), v.contiguous()
        chunks = zip(q.split(chunk, dim=2), parts, strict=True)
        outs = [part(rows, k[:, :, keys], v[:, :, keys], sinks) for rows, (part, keys) in chunks]
        return torch.cat(outs, dim=2)

    return attend


def build_flex(shape: Shape) -> Attend:
    """Compiled FlexAttention. It returns no log-sum-exp on a CPU, so a sink is an extra key with value 0."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # Otherwise a few shapes reach the recompilation limit.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    sink_key = shape.keys

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (
            shape.is_visible(query, key) | (key == sink_key) if shape.sinks else shape.is_visible(query, key)
        )

    blocks = None
    if shape.causal:
        blocks = create_block_mask(is_visible, None, None, shape.queries, shape.keys + shape.sinks, "cpu")

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if sinks is None:
            return compiled(q, k, v, block_mask=blocks, enable_gqa=True)

        def insert_sink_score(
            score: Tensor, _batch: Tensor, head: Tensor, _query: Tensor, key: Tensor
        ) -> Tensor:
            return torch.where(key == sink_key, sinks[head], score)

        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        return compiled(q, k, v, insert_sink_score, blocks, enable_gqa=True)

    return attend


def build_upcast(method: Callable[[Shape], Attend], shape: Shape) -> Attend:
    attend = method(dataclasses.replace(shape, dtype=torch.float32))

    def convert_to_fp32(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format)

    return lambda q, k, v, sinks: attend(
        convert_to_fp32(q), convert_to_fp32(k), convert_to_fp32(v), sinks
    ).to(shape.dtype)


@dataclass(frozen=True)
class Method:
    name: str
    build: Callable[[Shape], Attend]
    compiles: bool = False

    def make_upcast(self) -> "Method":
        return Method(f"{self.name} in fp32", functools.partial(build_upcast, self.build))


SDPA = Method("SDPA", build_sdpa)
FOLDED = Method("folded SDPA", build_folded)
MATMULS = Method("folded matmuls", functools.partial(build_folded, kernel=run_matmuls))
FLEX = Method("FlexAttention", build_flex, compiles=True)


def make_chunked_sdpa(chunk: int) -> Method:
    return Method(f"SDPA on chunks of {chunk}", functools.partial(build_chunked, chunk=chunk))


def make_chunked_matmuls(chunk: int) -> Method:
    """Faster than SDPA where `matmul` calls a GEMM library that is better tuned for the processor."""
    return Method(
        f"matmuls on chunks of {chunk}", functools.partial(build_chunked, chunk=chunk, kernel=run_matmuls)
    )


def has_fast_matmul(dtype: torch.dtype) -> bool:
    """Returns whether PyTorch has an optimized GEMM for `dtype`. Its fallback reaches a few GFLOP/s."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()


def select_methods(shape: Shape) -> list[Method]:
    """Returns the eager methods that may be the fastest for `shape`."""
    if shape.queries <= MAX_DECODE_QUERIES:
        methods, unfused = [SDPA, FOLDED, MATMULS], []
    elif shape.window:
        methods, unfused = [make_chunked_sdpa(32), make_chunked_sdpa(128)], [make_chunked_matmuls(64)]
    elif shape.causal:
        methods, unfused = (
            [SDPA, make_chunked_sdpa(64 if shape.queries <= 512 else 256)],
            [make_chunked_matmuls(64)],
        )
    else:
        methods, unfused = [SDPA], [MATMULS]
    upcasts = [] if shape.dtype == torch.float32 else [method.make_upcast() for method in methods]
    return [*methods, *upcasts, *(unfused if has_fast_matmul(shape.dtype) else [])]


def make_baseline(method: Method, inputs: Inputs, **options: Any) -> Implementation:
    def prepare_call() -> Run:
        attend, q, sinks = method.build(inputs.shape), transpose_heads(inputs.q), inputs.sinks
        caches = inputs.cycle_caches(transpose_heads)

        def run() -> Tensor:
            return attend(q, *next(caches), sinks)

        if method.compiles:
            run()
        return run

    return Implementation(
        method.name, prepare_call, **{"unpack": transpose_heads, "slow": method.compiles, **options}
    )


def make_baselines(inputs: Inputs) -> list[Implementation]:
    return [make_baseline(method, inputs) for method in select_methods(inputs.shape)]
