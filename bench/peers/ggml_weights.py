"""Converts weights to ggml's layouts."""

import numpy as np
import torch
from torch import Tensor

from bench.experts import RandomExperts
from bench.formats import Weight
from bench.peers.libggml import Projection


def convert_to_bytes(weight: Weight) -> np.ndarray:
    """Returns the rows of a float or MXFP4 `weight` as bytes.

    An MXFP4 block is its scale and then 16 bytes, of which byte j holds codes j (low) and j + 16 (high).
    """
    if isinstance(weight, Tensor):
        return weight.contiguous().view(torch.uint8).numpy()
    codes = torch.stack([weight.data & 15, weight.data >> 4], -1).view(*weight.scales.shape, 2, 16)
    blocks = torch.cat([weight.scales[..., None], codes[..., 0, :] | codes[..., 1, :] << 4], -1)
    return blocks.flatten(-2).numpy()


def convert_projections(experts: RandomExperts) -> list[Projection]:
    return [
        Projection(convert_to_bytes(weight), weight.shape[1], None if bias is None else bias.float().numpy())
        for weight, bias in zip(experts.first_weights, experts.biases, strict=True)
    ]
