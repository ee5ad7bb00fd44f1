"""PyTorch's `scaled_dot_product_attention` on Treadle, as a function and as a kernel override.

Importing this module registers the override with PyTorch without activating it:

    torch.nn.attention.activate_flash_attention_impl("treadle")
    torch.nn.attention.restore_flash_attention_impl()
"""

from torch.nn.attention import register_flash_attention_impl

from treadle.sdpa._function import scaled_dot_product_attention
from treadle.sdpa._switch import KernelOverrides

__all__ = ["scaled_dot_product_attention"]

register_flash_attention_impl("treadle", register_fn=KernelOverrides)
