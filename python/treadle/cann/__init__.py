"""CANN's transformer operators on Treadle, for running and checking Ascend model code without an NPU."""

from treadle.cann._flash_attn import flash_attn, flash_attn_metadata
from treadle.cann._grouped import grouped_bias_add_grad
from treadle.cann._nsa import nsa_compress_attention_infer

__all__ = ["flash_attn", "flash_attn_metadata", "grouped_bias_add_grad", "nsa_compress_attention_infer"]
