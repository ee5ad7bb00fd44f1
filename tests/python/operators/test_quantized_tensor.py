"""`QuantizedTensor` as a Python object: its attributes, validation, copies and use in compiled functions."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import treadle
from operators.harness import randn
from operators.weights import make_linear_call
from support import assert_same_bits
from treadle import QuantizedTensor


def make_arguments(format, device="cpu"):
    """Returns the constructor's arguments for a logical shape of (3, 130, 160)."""
    if format == "mxfp4":
        data, scales = (torch.ones(3, 130, width, dtype=torch.uint8, device=device) for width in (80, 5))
        return {"data": data, "scales": scales, "format": format}
    data = torch.ones(3, 130, 160, dtype=torch.float8_e4m3fn, device=device)
    return {
        "data": data,
        "scales": torch.ones(3, 2, 2, device=device),
        "format": format,
        "block_shape": [128, 128],
    }


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("format", "block_shape", "nbytes"), [("mxfp4", None, 390 * 85), ("fp8", (128, 128), 390 * 160 + 48)]
)
def test_wraps_its_tensors_without_copying(format, block_shape, nbytes, device):
    arguments = make_arguments(format, device)
    x = QuantizedTensor(**arguments)
    for wrapper in (x, x.to(device)):
        assert wrapper.data is arguments["data"]
        assert wrapper.scales is arguments["scales"]
    assert (x.format, x.block_shape, x.shape, x.ndim) == (format, block_shape, (3, 130, 160), 3)
    assert (x.device.type, x.nbytes) == (device, nbytes)
    assert treadle.dequantize_tensor(x.to("meta")).shape == x.shape


@pytest.mark.parametrize(
    ("format", "argument", "transform", "error_message"),
    [
        ("fp8", "scales", lambda x: x[:, :1], r"scales must have shape \(3, 2, 2\).* but has \(3, 1, 2\)"),
        ("fp8", "scales", torch.Tensor.bfloat16, "scales must be torch.float32 or .* but is torch.bfloat16"),
        ("fp8", "scales", lambda x: x.to("meta"), "scales is on meta, but data is on cpu"),
        ("fp8", "scales", lambda _: 1.0, "scales must be a tensor"),
        ("fp8", "block_shape", lambda _: None, r"scales must have shape \(3, 130, 1\)"),
        ("fp8", "block_shape", lambda _: (128, -1), "block_shape must have positive"),
        ("fp8", "format", lambda _: "int8", "data must be torch.int8"),
        ("fp8", "format", lambda _: "nf4", "format must be .* but is 'nf4'"),
        ("mxfp4", "data", lambda x: x[..., :72], "width that is a multiple of 32, but it is 144"),
        ("mxfp4", "data", lambda x: x[None, None], "data must have 1 or 2 or 3 or 4 axes"),
        ("mxfp4", "scales", lambda x: x.mT, r"scales must have shape \(3, 130, 5\)"),
        ("mxfp4", "scales", torch.Tensor.float, "scales must be torch.uint8"),
        ("mxfp4", "block_shape", lambda _: (1, 16), r"block_shape must be None or \(1, 32\)"),
    ],
)
def test_constructor_names_an_invalid_argument(format, argument, transform, error_message):
    arguments = make_arguments(format)
    with pytest.raises((ValueError, TypeError), match=f"^QuantizedTensor: .*{error_message}"):
        QuantizedTensor(**arguments | {argument: transform(arguments.get(argument))})


def test_operator_rejects_scales_that_were_replaced_after_construction():
    call = make_linear_call(2, 130, 160, "fp8 128x128")
    call["weight"].scales = torch.ones(1, 2)
    with pytest.raises(ValueError, match=r"linear: weight.scales must have shape \(2, 2\).* has \(1, 2\)"):
        call.run()


def test_to_rejects_a_dtype():
    with pytest.raises(TypeError):
        QuantizedTensor(**make_arguments("fp8")).to(torch.float16)


def save_and_load(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


COPY_FUNCTIONS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "torch.save": save_and_load,
    "tree_map": lambda x: tree_map(torch.clone, x),
}


@pytest.mark.parametrize("options", [{"format": "mxfp4"}, {"format": "int8", "block_shape": (2, 8)}], ids=str)
@pytest.mark.parametrize("name", COPY_FUNCTIONS)
def test_copy_has_the_same_bits_in_new_memory(name, options):
    original = treadle.quantize_tensor(randn(3, 32), **options)
    duplicate = COPY_FUNCTIONS[name](original)
    assert repr(duplicate) == repr(original)
    for actual, expected in zip(tree_leaves(duplicate), [original.data, original.scales], strict=True):
        assert_same_bits(actual, expected)
        assert actual.data_ptr() != expected.data_ptr()


def test_float8_tensors_are_saved_and_loaded():
    original = treadle.quantize_tensor(randn(3, 32), "fp8", scale_dtype=torch.float8_e8m0fnu)
    assert_same_bits(treadle.dequantize_tensor(save_and_load(original)), treadle.dequantize_tensor(original))


@pytest.mark.parametrize("weight_format", ["mxfp4", "fp8 128x128"])
def test_compiled_function_constructs_and_returns_one(weight_format):
    def run_layer(x, data, scales):
        out = treadle.linear(x, QuantizedTensor(data, scales, weight.format, weight.block_shape))
        return treadle.quantize_tensor(out, "fp8")

    torch.compiler.reset()
    call = make_linear_call(5, 130, 160, weight_format)
    weight = call["weight"]
    arguments = call["x"], weight.data, weight.scales
    actual = torch.compile(run_layer, fullgraph=True, backend="aot_eager")(*arguments)
    assert_same_bits(treadle.dequantize_tensor(actual), treadle.dequantize_tensor(run_layer(*arguments)))
