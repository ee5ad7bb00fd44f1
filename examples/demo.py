"""Runs each operator on random inputs, checks it against fp64, and times it against PyTorch.

From the repository root: python -m examples.demo
"""

import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import treadle
from bench import report
from bench.attention import make_attention_case
from bench.baselines import pytorch
from bench.case import Case, Implementation, Row
from bench.machine import describe_threads
from bench.runner import Settings, time_case
from bench.shapes import Inputs, make_decode_shape, make_paged_cache, make_prefill_shape, transpose_heads
from bench.suites import baddbmm, grouped, nsa, nsa_compressed, rotary, training
from bench.targets import TREADLE
from treadle import reference

# A gpt-oss layer. All layers have sinks, and alternate layers a sliding window.
HEADS, KV_HEADS, HEAD_DIM, WINDOW = 64, 8, 64, 128
PROMPT, NEW_TOKENS, PAGE_SIZE = 1024, 16, 16


def make_prefill_case(window: int | None) -> Case:
    inputs = Inputs(make_prefill_shape(HEADS, KV_HEADS, PROMPT, HEAD_DIM, sinks=True, window=window))
    q, k, v, sinks = inputs.q, inputs.k, inputs.v, inputs.sinks
    left = window - 1 if window else None

    def attend() -> Tensor:
        return treadle.attention(q, k, v, causal=True, window=(left, 0), sinks=sinks)

    return make_attention_case(
        inputs, pytorch.make_baselines(inputs), Implementation.from_callable(TREADLE, attend)
    )


def make_decode_case(window: int | None) -> Case:
    """Decodes `NEW_TOKENS` tokens after the prompt. Each step appends to the KV cache, then attends."""
    layer = partial(make_decode_shape, HEADS, KV_HEADS, dim=HEAD_DIM, sinks=True, window=window)
    inputs = Inputs(layer(keys=PROMPT + NEW_TOKENS, queries=NEW_TOKENS))
    options = inputs.get_options()
    positions = range(PROMPT, PROMPT + NEW_TOKENS)
    tokens = list(
        zip(*(x[:, -NEW_TOKENS:].split(1, dim=1) for x in (inputs.q, inputs.k, inputs.v)), strict=True)
    )

    def clear_new_tokens(x: Tensor) -> Tensor:
        return x.index_fill(1, torch.tensor(positions), 0)

    k_cache, v_cache = clear_new_tokens(inputs.k), clear_new_tokens(inputs.v)
    k_pool, v_pool, block_table = make_paged_cache(list(k_cache), list(v_cache), PAGE_SIZE)

    def decode_with_treadle() -> Tensor:
        outs, length = [], torch.tensor([PROMPT])
        for q, k, v in tokens:
            treadle.append_kv(k_pool, v_pool, k, v, start=length, block_table=block_table)
            length = length + 1
            outs.append(
                treadle.attention(q, k_pool, v_pool, seqused_k=length, block_table=block_table, **options)
            )
        return torch.cat(outs, dim=1)

    steps = [pytorch.build_folded(layer(keys=position + 1)) for position in positions]

    def decode_with_pytorch() -> Tensor:
        outs = []
        for position, attend, (q, k, v) in zip(positions, steps, tokens, strict=True):
            end = position + 1
            k_cache[:, position:end], v_cache[:, position:end] = k, v
            outs.append(attend(*map(transpose_heads, (q, k_cache[:, :end], v_cache[:, :end])), inputs.sinks))
        return transpose_heads(torch.cat(outs, dim=2))

    return Case(
        treadle=Implementation.from_callable(TREADLE, decode_with_treadle),
        baselines=[Implementation.from_callable(pytorch.FOLDED.name, decode_with_pytorch)],
        compute_expected=lambda: reference.attention(
            inputs.q.double(), inputs.k.double(), inputs.v.double(), **options
        ),
    )


def make_rows() -> Iterator[Row]:
    for window, kind in ((None, "sinks"), (WINDOW, f"sinks, window {WINDOW}")):
        yield Row(f"gpt-oss prefill of {PROMPT}, {kind}", partial(make_prefill_case, window))
        yield Row(f"  then {NEW_TOKENS} paged decode steps", partial(make_decode_case, window))
    layer = make_prefill_shape(HEADS, KV_HEADS, 512, HEAD_DIM, sinks=True)
    yield Row("gpt-oss forward and backward, 512 tokens", partial(training.make_training_case, layer))
    yield Row(
        "baddbmm 32x512x512x128", partial(baddbmm.make_baddbmm_case, (32, 512, 512, 128), torch.bfloat16)
    )
    yield Row("rotary 2048x32x128", partial(rotary.make_rotary_case, (2048, 32, 128)))
    yield Row(
        "grouped_matmul, 32 experts, 512 rows", partial(grouped.make_matmul_case, 512, (32, 1024, 2048), None)
    )
    yield Row("grouped_bias_add_grad 16384x2880", partial(grouped.make_bias_grad_case, 16384, 2880, 32))
    yield Row("NSA compressed decoding with top-k", partial(nsa_compressed.make_compressed_case, 15, 1024))
    yield Row(
        "NSA prefill, 8192 tokens",
        partial(nsa.make_prefill_case, make_prefill_shape(16, 1, 8192, 128), single_call=True),
    )


def print_columns(*cells: str) -> None:
    print("{:<42}{:>9}{:>9}{:>10}{:>10}  {}".format(*cells), flush=True)


def main() -> int:
    print(f"{describe_threads()}, bf16.")
    print("The error is the relative L2 error against fp64. Rounding to bf16 alone gives about 1.7e-03.\n")
    print_columns("", "Treadle", "error", "speed-up", "PyTorch", "fastest eager baseline")
    failures = []
    for row in make_rows():
        timing = time_case(row.name, row.make_case(), Settings(quick=True, seconds=0.2))
        name, time, baseline, baseline_time, ratio = report.format_comparison_cells(timing)
        print_columns(name, time, f"{timing.error:.1e}", ratio, baseline_time, baseline)
        failures += [f"FAILED: {name.strip()}: {failure}" for failure in timing.failures]
    print("", *failures or ["All accuracy checks passed."], sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
