"""ONNX Runtime's GroupQueryAttention, which updates a separate KV cache in place.

It does not support bf16 on a CPU. Inputs are converted to its dtypes and layouts before timing.
"""

import functools
import itertools
import os

import torch
from torch import Tensor

from bench.case import Implementation, Run
from bench.machine import make_copies
from bench.shapes import DTYPE_NAMES, Inputs, Shape, transpose_heads

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read at import.

import onnxruntime
from onnx import helper

OPERATOR_INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink"),
)
OPERATOR_OUTPUTS = ("output", "present_key", "present_value")
MAX_SCORE_BYTES = 4 * 2**30  # Some of its kernels materialize the score matrix.


def supports_shape(shape: Shape) -> bool:
    is_batched_chunk = shape.batch > 1 and 1 < shape.queries < shape.keys
    fits = 4 * shape.batch * shape.heads * shape.queries * shape.keys <= MAX_SCORE_BYTES
    return fits and shape.dim % 8 == 0 and not shape.distinct_value_dim and not is_batched_chunk


def create_session(shape: Shape, tensors: dict[str, Tensor]) -> onnxruntime.InferenceSession:
    def declare_tensor(name: str):
        array = tensors[name].numpy()
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    node = helper.make_node(
        "GroupQueryAttention",
        [name if name in tensors else "" for name in OPERATOR_INPUTS],
        OPERATOR_OUTPUTS,
        domain="com.microsoft",
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        causal=int(shape.causal),
        local_window_size=shape.window or -1,
    )
    inputs = [declare_tensor(name) for name in OPERATOR_INPUTS if name in tensors]
    graph = helper.make_graph(
        [node], "attention", inputs, [declare_tensor(name) for name in OPERATOR_OUTPUTS]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spin only during a call.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def bind_tensors(session: onnxruntime.InferenceSession, tensors: dict[str, Tensor]) -> onnxruntime.IOBinding:
    binding = session.io_binding()
    for name, tensor in tensors.items():
        bind_one = binding.bind_output if name in OPERATOR_OUTPUTS else binding.bind_input
        bind_one(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())
    return binding


def name_cache_tensors(k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"past_key": k, "past_value": v, "present_key": k, "present_value": v}


def prepare_call(inputs: Inputs, dtype: torch.dtype) -> Run:
    shape = inputs.shape

    def convert_tensor(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    tensors = {
        "query": convert_tensor(inputs.q).flatten(2),
        "key": convert_tensor(inputs.k[:, -shape.queries :]).flatten(2),
        "value": convert_tensor(inputs.v[:, -shape.queries :]).flatten(2),
        "seqlens_k": torch.full((shape.batch,), shape.keys - 1, dtype=torch.int32),
        "total_sequence_length": torch.tensor(shape.keys, dtype=torch.int32),
        "output": convert_tensor(inputs.q).flatten(2),
    }
    if inputs.sinks is not None:
        tensors["head_sink"] = convert_tensor(inputs.sinks)
    caches = make_copies(
        convert_tensor(transpose_heads(inputs.k)), convert_tensor(transpose_heads(inputs.v)), cold=inputs.cold
    )
    calls = [tensors | name_cache_tensors(*cache) for cache in caches]
    session = create_session(shape, calls[0])
    bindings = itertools.cycle([(bind_tensors(session, call), call) for call in calls])

    def run() -> Tensor:
        binding, call = next(bindings)
        session.run_with_iobinding(binding)
        return call["output"]

    return run


def make_baselines(inputs: Inputs) -> list[Implementation]:
    shape = inputs.shape
    dtypes = [torch.float32] if shape.dtype == torch.float32 else [torch.float32, torch.float16]
    return [
        Implementation(
            f"ONNX Runtime {DTYPE_NAMES[dtype]}",
            functools.partial(prepare_call, inputs, dtype),
            unpack=lambda out: out.view(inputs.q.shape),
            slow=True,
            pool="ONNX Runtime",
        )
        for dtype in dtypes
        if supports_shape(shape)
    ]
