"""OpenVINO's ScaledDotProductAttention. Inputs are converted to its layout before timing."""

import functools
import itertools
import sys

import torch
from torch import Tensor

from bench.baselines.pytorch import MAX_DECODE_QUERIES, is_square_causal, make_full_mask
from bench.case import Implementation, Run, UnsupportedError
from bench.machine import make_copies
from bench.shapes import Inputs, Shape, transpose_heads

# `import openvino` imports its model converter if available, which sends telemetry at import.
sys.modules["openvino.tools.ovc"] = None

import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

DTYPES = {
    torch.bfloat16: openvino.Type.bf16,
    torch.float16: openvino.Type.f16,
    torch.float32: openvino.Type.f32,
}


def wrap_tensor(tensor: Tensor) -> openvino.Tensor:
    raw = tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor
    return openvino.Tensor(raw.numpy(), openvino.Shape(list(tensor.shape)), DTYPES[tensor.dtype])


def compile_attention(tensors: list[Tensor], causal: bool, dynamic: bool) -> openvino.CompiledModel:
    """OpenVINO selects a different kernel for `dynamic` sequence lengths than for static ones."""
    dtype = tensors[0].dtype
    shapes = [list(tensor.shape) for tensor in tensors]
    if dynamic:
        qkv, masks = shapes[:3], shapes[3:]
        shapes = [[batch, heads, -1, dim] for batch, heads, _, dim in qkv] + [[1, 1, -1, -1] for _ in masks]
    parameters = [opset13.parameter(shape, DTYPES[dtype]) for shape in shapes]
    model = openvino.Model([opset13.scaled_dot_product_attention(*parameters, causal=causal)], parameters)
    core = openvino.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "bf16" if dtype == torch.bfloat16 and has_bf16 else "f32",
        "ENABLE_CPU_PINNING": False,  # Pinning would bind the calling thread, which all baselines share.
    }
    try:
        return core.compile_model(model, "CPU", config)
    except RuntimeError as error:  # Its kernel generator fails on some shapes.
        raise UnsupportedError("compilation failed") from error


def arrange_inputs(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns q, k, v and the mask. The operator lacks GQA, so groups are folded or K and V are broadcast."""
    shape = inputs.shape
    q, k, v = (transpose_heads(tensor).contiguous() for tensor in (inputs.q, inputs.k, inputs.v))
    mask = make_full_mask(shape)
    if shape.queries <= MAX_DECODE_QUERIES and not is_square_causal(shape):
        mask = None if mask is None else mask.repeat(shape.group_size, 1)
        q = q.view(shape.batch, shape.kv_heads, -1, shape.dim)
    elif shape.group_size > 1:
        q, k, v = (x.view(shape.batch * shape.kv_heads, -1, *x.shape[2:]) for x in (q, k, v))
    return q, k, v, None if mask is None else mask[None, None]


def prepare_call(inputs: Inputs, dynamic: bool) -> Run:
    q, k, v, mask = arrange_inputs(inputs)
    masks = [] if mask is None else [mask]
    request = compile_attention(
        [q, k, v, *masks], is_square_causal(inputs.shape), dynamic
    ).create_infer_request()
    out = q.new_empty(*q.shape[:-1], v.shape[-1])
    request.set_output_tensor(wrap_tensor(out))
    calls = [[q, *cache, *masks] for cache in make_copies(k, v, cold=inputs.cold)]
    bindings = itertools.cycle([(dict(enumerate(map(wrap_tensor, call))), call) for call in calls])

    def run() -> Tensor:
        shared, _kept_alive = next(bindings)
        request.infer(shared, share_inputs=True, share_outputs=True)
        return out

    return run


def supports_shape(shape: Shape) -> bool:
    return not shape.sinks and not shape.window


def make_baselines(inputs: Inputs) -> list[Implementation]:
    shape = inputs.shape
    return [
        Implementation(
            name,
            functools.partial(prepare_call, inputs, dynamic),
            unpack=lambda out: transpose_heads(out.view(shape.batch, shape.heads, shape.queries, -1)),
            slow=True,
            pool="OpenVINO",
        )
        for name, dynamic in (("OpenVINO", True), ("OpenVINO, static shapes", False))
        if supports_shape(shape)
    ]
