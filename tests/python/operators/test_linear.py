"""`linear` on float and quantized weights, with exact and int8 activations."""

import math

import pytest
import torch

import treadle
from operators.harness import Call, randn
from operators.weights import (
    E8M0,
    MAIN_FORMATS,
    QUANTIZED_FORMATS,
    WEIGHT_FORMATS,
    convert_weight,
    make_linear_call,
    make_weight_values,
)
from support import DTYPES, HALF_DTYPES, assert_output_accurate, assert_same_bits
from treadle import QuantizedTensor, reference

ROW_COUNTS = [1, 2, 3, 5, 8, 9, 17, 65, 300]
each_activation_format = pytest.mark.parametrize("activation_format", [None, "int8"])
each_algorithm = pytest.mark.parametrize("row_count", [1, 5, 65])


@each_activation_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_accuracy_across_row_counts(check_accuracy, weight_format, dtype, activation_format):
    call = make_linear_call(300, 203, 288, weight_format, dtype, activation_format=activation_format)
    for row_count in ROW_COUNTS:
        has_gradients = activation_format is None or row_count == 9
        check_accuracy(call.replace(x=call["x"][:row_count]), gradients=has_gradients)


@each_activation_format
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    ("output_size", "input_size"), [(67, 1), (131, 33), (70, 2881), (1, 200), (1100, 47)]
)
def test_accuracy_at_odd_widths(check_accuracy, output_size, input_size, weight_format, activation_format):
    input_size += -input_size % 32 if weight_format == "mxfp4" else 0
    for row_count, dtype in [(1, torch.float32), (6, torch.float32), (70, torch.bfloat16)]:
        call = make_linear_call(row_count, output_size, input_size, weight_format, dtype)
        check_accuracy(call.replace(bias=None, activation_format=activation_format))


@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
@pytest.mark.parametrize("sizes", [(0, 8, 32), (3, 0, 32), (3, 8, 0), (70, 8, 0)], ids=str)
def test_empty_axes_are_supported(check_accuracy, sizes, weight_format):
    check_accuracy(make_linear_call(*sizes, weight_format))
    check_accuracy(make_linear_call(*sizes, weight_format, activation_format="int8"))


@pytest.mark.parametrize("weight_format", ["float", "mxfp4"])
@pytest.mark.parametrize("batch_shape", [(), (1, 1), (2, 3), (2, 1, 3), (2, 0, 3), (2, 1, 2, 1, 3)], ids=str)
def test_x_may_have_any_rank(check_accuracy, batch_shape, weight_format):
    call = make_linear_call(1, 40, 64, weight_format)
    check_accuracy(call.replace(x=randn(*batch_shape, 64)))
    check_accuracy(call.replace(x=randn(64, *batch_shape[::-1]).permute(*range(len(batch_shape), -1, -1))))


@each_algorithm
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
def test_fp32_output_and_bias_with_16_bit_inputs(check_accuracy, weight_format, dtype, row_count):
    call = make_linear_call(row_count, 150, 160, weight_format, dtype).replace(bias=randn(150))
    check_accuracy(call)
    check_accuracy(call.replace(out_dtype=torch.float32))


