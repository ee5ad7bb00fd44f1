"""The fused expert layer, against PyTorch, zentorch and llama.cpp."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from bench.case import Case, CaseGroup, Implementation, Row, Run, get_shared_inputs
from bench.experts import GPT_OSS_20B, QWEN3_30B, ExpertShape, RandomExperts
from bench.formats import (
    ACTIVATION_LABELS,
    INT8_ACTIVATION_TOLERANCE,
    convert_to_float,
    list_tensors,
    map_tensors,
)
from bench.machine import count_bytes
from bench.peers.llama_cpp import LLAMA_CPP, start_experts_worker
from bench.peers.worker import RemoteRun, Worker
from bench.peers.zentorch_moe import ZENTORCH, ZentorchExperts
from bench.shapes import make_random_tensor
from bench.suites.grouped import multiply_per_expert
from bench.suites.linear import SLOW_BF16_FLOPS
from bench.targets import TREADLE, make_roofline_target, require_speedup_over_first

SHAPES = {"gpt-oss-20b": GPT_OSS_20B, "Qwen3-30B-A3B": QWEN3_30B}
TOKEN_COUNTS = (1, 4, 16, 64, 512)
#: The activated values are rounded to bf16 between the two GEMMs, and the output after them.
EXACT_TOLERANCE = 5e-3
#: Above this, a peer's call takes seconds.
LONG_CALL_FLOPS = 3e10


class Layer:
    """The weights of one shape and format. Each baseline's copy is made on first use."""

    def __init__(self, shape: ExpertShape, format_name: str) -> None:
        self.shape, self.format_name = shape, format_name
        self.experts = RandomExperts(shape, format_name)
        self.weights, self.biases = self.experts.stack_weights(), self.experts.get_fused_biases()

    @cached_property
    def bf16_weights(self) -> tuple[Tensor, Tensor]:
        return self.weights if self.format_name == "bf16" else self.experts.stack_weights(torch.bfloat16)

    @cached_property
    def zentorch(self) -> ZentorchExperts:
        return ZentorchExperts(self.weights, self.biases, self.shape.activation)

    @cached_property
    def ggml_worker(self) -> Worker:
        return start_experts_worker(self.experts)


class Routing:
    """Uniform random routing. Each call renumbers the experts to the least recently read ones."""

    def __init__(self, shape: ExpertShape, token_count: int) -> None:
        scores, indices = torch.rand(token_count, shape.expert_count).topk(shape.slot_count)
        active, indices = indices.unique(return_inverse=True)
        self.active_count = len(active)
        self.weights = scores.softmax(-1)
        offsets = self.active_count * torch.arange(shape.expert_count)
        self.indices = ((indices + offsets[:, None, None]) % shape.expert_count).int()
        self._shared_cycle = itertools.cycle(self.indices)

    def cycle_indices(self) -> Iterator[Tensor]:
        """Starts with `indices[0]`, the routing of the checked call, and then joins the shared cycle."""
        return itertools.chain([self.indices[0]], self._shared_cycle)


