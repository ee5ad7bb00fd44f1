"""The fused mixture-of-experts layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _core
from treadle._autocast import autocast_operands
from treadle._library import Gradients, Operator
from treadle._linear import encode_activation_format
from treadle._quantized import QuantizedTensor, unpack_weight
from treadle._tensors import require_real, require_tensor

ACTIVATIONS = ("swiglu", "geglu", "swiglu_oai")  # in the order of the C++ enumerators
_LAYER_SCHEMA = (
    "Tensor x, Tensor expert_indices, Tensor expert_weights, Tensor gate_up_weight, Tensor? gate_up_scales, "
    "Tensor down_weight, Tensor? down_scales, Tensor? gate_up_bias, Tensor? down_bias, "
    "int[]? gate_up_block_shape, int[]? down_block_shape, int activation, float? limit, float? alpha, "
    "bool? interleaved"
)
# The indices in that schema of x, expert_weights, the weights and the biases.
_DIFFERENTIABLE_INDICES = (0, 2, 3, 5, 7, 8)
_WEIGHT_INDICES = (3, 5)  # each is followed by its scales


def _allocate_gradients(_dout: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    return tuple(torch.empty_like(args[i]) if args[-1][i] else None for i in _DIFFERENTIABLE_INDICES)


_apply_moe = Operator(
    f"apply_moe({_LAYER_SCHEMA}, int activation_format) -> Tensor",
    _core.apply_moe,
    lambda x, *_: x.new_empty(x.shape),
)
_apply_moe_backward = Operator(
    f"apply_moe_backward(Tensor dout, {_LAYER_SCHEMA}, bool[] needs_input_grad) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    lambda *args: _core.apply_moe_backward(*args[:-1]),
    _allocate_gradients,
)


def _compute_gradients(
    needs_input_grad: Sequence[bool], gradients: Sequence[Tensor], *args: Any
) -> Gradients:
    is_needed = list(needs_input_grad[: _DIFFERENTIABLE_INDICES[-1] + 1])
    for index in _WEIGHT_INDICES:
        is_needed[index] = is_needed[index] and args[index + 1] is None
    results = _apply_moe_backward(gradients[0], *args[:-1], is_needed)
    by_index = dict(zip(_DIFFERENTIABLE_INDICES, results, strict=True))
    return [by_index.get(index) for index in range(len(is_needed))]


_apply_moe.register_backward(_compute_gradients)


def apply_moe(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    gate_up_weight: Tensor | QuantizedTensor,
    down_weight: Tensor | QuantizedTensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "swiglu",
    limit: float | None = None,
    alpha: float | None = None,
    interleaved: bool | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """Applies each token's experts, which are gated MLPs, and sums their weighted outputs.

    For `e = expert_indices[t, j]` and `h = gate_up_weight[e] @ x[t] + gate_up_bias[e]`, `out[t]` is the sum
    over `j` of `expert_weights[t, j] * (down_weight[e] @ activation(h) + down_bias[e])`. Differentiable in
    `x`, `expert_weights`, the biases and float weights. A quantized weight is frozen.

    Args:
        x: `(T, H)`.
        expert_indices: `(T, k)` integers from 0 to `E - 1`, or -1 to skip a slot.
        expert_weights: `(T, k)`, in any float dtype.
        gate_up_weight: `(E, 2 * I, H)`: a `QuantizedTensor`, or a tensor in the dtype of `x`.
        down_weight: `(E, H, I)`, likewise.
        gate_up_bias, down_bias: `(E, 2 * I)` and `(E, H)`, in any float dtype.
        activation: `"swiglu"` is `silu(gate) * up`, and `"geglu"` is `gelu(gate, approximate="tanh") * up`.
            `"swiglu_oai"` is `gate * sigmoid(1.702 * gate) * (up + 1)`, interleaved and with a limit of 7.
        limit: Clamps `gate` to at most `limit`, and `up` to `[-limit, limit]`.
        alpha: The factor inside the sigmoid. Not for `"geglu"`.
        interleaved: Whether `gate` and `up` are the even and odd entries of `h`, instead of its halves.
        activation_format: `"int8"` rounds the inputs of both projections to int8 in blocks of 32. The
            gradients are those of the layer without it.

    Returns:
        `(T, H)`.

    Example:
        >>> gate_up = torch.tensor([[[0.0], [0.0]], [[20.0], [3.0]]])
        >>> down = torch.tensor([[[0.0]], [[2.0]]])
        >>> indices, weights = torch.tensor([[1, -1]]), torch.tensor([[0.5, 0.5]])
        >>> treadle.apply_moe(torch.ones(1, 1), indices, weights, gate_up, down).round()
        tensor([[60.]])
    """
    require_tensor("apply_moe", "x", x)
    gate_up, gate_up_scales, gate_up_blocks = unpack_weight("apply_moe", "gate_up_weight", gate_up_weight, 3)
    down, down_scales, down_blocks = unpack_weight("apply_moe", "down_weight", down_weight, 3)
    if activation not in ACTIVATIONS:
        raise ValueError(f"apply_moe: activation must be one of {ACTIVATIONS}, but is {activation!r}")
    require_real("apply_moe", "limit", limit)
    require_real("apply_moe", "alpha", alpha)
    if interleaved is not None and not isinstance(interleaved, bool):
        raise TypeError(f"apply_moe: interleaved must be None or a bool, but is {interleaved!r}")
    x, gate_up, down = autocast_operands(x, gate_up, down)
    tensors = x, expert_indices, expert_weights, gate_up, gate_up_scales, down, down_scales
    options = gate_up_blocks, down_blocks, ACTIVATIONS.index(activation), limit, alpha, interleaved
    encoded_format = encode_activation_format("apply_moe", activation_format)
    out: Tensor = _apply_moe(*tensors, gate_up_bias, down_bias, *options, encoded_format)
    return out
