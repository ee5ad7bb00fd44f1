"""Converts calls on float KV caches into calls on quantized ones."""

import math

import torch

import treadle
from treadle import reference

FORMATS = ["int8", "fp8"]
_CACHE_ARGUMENTS = {"k", "v", "k_cmp", "v_cmp", "compressed", "selected", "local"}
_APPEND_CACHE_ARGUMENTS = {"k_cache", "v_cache", "cache", "cache_cmp"}


def quantize_cache(x, format):
    """Quantizes `x`, keeping its stride order. A row of NaN gets the scale NaN, and in fp8 NaN elements."""
    quantized = reference.quantize_tensor(x, format)
    data = torch.empty_like(x, dtype=quantized.data.dtype).copy_(quantized.data)
    scales = torch.empty_like(x[..., :1], dtype=torch.float32).copy_(quantized.scales)
    return treadle.QuantizedTensor(data, scales, format)


def quantize_caches(call, format):
    names = _APPEND_CACHE_ARGUMENTS if "append" in call.name else _CACHE_ARGUMENTS

    def convert(value):
        return tuple(map(convert, value)) if isinstance(value, tuple) else quantize_cache(value, format)

    return call.replace(**{name: convert(call[name]) for name in names & call.arguments.keys()})


def poison_scales(cache, index):
    cache.scales[index] = math.nan


def poison_elements(cache, index):
    """Only for fp8, since int8 has no NaN."""
    cache.data.view(torch.int8)[index] = 0x7F