def apply_activation(h: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, up = h.chunk(2, -1)
        return F.silu(gate) * up
    gate, up = h[..., ::2].clamp(max=7), h[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def compose_layer(
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor],
    layer: Layer,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
) -> Tensor:
    """Sorts the slots by expert, and calls `multiply(rows, weight, group_sizes)` for both projections."""
    experts, order = indices.flatten().sort()
    sizes, tokens = experts.bincount(minlength=layer.shape.expert_count), order // indices.shape[1]

    def project(rows: Tensor, index: int) -> Tensor:
        out, bias = multiply(rows, layer.bf16_weights[index].mT, sizes), layer.biases[index]
        return out if bias is None else out.add_(bias[experts])

    out = project(apply_activation(project(x[tokens], 0), layer.shape.activation), 1)
    out = out * weights.flatten()[order, None]
    return out.new_zeros(x.shape).index_add_(0, tokens, out).to(x.dtype)


def multiply_grouped(rows: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return F.grouped_mm(rows, weight, offs=sizes.cumsum(0, dtype=torch.int32))


def multiply_in_fp32(rows: Tensor, weight: Tensor, sizes: Tensor) -> Tensor:
    return multiply_per_expert(rows, weight, sizes.tolist(), torch.float32)


def compute_first_token(layer: Layer, x: Tensor, routing: Routing) -> Tensor:
    """Returns the output of token 0 in fp64."""

    def project(row: Tensor, index: int, expert: int) -> Tensor:
        weight = convert_to_float(
            map_tensors(lambda tensor: tensor[expert], layer.weights[index]), torch.float64
        )
        return weight @ row + (0 if layer.biases[index] is None else layer.biases[index][expert])

    return sum(
        weight
        * project(apply_activation(project(x[0].double(), 0, expert), layer.shape.activation), 1, expert)
        for expert, weight in zip(routing.indices[0, 0].tolist(), routing.weights[0].tolist(), strict=True)
    )


def bind_routing(apply: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, routing: Routing) -> Run:
    indices = routing.cycle_indices()
    return lambda: apply(x, next(indices), routing.weights)


def make_baselines(layer: Layer, x: Tensor, routing: Routing, flops: float) -> list[Implementation]:
    def prepare_composed(multiply: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Run:
        _ = layer.bf16_weights  # Builds them outside the timed call.
        return bind_routing(partial(compose_layer, multiply, layer), x, routing)

    def prepare_ggml() -> Run:
        layer.ggml_worker.call_method(
            "build_graph", x.float().numpy(), routing.indices.numpy(), routing.weights.numpy()
        )
        return RemoteRun(layer.ggml_worker, "compute_graph")

    def get_ggml_output(_: Any) -> Tensor:
        return torch.from_numpy(layer.ggml_worker.call_method("get_output"))

    is_long = flops > LONG_CALL_FLOPS
    return [
        Implementation(
            "grouped_mm",
            partial(prepare_composed, multiply_grouped),
            slow=flops > SLOW_BF16_FLOPS,
            single_call=is_long,
        ),
        Implementation(
            "mm per expert in fp32", partial(prepare_composed, multiply_in_fp32), single_call=is_long
        ),
        Implementation(ZENTORCH, lambda: bind_routing(layer.zentorch.apply, x, routing), always_repeat=True),
        Implementation(
            LLAMA_CPP,
            prepare_ggml,
            get_ggml_output,
            always_repeat=layer.format_name == "mxfp4",
            pool=LLAMA_CPP,
        ),
    ]


def make_cases(shape: ExpertShape, format_name: str, token_count: int) -> CaseGroup:
    layer = get_shared_inputs(Layer, shape, format_name)
    x, routing = make_random_tensor(token_count, shape.hidden_size), Routing(shape, token_count)
    flops = 2.0 * token_count * shape.slot_count * shape.parameters_per_expert
    weight_bytes = count_bytes(*list_tensors(*layer.weights)) * routing.active_count / shape.expert_count
    baselines, expected = make_baselines(layer, x, routing, flops), compute_first_token(layer, x, routing)

    def make_case(activation_format: str | None) -> Case:
        options = {"activation": shape.activation, "activation_format": activation_format}
        target = make_roofline_target(token_count, int8_quads=activation_format == "int8")
        if (
            format_name == "bf16" or activation_format
        ):  # Both peers quantize the activations of MXFP4 weights.
            target &= require_speedup_over_first(1.1, [ZENTORCH, LLAMA_CPP])
        run = bind_routing(
            lambda *inputs: treadle.apply_moe(*inputs, *layer.weights, *layer.biases, **options), x, routing
        )
        return Case(
            treadle=Implementation.from_callable(TREADLE, run),
            baselines=baselines,
            compute_expected=lambda: expected,
            sample=lambda out: out[0],
            tolerance=2 * INT8_ACTIVATION_TOLERANCE if activation_format else EXACT_TOLERANCE,
            flops=flops,
            traffic=weight_bytes + 2 * x.nbytes,
            target=target,
        )

    if format_name == "bf16":
        return {"": make_case(None)}
    return {label: make_case(activation_format) for activation_format, label in ACTIVATION_LABELS.items()}


def make_rows() -> Iterator[Row]:
    """`apply_moe` with uniform random routing and weights read from DRAM. gpt-oss-20b selects 4 of 32 experts
    of 2880x2880, and Qwen3-30B-A3B 8 of 128 of 2048x768. PyTorch reads bf16 weights. On MXFP4 weights,
    zentorch and llama.cpp round the activations to int8."""
    for (name, shape), format_name, token_count in itertools.product(
        SHAPES.items(), ("bf16", "mxfp4"), TOKEN_COUNTS
    ):
        name = f"{name}, {format_name}, {token_count} token{'s' * (token_count > 1)}"
        yield Row(name, partial(make_cases, shape, format_name, token_count))
