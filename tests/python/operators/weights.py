"""Random weights in each format, and calls of `linear` and `apply_moe` on them."""

import torch

from operators.harness import Call, randn
from treadle import reference

E8M0 = torch.float8_e8m0fnu
# The arguments of `quantize_tensor`, by name.
QUANTIZED_FORMATS = {
    "mxfp4": {"format": "mxfp4"},
    "fp8 128x128": {"format": "fp8", "block_shape": (128, 128)},
    "fp8 1x32 e8m0": {"format": "fp8", "block_shape": (1, 32), "scale_dtype": E8M0},
    "fp8 per row": {"format": "fp8"},
    "int8 1x32": {"format": "int8", "block_shape": (1, 32)},
    "int8 16x48": {"format": "int8", "block_shape": (16, 48)},
    "int8 per row": {"format": "int8"},
}
WEIGHT_FORMATS = ["float", "column-major float", *QUANTIZED_FORMATS]
# One of each element type.
MAIN_FORMATS = ["float", "mxfp4", "fp8 128x128", "int8 16x48"]


def convert_weight(values, weight_format, dtype=torch.float32):
    """Returns `values` in one of `WEIGHT_FORMATS`. `dtype` is that of a float weight."""
    if weight_format in QUANTIZED_FORMATS:
        return reference.quantize_tensor(values, **QUANTIZED_FORMATS[weight_format])
    return values.to(dtype) if weight_format == "float" else values.to(dtype).mT.contiguous().mT


def make_weight_values(*shape):
    """Returns weights that keep unit-scale inputs at about that scale, and whose blocks differ in scale."""
    row_gains, column_gains = (0.5 + torch.rand(size) for size in [(*shape[:-1], 1), shape[-1:]])
    return randn(*shape) * row_gains * column_gains / max(shape[-1], 1) ** 0.5


def make_linear_call(row_count, output_size, input_size, weight_format, dtype=torch.float32, **options):
    return Call(
        "linear",
        x=randn(row_count, input_size, dtype=dtype),
        weight=convert_weight(make_weight_values(output_size, input_size), weight_format, dtype),
        bias=randn(output_size, dtype=dtype),
        **options,
    )


def make_moe_call(
    token_count,
    weight_format,
    dtype=torch.float32,
    *,
    sizes=(160, 96),
    expert_count=5,
    slot_count=2,
    **options,
):
    """`sizes` are the hidden and the intermediate size. Each token selects distinct experts."""
    hidden_size, intermediate_size = sizes
    gate_up = make_weight_values(expert_count, 2 * intermediate_size, hidden_size)
    down = make_weight_values(expert_count, hidden_size, intermediate_size)
    return Call(
        "apply_moe",
        x=randn(token_count, hidden_size, dtype=dtype),
        expert_indices=randn(token_count, expert_count).topk(slot_count).indices.int(),
        expert_weights=randn(token_count, slot_count).softmax(-1).to(dtype),
        gate_up_weight=convert_weight(gate_up, weight_format, dtype),
        down_weight=convert_weight(down, weight_format, dtype),
        gate_up_bias=randn(expert_count, 2 * intermediate_size, dtype=dtype),
        down_bias=randn(expert_count, hidden_size, dtype=dtype),
        **options,
    )
