"""The `ExpertsInterface` function."""

from typing import Any

import torch
import torch.nn.functional as F

import treadle
from treadle import QuantizedTensor

from ._gates import get_gate
from ._models import NAME
from ._weights import WeightModule


def install() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, experts_forward)


def get_moe_arguments(module: Any) -> dict[str, Any] | None:
    """Returns the arguments of `treadle.apply_moe` after the first three, or `None` for another gate."""
    gate = get_gate(module)
    if gate is None:
        return None
    has_bias = module.has_bias
    return {
        "gate_up_weight": _get_weight(module, "gate_up_proj"),
        "down_weight": _get_weight(module, "down_proj"),
        "gate_up_bias": module.gate_up_proj_bias if has_bias else None,
        "down_bias": module.down_proj_bias if has_bias else None,
        "activation": gate[0],
        "limit": gate[1],
        "alpha": gate[2],
        "interleaved": gate[3],
        "activation_format": _get_activation_format(module),
    }


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Applies each token's top-k experts to `hidden_states` `(T, H)`, and returns the weighted sums."""
    arguments = get_moe_arguments(module)
    if arguments is None:
        return _apply_unfused(module, hidden_states, top_k_index, top_k_weights)
    rows = _match_dtype(hidden_states, arguments["gate_up_weight"])
    indices = top_k_index.masked_fill(top_k_index >= module.num_experts, -1)  # the slots of other ranks
    out = treadle.apply_moe(rows, indices, top_k_weights, **arguments)
    return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)


def _apply_unfused(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    experts, order = top_k_index.flatten().sort(stable=True)
    bounds = torch.searchsorted(experts, torch.arange(module.num_experts + 1, device=experts.device))
    sizes = bounds.diff()
    # Expert ids of num_experts or more belong to other ranks. They sort last and are dropped. Counting them
    # synchronizes with a GPU, so there it is done only under expert parallelism.
    slot_count = order.shape[0]
    routed_count: Any = bounds[-1].item() if bounds.is_cpu or module._is_expert_parallel else slot_count
    rows = hidden_states.index_select(0, order[:routed_count] // top_k_index.shape[-1])

    if module.has_gate:
        rows = module._apply_gate(_project(module, "gate_up_proj", rows, sizes))
    else:
        rows = module.act_fn(_project(module, "up_proj", rows, sizes))
    rows = _project(module, "down_proj", rows, sizes)
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, experts[:routed_count])

    if torch.compiler.is_compiling() or routed_count < slot_count:
        rows = F.pad(rows, (0, 0, 0, slot_count - routed_count))
    # embedding_bag gathers, weights and sums each token's rows in one pass.
    slots = order.argsort().view(top_k_index.shape)
    out = F.embedding_bag(slots, rows, mode="sum", per_sample_weights=top_k_weights.to(rows.dtype))
    return out.to(hidden_states.dtype)


def _project(module: Any, name: str, rows: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    weight = _get_weight(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    rows = _match_dtype(rows, weight)
    activation_format = _get_activation_format(module)
    if isinstance(weight, torch.Tensor) and activation_format is None:
        return treadle.grouped_matmul(rows, weight.mT, bias, sizes=sizes)
    outputs = [
        treadle.linear(
            group,
            select_matrix(weight, expert),
            None if bias is None else bias[expert],
            activation_format=activation_format,
        )
        for expert, group in enumerate(rows.split(sizes.tolist()))
        if expert == 0 or torch.compiler.is_compiling() or len(group) > 0
    ]
    return torch.cat(outputs)


def select_matrix(weight: torch.Tensor | QuantizedTensor, index: int) -> torch.Tensor | QuantizedTensor:
    """Returns `weight[index]` of a weight of shape `(G, N, K)`, without a copy."""
    if isinstance(weight, torch.Tensor):
        return weight[index]
    return QuantizedTensor(weight.data[index], weight.scales[index], weight.format, weight.block_shape)


def _get_weight(module: Any, name: str) -> torch.Tensor | QuantizedTensor:
    if isinstance(module, WeightModule):
        return module.get_weight(name)
    weight: torch.Tensor = getattr(module, name)
    return weight.mT if module.is_transposed else weight


def _get_activation_format(module: Any) -> str | None:
    return module.activation_format if isinstance(module, WeightModule) else None


def _match_dtype(rows: torch.Tensor, weight: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    if isinstance(weight, QuantizedTensor) or rows.dtype == weight.dtype:
        return rows
    return rows if torch.is_autocast_enabled(rows.device.type) else rows.to(weight.dtype)
