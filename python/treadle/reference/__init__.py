"""Reference implementations of every operator, in plain differentiable PyTorch.

Names and arguments are those of the fused operators, without dropout and `deterministic`. Arithmetic runs in
the inputs' dtype: fp64 inputs give the ground truth, and bf16 inputs the error of unfused PyTorch. Arguments
are not validated.
"""

from . import nsa
from ._attention import attention, merge_attention, sparse_attention
from ._cache import append_kv
from ._grouped import grouped_bias_add, grouped_bias_add_grad, grouped_matmul
from ._linear import apply_moe, linear
from ._matmul import baddbmm, bmm
from ._positions import alibi_slopes, rotary, rotary_tables
from ._quantized import dequantize_tensor, quantize_tensor

__all__ = [
    "alibi_slopes",
    "append_kv",
    "apply_moe",
    "attention",
    "baddbmm",
    "bmm",
    "dequantize_tensor",
    "grouped_bias_add",
    "grouped_bias_add_grad",
    "grouped_matmul",
    "linear",
    "merge_attention",
    "nsa",
    "quantize_tensor",
    "rotary",
    "rotary_tables",
    "sparse_attention",
]
