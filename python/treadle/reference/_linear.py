"""Linear layers and the expert layer, on float or quantized weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu

from treadle._quantized import QuantizedTensor

from ._quantized import dequantize_tensor, quantize_tensor

_Rounding = Callable[[Tensor], Tensor]


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation_format: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Reference for `treadle.linear`, with the same arguments, shapes and result.

    Example:
        >>> weight = treadle.quantize_tensor(torch.full((2, 32), 1.5), "mxfp4")
        >>> treadle.reference.linear(torch.ones(32), weight)
        tensor([48., 48.])
    """
    x = x.to(out_dtype or x.dtype)
    matrix = _convert_weight(weight, x.dtype)
    return _run_layer(lambda round_input: _project(round_input(x), matrix, bias), activation_format)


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
    """Reference for `treadle.apply_moe`, with the same arguments, shapes and result.

    Example:
        >>> gate_up, down = torch.tensor([[[20.0], [3.0]]]), torch.tensor([[[2.0]]])
        >>> indices, weights = torch.tensor([[0]]), torch.tensor([[0.5]])
        >>> treadle.reference.apply_moe(torch.ones(1, 1), indices, weights, gate_up, down).round()
        tensor([[60.]])
    """
    gate_up, down = _convert_weight(gate_up_weight, x.dtype), _convert_weight(down_weight, x.dtype)

    def compute_output(round_input: _Rounding) -> Tensor:
        out = torch.zeros_like(x)
        for expert in range(len(gate_up)):
            tokens, slots = torch.where(expert_indices == expert)
            biases = [None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias)]
            h = _project(round_input(x[tokens]), gate_up[expert], biases[0])
            hidden = _apply_activation(h, activation, limit, alpha, interleaved)
            y = _project(round_input(hidden), down[expert], biases[1])
            out = out.index_add(0, tokens, (expert_weights[tokens, slots, None] * y).to(x.dtype))
        return out

    return _run_layer(compute_output, activation_format)


def _convert_weight(weight: Tensor | QuantizedTensor, dtype: torch.dtype) -> Tensor:
    return dequantize_tensor(weight, dtype) if isinstance(weight, QuantizedTensor) else weight.to(dtype)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x @ weight.mT if bias is None else (x @ weight.mT + bias).to(x.dtype)


def _apply_activation(
    h: Tensor, activation: str, limit: float | None, alpha: float | None, interleaved: bool | None
) -> Tensor:
    is_oai = activation == "swiglu_oai"
    limit = (7 if is_oai else math.inf) if limit is None else limit
    alpha = (1.702 if is_oai else 1) if alpha is None else alpha
    interleaved = is_oai if interleaved is None else interleaved
    gate, up = (h[:, ::2], h[:, 1::2]) if interleaved else h.tensor_split(2, dim=1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "geglu":
        return gelu(gate, approximate="tanh") * up
    return gate * torch.sigmoid(alpha * gate) * (up + 1 if is_oai else up)


def _run_layer(compute_output: Callable[[_Rounding], Tensor], activation_format: str | None) -> Tensor:
    """Returns a layer's output in `activation_format`, with the gradients of the layer without rounding."""
    exact = compute_output(lambda x: x)
    if activation_format is None:
        return exact

    def round_input(x: Tensor) -> Tensor:
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        quantized = quantize_tensor(rows, activation_format, block_shape=(1, 32))
        return dequantize_tensor(quantized, x.dtype).view(x.shape)

    return compute_output(round_input).detach() + (exact - exact.detach())
