"""Validation of `attn_mask`, which CANN requires to be one fixed matrix."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from treadle._tensors import PLAIN_TYPES, can_read_values, require_storage, require_tensor

_MASK_SIZE = 2048
_REQUIREMENT = (
    f"attn_mask must be CANN's fixed ({_MASK_SIZE}, {_MASK_SIZE}) triangle, which is nonzero exactly "
    "above the diagonal (treadle.attention takes any other mask as bias)"
)
# Each mask's version counter at its last validation. Reading 4 MiB takes longer than a decoding step.
_validated_versions = WeakTensorKeyDictionary()


def require_triangle(attn_mask: Tensor) -> None:
    require_tensor("flash_attn", "attn_mask", attn_mask)
    if attn_mask.shape != (_MASK_SIZE, _MASK_SIZE):
        raise ValueError(f"{_REQUIREMENT}, but has shape {tuple(attn_mask.shape)}")
    has_version = (
        not torch.compiler.is_compiling() and type(attn_mask) in PLAIN_TYPES and not attn_mask.is_inference()
    )
    if has_version and _validated_versions.get(attn_mask) == attn_mask._version:
        return
    require_storage("flash_attn", attn_mask=attn_mask)
    mismatches = attn_mask.bool() ^ attn_mask.new_ones((_MASK_SIZE, _MASK_SIZE), dtype=torch.bool).triu_(1)
    if not can_read_values(mismatches):
        torch._assert_async(~mismatches.any(), f"flash_attn: {_REQUIREMENT}")
    elif mismatches.any():
        row, column = divmod(int(mismatches.view(torch.uint8).argmax()), _MASK_SIZE)
        raise ValueError(f"{_REQUIREMENT}, but attn_mask[{row}, {column}] is {attn_mask[row, column].item()}")
    if has_version:
        _validated_versions[attn_mask] = attn_mask._version
