"""Each compatibility layer against the call that it replaces on a CPU."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

import treadle.cann
import treadle.flash_attn
from bench.attention import make_attention_case, make_dense_implementation
from bench.baselines import pytorch
from bench.case import Case, Implementation, Row
from bench.compat_layers import COMPAT_LAYERS
from bench.shapes import Inputs, Shape, make_decode_shape, make_prefill_shape, transpose_heads
from bench.suites.grouped import make_bias_grad_case
from bench.suites.nsa_compressed import CONFIG, PAGE_SIZE, CompressedDecode
from bench.targets import TREADLE, require_speedup

DIRECT = "treadle.attention"
PREFILL = make_prefill_shape(16, 4, 2048, 128)
GQA_DECODE = make_decode_shape(32, 8, 128, 128)
MHA_DECODE = make_decode_shape(12, 12, 128, 64)


def make_replacement_case(
    inputs: Inputs, treadle_implementation: Implementation, replaced: Implementation
) -> Case:
    controls = [make_dense_implementation(inputs, DIRECT)]
    return make_attention_case(
        inputs, [replaced], treadle_implementation, target=require_speedup(1), controls=controls
    )


def make_compat_case(compat_layer: str, shape: Shape) -> Case:
    inputs = Inputs(shape)
    return make_replacement_case(
        inputs, COMPAT_LAYERS[compat_layer](inputs), pytorch.make_baseline(pytorch.SDPA, inputs)
    )


def make_kvcache_case(shape: Shape) -> Case:
    """Both implementations write the newest token to the KV cache, then attend."""
    inputs = Inputs(shape)
    q, k_cache, v_cache = inputs.q, inputs.k, inputs.v
    k, v = k_cache[:, -1:].clone(), v_cache[:, -1:].clone()
    cached = torch.full((shape.batch,), shape.keys - 1, dtype=torch.int32)
    attend, views = pytorch.build_sdpa(shape), [transpose_heads(x) for x in (q, k_cache, v_cache)]

    def write_and_attend() -> Tensor:
        k_cache[:, -1:], v_cache[:, -1:] = k, v
        return attend(*views, None)

    run = partial(treadle.flash_attn.flash_attn_with_kvcache, q, k_cache, v_cache, k, v, cache_seqlens=cached)
    replaced = Implementation.from_callable("cache write and SDPA", write_and_attend, unpack=transpose_heads)
    return make_replacement_case(inputs, Implementation.from_callable(TREADLE, run), replaced)


def make_cann_nsa_case(batch: int, entries: int) -> Case:
    """CANN aligns its scores one stride later than the composed baselines, so only outputs are compared."""
    problem = CompressedDecode(batch, entries, cold=False)
    k, v = (pool.flatten(2) for pool in next(problem.pools))
    run = partial(
        treadle.cann.nsa_compress_attention_infer,
        *(problem.q, k, v, problem.shape.dim**-0.5, problem.shape.heads, problem.shape.kv_heads),
        *(CONFIG.select_block, CONFIG.select_count, PAGE_SIZE, CONFIG.compress_block, CONFIG.compress_stride),
        layout="BSND",
        block_table=problem.table,
        actual_cmp_seq_kvlen=[entries] * batch,
    )
    return Case(
        treadle=Implementation.from_callable(TREADLE, run, unpack=itemgetter(0)),
        baselines=[
            dataclasses.replace(baseline, unpack=itemgetter(0)) for baseline in problem.make_baselines()
        ],
        compute_expected=lambda: problem.expected_out,
        flops=problem.shape.flops,
        target=require_speedup(1),
        controls=[Implementation.from_callable("nsa.compressed_attention", problem.run_fused)],
    )


def make_rows() -> Iterator[Row]:
    """The compatibility layers against the calls that they replace. FlashAttention and CANN do not run on a
    CPU, so their baseline is equivalent PyTorch code. The notes give the time of the underlying operator."""
    for compat_layer in COMPAT_LAYERS:
        for shape in (PREFILL, GQA_DECODE, MHA_DECODE):
            yield Row(f"{compat_layer}: {shape.name}", partial(make_compat_case, compat_layer, shape))
    for shape in (GQA_DECODE, MHA_DECODE):
        yield Row(f"flash_attn_with_kvcache: {shape.name}", partial(make_kvcache_case, shape))
    for batch, entries in ((1, 128), (15, 1024)):
        name = f"cann.nsa_compress_attention_infer: batch {batch}, {entries} entries"
        yield Row(name, partial(make_cann_nsa_case, batch, entries))
    bias_grad = partial(make_bias_grad_case, 16384, 2880, 32, operator=treadle.cann.grouped_bias_add_grad)
    yield Row("cann.grouped_bias_add_grad: 16384x2880 in 32 groups", bias_grad)
