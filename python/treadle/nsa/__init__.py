"""Native Sparse Attention (arXiv 2502.11089)."""

from treadle.nsa._compression import append_compressed, compress
from treadle.nsa._config import Config
from treadle.nsa._layer import Cache, NativeSparseAttention
from treadle.nsa._operators import attention, compressed_attention

__all__ = [
    "Cache",
    "Config",
    "NativeSparseAttention",
    "append_compressed",
    "attention",
    "compress",
    "compressed_attention",
]
