"""Measure how often a pretrained model's activations take the fp32 fallback of the 16-bit GEMMs.

python -m bench.fp32_fallback [model]
"""

import sys
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import treadle
import treadle.transformers
from treadle import reference

TOKENS = 1024

RecordedCall = tuple[Callable[[], Tensor], Tensor]  # the call and its fp64 reference


def record_attention(qkv: tuple[Tensor, ...], options: dict) -> RecordedCall:
    expected = reference.attention(*(x.double() for x in qkv), causal=True, scale=options.get("scale"))
    return partial(treadle.attention, *qkv, **options), expected


def record_projection(layer: torch.nn.Module, x: Tensor) -> RecordedCall:
    weight = layer.get_parameter("weight")
    weight = (weight if isinstance(layer, Conv1D) else weight.T)[None]
    return partial(treadle.bmm, x, weight), x.double() @ weight.double()


def record_calls(name: str) -> tuple[list[RecordedCall], list[RecordedCall]]:
    """Returns the attention calls and the projection GEMMs of a bf16 forward pass over `TOKENS` tokens."""
    treadle.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="treadle")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(topics["types"], truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    projections: list[RecordedCall] = []
    for module in model.base_model.modules():
        if isinstance(module, Conv1D | torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda layer, args: projections.append(record_projection(layer, *args))
            )
    with mock.patch.object(treadle, "attention", wraps=treadle.attention) as attention:
        model(tokens, use_cache=False)
    return [record_attention(call.args, call.kwargs) for call in attention.call_args_list], projections


def compute_metrics(calls: list[RecordedCall]) -> str:
    """Returns two table cells: the fp32 fallback rate, and the maximum error over that of bf16 rounding."""
    before = treadle._core.get_gemm_counts()
    max_error_ratio = max(
        (call() - expected).norm() / (expected.bfloat16() - expected).norm() for call, expected in calls
    )
    fast_count, fallback_count = (
        end - start for end, start in zip(treadle._core.get_gemm_counts(), before, strict=True)
    )
    fraction = f"{fallback_count / (fast_count + fallback_count):.1%}" if fast_count else "no fast path"
    return f"{fraction} | {max_error_ratio:.2f}x"


@torch.no_grad()
def main(name: str = "openai-community/gpt2") -> None:
    attentions, projections = record_calls(name)
    print(f"{name}, {TOKENS} tokens\n")
    print("| ISA | attention fallback rate | max error | GEMM fallback rate | max error |")
    print("| --- " * 5 + "|")
    for isa_name in treadle.cpu_paths():
        treadle.set_cpu_path(isa_name)
        print(f"| {isa_name} | {compute_metrics(attentions)} | {compute_metrics(projections)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