@each_algorithm
@pytest.mark.parametrize("is_weighted", [True, False], ids=["weighted", "zero weights"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
def test_outlier_channels_keep_the_accuracy(check_accuracy, weight_format, dtype, is_weighted, row_count):
    x, values, outliers = randn(row_count, 288), make_weight_values(200, 288), [3, 140]
    x[:, outliers] *= 3000
    values[:, outliers] *= is_weighted
    check_accuracy(
        Call("linear", x=x.to(dtype), weight=convert_weight(values, weight_format, dtype)), gradients=False
    )


@each_algorithm
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", ["float", "mxfp4", "fp8 1x32 e8m0"])
def test_identity_weight_keeps_the_accuracy(check_accuracy, weight_format, dtype, row_count):
    x = (randn(row_count, 256) * randn(256).exp()).to(dtype)
    check_accuracy(Call("linear", x=x, weight=convert_weight(torch.eye(256), weight_format, dtype)))


@each_algorithm
@each_activation_format
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("weight_format", ["mxfp4", "fp8 1x32 e8m0", "int8 1x32"])
def test_scales_may_vary_widely_within_a_row(
    check_accuracy, weight_format, dtype, activation_format, row_count
):
    """The activations have the inverse scales, so that every block contributes equally to the result."""
    gains = torch.tensor([1, 2**-40, 2**30, 0, 2**-9, 2**50]).repeat_interleave(32)
    x = (randn(row_count, 192) / gains).nan_to_num(posinf=1, neginf=-1).to(dtype)
    weight = convert_weight(randn(200, 192) * gains, weight_format)
    check_accuracy(Call("linear", x=x, weight=weight, activation_format=activation_format), gradients=False)


@each_algorithm
@each_activation_format
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("scale_byte", "magnitude"), [(0, 2.0**100), (1, 2.0**100), (254, 2.0**-100)])
@pytest.mark.parametrize("format", ["mxfp4", "fp8"])
def test_extreme_e8m0_scales(
    check_accuracy, format, scale_byte, magnitude, dtype, activation_format, row_count
):
    """The elements are below 2 in magnitude, so that each weight is finite in fp32."""
    if format == "mxfp4":
        data = torch.randint(256, (200, 32), dtype=torch.uint8) & 0xBB
    else:
        data = (torch.randint(-3, 4, (200, 64)) / 2).to(torch.float8_e4m3fn)
    scales = torch.full((200, 2), scale_byte, dtype=torch.uint8).view(E8M0)
    weight, x = QuantizedTensor(data, scales, format, (1, 32)), (randn(row_count, 64) * magnitude).to(dtype)
    check_accuracy(Call("linear", x=x, weight=weight, activation_format=activation_format), gradients=False)


@pytest.mark.parametrize("row_count", [1, 5, 256])
@pytest.mark.parametrize(
    ("format", "data_dtype"), [("mxfp4", torch.uint8), ("fp8", torch.float8_e4m3fn), ("int8", torch.int8)]
)
@each_activation_format
def test_every_code_is_decoded(check_accuracy, format, data_dtype, activation_format, row_count):
    """Row `i` of the weight has only the byte `i`, so that a NaN code reaches one output."""
    data = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 64).view(data_dtype)
    scales = torch.full((256, 4), 127, dtype=torch.uint8) if format == "mxfp4" else torch.ones(256, 1)
    weight = QuantizedTensor(data, scales, format)
    x = torch.rand(row_count, weight.shape[1])
    check_accuracy(Call("linear", x=x, weight=weight, activation_format=activation_format), gradients=False)


@each_algorithm
@each_activation_format
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
def test_nan_scale_reaches_only_the_outputs_of_its_block(
    check_accuracy, weight_format, dtype, activation_format, row_count
):
    values = make_weight_values(300, 160)
    values[299, 150], values[7], values[:, 32:64] = math.nan, 0, 0
    call = Call("linear", x=randn(row_count, 160, dtype=dtype), weight=convert_weight(values, weight_format))
    check_accuracy(call.replace(activation_format=activation_format), gradients=False)


@each_activation_format
@pytest.mark.parametrize("row_count", [3, 9, 65])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("weight_format", MAIN_FORMATS)
def test_nan_in_one_token_reaches_no_other(
    check_accuracy, weight_format, dtype, row_count, activation_format
):
    call = make_linear_call(row_count, 150, 160, weight_format, dtype, activation_format=activation_format)
    call["x"][1, 159], call["x"][2] = math.nan, 0
    check_accuracy(call, gradients=False)


def test_int8_activations_are_rounded_in_blocks_of_32(library):
    x = torch.zeros(1, 40)
    x[0, [0, 1, 2, 32, 33]] = torch.tensor([127, 2.5, 3.5, 254, 3.0])
    expected = torch.zeros(1, 40, dtype=torch.float64)
    expected[0, [0, 1, 2, 32, 33]] = torch.tensor([127, 2, 4, 254, 4.0]).double()
    weight = QuantizedTensor(torch.eye(40, dtype=torch.int8), torch.ones(40, 1), "int8")
    assert_output_accurate(library.linear(x, weight, activation_format="int8"), expected)


def test_gradients_pass_straight_through_int8_activations(library):
    call = make_linear_call(9, 40, 64, "float")
    actual = call.replace(activation_format="int8").evaluate(library.linear).gradients
    for label, expected in call.evaluate(library.linear).gradients.items():
        assert_same_bits(actual[label], expected, label)


def test_reference_agrees_with_pytorch():
    call = make_linear_call(9, 40, 64, "mxfp4").to(torch.float64)
    dequantized = reference.dequantize_tensor(call["weight"], torch.float64)
    expected = torch.nn.functional.linear(call["x"], dequantized, call["bias"])
    torch.testing.assert_close(reference.linear(**call.arguments), expected)


def test_quantized_weight_is_frozen_and_retains_no_activation():
    call = make_linear_call(9, 40, 64, "fp8 per row").with_requires_grad(["x", "weight", "weight.scales"])
    saved_shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_shapes.append(x.shape) or x, lambda x: x):
        out = treadle.linear(**call.arguments)
    out.sum().backward()
    assert saved_shapes == [(40, 64), (40, 1)]
    assert [label for label, x in call.tensors.items() if x.grad is not None] == ["x"]


@pytest.mark.parametrize("weight_format", ["float", "column-major float"])
def test_weight_gradient_has_the_layout_of_the_weight(weight_format):
    call = make_linear_call(9, 40, 64, weight_format)
    assert call.evaluate().gradients["weight"].stride() == call["weight"].stride()
