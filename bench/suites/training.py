"""Attention forward and backward: its time, and its peak memory."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import treadle
from bench.baselines import pytorch
from bench.case import Case, Implementation, MemoryCase, Row, Run
from bench.machine import MIB
from bench.shapes import Inputs, Shape, make_prefill_shape, make_random_tensor, transpose_heads
from bench.targets import TREADLE, make_compute_bound_target, make_fma_bound_target
from treadle import reference

GRADIENT_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
STEP_TO_FORWARD_FLOPS = 3.5  # The backward pass has five GEMMs and the forward pass two.
SCRATCH_PER_THREAD = 4 * MIB

Gradients = tuple[Tensor, ...]


class Step:
    """A forward and backward pass that returns the output and the gradients of q, k, v and any sinks."""

    def __init__(self, shape: Shape) -> None:
        self.inputs = inputs = Inputs(shape)
        self.tensors = [x for x in (inputs.q, inputs.k, inputs.v, inputs.sinks) if x is not None]
        self.grad = make_random_tensor(
            shape.batch, shape.queries, shape.heads, shape.value_dim, dtype=shape.dtype
        )

    def bind_options(self, attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
        options = self.inputs.get_options()
        return lambda q, k, v, sinks=None: attention(q, k, v, **options | {"sinks": sinks})

    def prepare_treadle(self) -> Run:
        return partial(compute_gradients, self.bind_options(treadle.attention), self.tensors, self.grad)

    def prepare_baseline(self, method: pytorch.Method) -> Run:
        attend = method.build(self.inputs.shape)

        def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            return transpose_heads(attend(transpose_heads(q), transpose_heads(k), transpose_heads(v), sinks))

        return partial(compute_gradients, forward, self.tensors, self.grad)

    def select_first_group(self, tensors: Gradients) -> Gradients:
        """Returns the slice of each tensor that belongs to the first KV head."""
        kv_heads = self.inputs.shape.kv_heads
        return tuple(x.chunk(kv_heads, dim=0 if x.ndim == 1 else 2)[0] for x in tensors)

    def compute_expected(self) -> Gradients:
        grad, *tensors = (x.double() for x in self.select_first_group((self.grad, *self.tensors)))
        return compute_gradients(self.bind_options(reference.attention), tensors, grad)


def compute_gradients(forward: Callable[..., Tensor], tensors: list[Tensor], grad: Tensor) -> Gradients:
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = forward(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def make_training_case(shape: Shape) -> Case:
    step = Step(shape)
    methods = pytorch.select_methods(shape)
    return Case(
        treadle=Implementation(TREADLE, step.prepare_treadle),
        baselines=[Implementation(method.name, partial(step.prepare_baseline, method)) for method in methods],
        compute_expected=step.compute_expected,
        sample=step.select_first_group,
        tolerance=GRADIENT_TOLERANCE[shape.dtype],
        flops=STEP_TO_FORWARD_FLOPS * shape.flops,
        target=make_fma_bound_target()
        if shape.dtype == torch.float32
        else make_compute_bound_target(1.8, dtype=shape.dtype),
        native_arguments=shape.make_native_arguments("training"),
    )


def make_speed_rows() -> Iterator[Row]:
    """Causal attention, forward and backward. The error is the maximum over the output and the gradients.
    With sinks, SDPA's fused backward pass receives the rescaled output and log-sum-exp."""
    for shape in (
        make_prefill_shape(8, 8, 1024, 128),
        make_prefill_shape(8, 8, 1024, 128, dtype=torch.float32),
        make_prefill_shape(12, 12, 512, 64, batch=4),
        make_prefill_shape(16, 4, 1000, 128),
        make_prefill_shape(4, 1, 2048, 128),
        make_prefill_shape(4, 4, 4096, 128),
        make_prefill_shape(64, 8, 1024, 64, sinks=True),
        make_prefill_shape(64, 8, 1024, 64, sinks=True, window=128),
    ):
        yield Row(shape.name, partial(make_training_case, shape), large=shape.keys > 2048)


def prepare_step(shape: Shape, method: pytorch.Method | None = None) -> Run:
    """Returns the step of `method` (None: Treadle), after a warm-up that loads code and starts threads."""

    def prepare(step: Step) -> Run:
        return step.prepare_baseline(method) if method else step.prepare_treadle()

    prepare(Step(dataclasses.replace(shape, queries=64, keys=64)))()
    return prepare(Step(shape))


def make_memory_case(shape: Shape) -> MemoryCase:
    q_values = shape.queries * shape.heads * shape.dim
    kv_values = 2 * shape.keys * shape.kv_heads * shape.dim
    input_values = output_values = 2 * q_values + kv_values  # inputs: q, k, v, dO; outputs: O, dQ, dK, dV
    scratch = 2 * torch.float32.itemsize * input_values + SCRATCH_PER_THREAD * torch.get_num_threads()
    return MemoryCase(
        treadle=partial(prepare_step, shape),
        baselines={pytorch.SDPA.name: partial(prepare_step, shape, pytorch.SDPA)},
        tokens=shape.queries,
        limit_bytes=output_values * shape.dtype.itemsize + scratch,
    )


def make_memory_rows() -> Iterator[Row]:
    """Peak resident memory of a forward and backward pass, excluding its inputs, in a separate process.
    The limit is the output and the gradients, two fp32 copies of the inputs, and 4 MiB per thread."""
    for tokens in (2048, 4096, 8192, 16384, 32768):
        shape = make_prefill_shape(4, 1, tokens, 64, sinks=True)
        yield Row(shape.name, partial(make_memory_case, shape), large=tokens > 8192)
