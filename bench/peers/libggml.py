"""The expert layer as llama.cpp's `build_moe_ffn` composes it from ggml operators. Runs in a `Worker`."""

import ctypes
import itertools
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np

from bench.peers.worker import load_library

GGML_TYPES = {"F32": 0, "I32": 26, "BF16": 30, "MXFP4": 39}
CONTEXT_BYTES = 2**20


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def declare_operator(operand_count: int, *scalar_types: type) -> tuple[type, ...]:
    return (c_void_p, c_void_p, *[c_void_p] * operand_count, *scalar_types)


SIGNATURES = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_new_tensor": declare_operator(0, c_int32, c_int32, c_void_p),
    "ggml_new_graph": declare_operator(0),
    "ggml_mul_mat_id": declare_operator(3),
    "ggml_add_id": declare_operator(3),
    "ggml_swiglu_split": declare_operator(2),
    "ggml_swiglu_oai": declare_operator(2, c_float, c_float),
    "ggml_mul": declare_operator(2),
    "ggml_add": declare_operator(2),
    "ggml_view_2d": declare_operator(1, c_int64, c_int64, c_size_t, c_size_t),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int32),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_gallocr_new": (c_void_p, c_void_p),
    "ggml_gallocr_alloc_graph": (c_bool, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int32, c_void_p, c_void_p),
}


class Projection(NamedTuple):
    """The gate, up or down projection of `bench.experts.RandomExperts`."""

    #: The bytes of expert 0 in ggml's layout, as (rows, bytes per row).
    first_weight: np.ndarray
    column_count: int
    #: fp32 (experts, rows).
    bias: np.ndarray | None

    def stack_weights(self, expert_count: int) -> np.ndarray:
        row_count = len(self.first_weight)
        return self.first_weight[(np.arange(row_count) - np.arange(expert_count)[:, None]) % row_count]


class GgmlExperts:
    """Shapes are in PyTorch's axis order, the reverse of ggml's. The process's exit frees all allocations."""

    def __init__(
        self,
        projections: list[Projection],
        type_name: str,
        expert_count: int,
        activation: str,
        thread_count: int,
    ) -> None:
        self._library = load_library(SIGNATURES)
        self._activation = activation
        self._backend = self._library.ggml_backend_cpu_init()
        self._library.ggml_backend_cpu_set_n_threads(self._backend, thread_count)
        self._host_buffer_type = self._library.ggml_backend_cpu_buffer_type()
        weight_buffer_type = (
            self._find_repack_buffer_type() if type_name == "MXFP4" else self._host_buffer_type
        )
        self._projections = []
        for projection in projections:
            shape = (expert_count, len(projection.first_weight), projection.column_count)
            weights = projection.stack_weights(expert_count)
            bias = None if projection.bias is None else self._upload_array(projection.bias)
            self._projections.append(
                (self._upload_array(weights, type_name, shape, weight_buffer_type), bias)
            )

    def _find_repack_buffer_type(self) -> int:
        address = self._library.ggml_backend_reg_get_proc_address(
            self._library.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
        )
        buffer_types = itertools.takewhile(bool, ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(None))
        return {self._library.ggml_backend_buft_name(entry): entry for entry in buffer_types}[b"CPU_REPACK"]

    def _create_context(self) -> int:
        return self._library.ggml_init(InitParams(CONTEXT_BYTES, None, True))

    def _upload_array(
        self,
        array: np.ndarray,
        type_name: str = "F32",
        shape: tuple[int, ...] = (),
        buffer_type: int | None = None,
    ) -> int:
        context, extents = self._create_context(), np.array((shape or array.shape)[::-1], np.int64)
        tensor = self._library.ggml_new_tensor(
            context, GGML_TYPES[type_name], len(extents), extents.ctypes.data
        )
        self._library.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type or self._host_buffer_type)
        array = np.ascontiguousarray(array)
        self._library.ggml_backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        return tensor

    def build_graph(self, x: np.ndarray, expert_indices: np.ndarray, expert_weights: np.ndarray) -> None:
        """`x` is (T, H) and `expert_weights` (T, k), in fp32. Calls cycle over `expert_indices`."""
        library, context = self._library, self._create_context()
        (token_count, hidden_size), slot_count = x.shape, expert_weights.shape[1]
        self._routings = itertools.cycle([(indices.ctypes.data, indices) for indices in expert_indices])
        self._indices = self._upload_array(expert_indices[0], "I32")
        self._out = np.empty_like(x)

        def project(weight: int, bias: int | None, inputs: int) -> int:
            product = library.ggml_mul_mat_id(context, weight, inputs, self._indices)
            return library.ggml_add_id(context, product, bias, self._indices) if bias else product

        inputs = self._upload_array(x[:, None])
        gate, up = (project(*projection, inputs) for projection in self._projections[:2])
        if self._activation == "swiglu_oai":
            activated = library.ggml_swiglu_oai(context, gate, up, 1.702, 7.0)
        else:
            activated = library.ggml_swiglu_split(context, gate, up)
        weights = self._upload_array(expert_weights[..., None])
        weighted = library.ggml_mul(context, project(*self._projections[2], activated), weights)
        row_bytes = x.strides[0]
        self._sum, *slots = (
            library.ggml_view_2d(context, weighted, hidden_size, token_count, slot_count * row_bytes, offset)
            for offset in range(0, slot_count * row_bytes, row_bytes)
        )
        for slot in slots:
            self._sum = library.ggml_add(context, self._sum, slot)
        self._graph = library.ggml_new_graph(context)
        library.ggml_build_forward_expand(self._graph, self._sum)
        if not library.ggml_gallocr_alloc_graph(
            library.ggml_gallocr_new(self._host_buffer_type), self._graph
        ):
            raise MemoryError(f"ggml failed to allocate the graph for {token_count} tokens")

    def compute_graph(self) -> None:
        address, indices = next(self._routings)
        self._library.ggml_backend_tensor_set(self._indices, address, 0, indices.nbytes)
        if status := self._library.ggml_backend_graph_compute(self._backend, self._graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}")

    def get_output(self) -> np.ndarray:
        self._library.ggml_backend_tensor_get(self._sum, self._out.ctypes.data, 0, self._out.nbytes)
        return self._out
