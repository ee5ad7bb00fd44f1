"""Random expert weights at published sizes, which take little time to generate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench.formats import Weight, convert_to_float, convert_weight, map_tensors

#: The standard deviation of every random weight and bias: transformers' default `initializer_range`.
WEIGHT_STD = 0.02


def make_random_weight(*shape: int) -> Tensor:
    return torch.randn(shape).mul_(WEIGHT_STD).bfloat16()


@dataclass(frozen=True)
class ExpertShape:
    expert_count: int
    slot_count: int
    hidden_size: int
    intermediate_size: int
    #: "swiglu", or gpt-oss's "swiglu_oai", which has biases and interleaves the gate and up rows.
    activation: str

    @property
    def parameters_per_expert(self) -> int:
        return 3 * self.hidden_size * self.intermediate_size


GPT_OSS_20B = ExpertShape(32, 4, 2880, 2880, "swiglu_oai")
QWEN3_30B = ExpertShape(128, 8, 2048, 768, "swiglu")


class RandomExperts:
    """The gate, up and down weights of expert e are those of expert 0, with their rows rotated by e."""

    def __init__(self, shape: ExpertShape, format_name: str) -> None:
        self.shape = shape
        up_shape = (shape.intermediate_size, shape.hidden_size)
        shapes = (up_shape, up_shape, up_shape[::-1])
        #: The gate, up and down weights of expert 0.
        self.first_weights = [convert_weight(make_random_weight(*size), format_name) for size in shapes]
        self._is_gpt_oss = shape.activation == "swiglu_oai"
        self.biases = [
            make_random_weight(shape.expert_count, size[0]) if self._is_gpt_oss else None for size in shapes
        ]

    def get_fused_biases(self) -> tuple[Tensor | None, Tensor | None]:
        """Returns `gate_up_bias` and `down_bias` of `apply_moe`."""
        gate, up, down = self.biases
        return (torch.stack([gate, up], -1).flatten(1), down) if self._is_gpt_oss else (None, None)

    def stack_weights(self, dtype: torch.dtype | None = None) -> tuple[Weight, Weight]:
        """Returns `gate_up_weight` and `down_weight` of `apply_moe`: as stored, or dequantized to `dtype`."""
        gate, up, down = (
            convert_to_float(weight, dtype) if dtype else weight for weight in self.first_weights
        )
        return map_tensors(self._stack_rotations, gate, up), map_tensors(self._stack_rotations, down)

    def _stack_rotations(self, *matrices: Tensor) -> Tensor:
        fused = torch.stack(matrices, 1).flatten(0, 1) if self._is_gpt_oss else torch.cat(matrices)
        row_indices = torch.arange(len(fused)).view(
            (-1, len(matrices)) if self._is_gpt_oss else (len(matrices), -1)
        )
        rotations = [
            row_indices.roll(expert, 0 if self._is_gpt_oss else 1)
            for expert in range(self.shape.expert_count)
        ]
        return fused.index_select(0, torch.stack(rotations).flatten()).unflatten(0, (len(rotations), -1))
