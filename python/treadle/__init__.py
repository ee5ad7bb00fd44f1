"""Fast transformer operators: attention with sinks, Native Sparse Attention and grouped GEMM.

The examples in this package's docstrings assume `import torch, treadle`. In shapes, `B` is the batch size,
`Sq` and `Sk` are the query and key lengths, `T` is a packed token count, `Hq` and `Hkv` are head counts, and
`D` and `Dv` are head dimensions.
"""

import importlib
from types import ModuleType

import torch as _torch  # noqa: F401  Loaded first, so the extension shares its OpenMP runtime.

from treadle import _core, nsa
from treadle._attention import attention, sparse_attention
from treadle._cache import append_kv
from treadle._core import cpu_path, cpu_paths, set_cpu_path
from treadle._grouped import grouped_bias_add, grouped_bias_add_grad, grouped_matmul
from treadle._linear import linear
from treadle._matmul import baddbmm, bmm
from treadle._merge import merge_attention
from treadle._moe import apply_moe
from treadle._positions import alibi_slopes, rotary, rotary_tables
from treadle._quantized import QuantizedTensor, dequantize_tensor, quantize_tensor
from treadle.sdpa import scaled_dot_product_attention

__version__ = _core.version()
__all__ = [
    "QuantizedTensor",
    "alibi_slopes",
    "append_kv",
    "apply_moe",
    "attention",
    "baddbmm",
    "bmm",
    "cpu_path",
    "cpu_paths",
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
    "scaled_dot_product_attention",
    "set_cpu_path",
    "sparse_attention",
]


def __getattr__(name: str) -> ModuleType:
    """Imports a subpackage on first use, since some need optional dependencies."""
    if name in ("cann", "distributed", "flash_attn", "reference", "transformers"):
        return importlib.import_module(f"treadle.{name}")
    raise AttributeError(f"module 'treadle' has no attribute {name!r}")
