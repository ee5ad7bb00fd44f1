"""`zentorch_fused_moe`, the expert layer of AMD's PyTorch extension."""

import importlib

import torch
from torch import Tensor

from bench.case import UnsupportedError
from bench.formats import Weight

ZENTORCH = "zentorch"
ACTIVATIONS = {"swiglu": "silu", "swiglu_oai": "swigluoai"}


class ZentorchExperts:
    """Takes the weights and biases of `apply_moe`, in bf16 or MXFP4."""

    def __init__(
        self, weights: tuple[Weight, Weight], biases: tuple[Tensor | None, ...], activation: str
    ) -> None:
        try:
            importlib.import_module("zentorch")
        except ImportError as error:
            raise UnsupportedError(str(error)) from error
        # zentorch caches packed weights by address, which a later tensor may reuse.
        torch.ops.zentorch.zentorch_flush_moe_weight_cache()
        torch.ops.zentorch.zentorch_clear_weight_cache()
        self._weights, self._biases, self._activation = weights, biases, ACTIVATIONS[activation]
        self._scales = []
        if not isinstance(weights[0], Tensor):
            if not torch.cpu.get_capabilities().get("avx512_vnni"):
                raise UnsupportedError("its MXFP4 kernel needs AVX-512 VNNI")
            self._weights = [weight.data for weight in weights]
            self._scales = [weight.scales.mT.contiguous().view(torch.float8_e8m0fnu) for weight in weights]

    def apply(self, x: Tensor, expert_indices: Tensor, expert_weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.ops.zentorch.zentorch_fused_moe(
            out,
            x,
            *self._weights,
            *self._biases,
            expert_weights,
            expert_indices,
            False,
            self._activation,
            *self._scales,
        )
        return out
