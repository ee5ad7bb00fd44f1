"""`quantize_tensor` and `dequantize_tensor`: every code, rounding, scale selection and block shapes."""

import math

import pytest
import torch

import backend
import treadle
from operators.harness import Call, randn
from operators.weights import E8M0, QUANTIZED_FORMATS
from support import DTYPES, assert_output_accurate, assert_same_bits
from treadle import QuantizedTensor, reference

E2M1_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
ALL_BYTES = torch.arange(256, dtype=torch.uint8)
FP8 = torch.float8_e4m3fn


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def add_neighbors(values):
    """Returns `values`, and the adjacent floats of each."""
    return torch.cat([values, values.nextafter(values + 1), values.nextafter(values - 1)])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_every_mxfp4_byte_decodes_low_nibble_first(library, dtype):
    x = QuantizedTensor(ALL_BYTES, torch.full((16,), 128, dtype=torch.uint8), "mxfp4")
    expected = [2 * E2M1_VALUES[code] for byte in range(256) for code in (byte % 16, byte // 16)]
    assert library.dequantize_tensor(x, dtype).tolist() == expected


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(("format", "data_dtype"), [("fp8", FP8), ("int8", torch.int8)])
def test_every_8_bit_code_decodes_as_pytorch_casts_it(library, format, data_dtype, dtype):
    data = ALL_BYTES.view(data_dtype)
    actual = library.dequantize_tensor(QuantizedTensor(data, torch.tensor([0.5]), format), dtype)
    assert_same_values(actual, data.to(dtype) / 2)


@pytest.mark.parametrize(
    ("format", "ones", "scale_dtype"),
    [
        ("mxfp4", torch.full((256, 16), 0x22, dtype=torch.uint8), torch.uint8),
        ("mxfp4", torch.full((256, 16), 0x22, dtype=torch.uint8), E8M0),
        ("fp8", torch.ones(256, 32, dtype=FP8), E8M0),
        ("int8", torch.ones(256, 32, dtype=torch.int8), E8M0),
    ],
)
def test_every_e8m0_scale_is_a_power_of_two_or_nan(library, format, ones, scale_dtype):
    x = QuantizedTensor(ones, ALL_BYTES.view(scale_dtype)[:, None], format)
    expected = torch.tensor([*(2.0 ** (byte - 127) for byte in range(255)), math.nan])
    assert_same_values(library.dequantize_tensor(x), expected[:, None].expand(-1, 32))


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_special_fp32_scales_multiply_as_floats_do(library, format):
    scales = torch.tensor([0, -2, 1e-42, 3e38, math.inf, math.nan])[:, None]
    data = torch.tensor([0, 1, -2, 112]).repeat(6, 8).to(FP8 if format == "fp8" else torch.int8)
    assert_same_values(
        library.dequantize_tensor(QuantizedTensor(data, scales, format)), data.float() * scales
    )


def test_mxfp4_rounds_ties_to_even_and_saturates(library):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7])
    x = torch.cat([add_neighbors(ties), -ties])
    to_even = [0, 1, 1, 2, 2, 4, 4, 6]
    expected = [*to_even, *E2M1_VALUES[1:8], 6, *E2M1_VALUES[:8], *(-value for value in to_even)]
    quantized = library.quantize_tensor(x, "mxfp4")
    assert quantized.scales.tolist() == [127]
    assert reference.dequantize_tensor(quantized).tolist() == expected


def test_fp8_rounds_every_value_and_midpoint_as_pytorch_casts_it(library):
    values = ALL_BYTES[:127].view(FP8).float()
    magnitudes = torch.cat([values, add_neighbors((values[1:] + values[:-1]) / 2)])
    x = torch.cat([magnitudes, -magnitudes])
    quantized = library.quantize_tensor(x, "fp8")
    assert quantized.scales.tolist() == [1]
    assert_same_bits(quantized.data, x.to(FP8))


def test_int8_rounds_ties_to_even(library):
    x = torch.cat([torch.arange(-127.0, 128), add_neighbors(torch.arange(-126.5, 127))])
    quantized = library.quantize_tensor(x, "int8")
    assert quantized.scales.tolist() == [1]
    assert quantized.data.tolist() == [round(value) for value in x.tolist()]


def test_mxfp4_scale_follows_the_exponent_of_the_largest_magnitude(library):
    scale_bytes = {0: 0, 1e-42: 0, 2**-125: 0, 2**-124: 1, 3.999: 126, 4: 127, -7.999: 127, 3e38: 252}
    scale_bytes |= {math.inf: 255, -math.inf: 255, math.nan: 255}
    x = torch.zeros(len(scale_bytes), 32)
    x[:, 19] = torch.tensor(list(scale_bytes))
    assert library.quantize_tensor(x.flatten(), "mxfp4").scales.tolist() == list(scale_bytes.values())


@pytest.mark.parametrize(("format", "max_element"), [("fp8", 448), ("int8", 127)])
def test_8_bit_scale_maps_the_largest_magnitude_to_the_largest_element(library, format, max_element):
    x = torch.zeros(7, 5)
    x[:, 3] = torch.tensor([0, 1e-42, 1, -3, 4, math.inf, math.nan]) * max_element
    expected = torch.tensor([0, torch.finfo().tiny, 1, 3, 4, math.nan, math.nan])
    assert_same_values(library.quantize_tensor(x, format).scales.flatten(), expected)
    rounded_up = library.quantize_tensor(x, format, scale_dtype=E8M0).scales
    assert rounded_up.view(torch.uint8).flatten().tolist() == [0, 1, 127, 129, 129, 255, 255]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
def test_nonfinite_element_makes_only_its_block_nan(library, weight_format, value):
    x = torch.zeros(130, 160)
    x[129, 150] = value
    quantized = library.quantize_tensor(x, **QUANTIZED_FORMATS[weight_format])
    rows, columns = quantized.block_shape or (1, 32 if weight_format == "mxfp4" else 160)
    x[129 // rows * rows :, 150 // columns * columns :] = math.nan
    assert_same_values(library.dequantize_tensor(quantized), x)


def assert_conversions_match_reference(x, **options):
    call = Call("quantize_tensor", x=x, **options)
    expected = call.evaluate(reference.quantize_tensor)
    quantized = reference.quantize_tensor(x, **options)
    exact = reference.dequantize_tensor(quantized, torch.float64)
    for isa in backend.iterate_isas():
        call.evaluate().assert_same_bits(expected, isa)
        assert_output_accurate(treadle.dequantize_tensor(quantized, x.dtype), exact, isa)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
def test_conversions_match_the_reference_over_the_range_of_the_dtype(weight_format, dtype):
    max_exponent = 12 if dtype == torch.float16 else 124
    exponents = torch.randint(-max_exponent - 16, max_exponent, (2, 131, 9, 1))
    x = torch.ldexp(randn(2, 131, 9, 32).double(), exponents.double()).flatten(2).to(dtype)
    x[0, 7], x[1, :, 32:64] = 0, 0
    assert_conversions_match_reference(x, **QUANTIZED_FORMATS[weight_format])


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize(
    "block_shape", [None, (1, 1), (3, 7), (16, 48), (2**62, 1), (2**63 - 1,) * 2], ids=str
)
@pytest.mark.parametrize(
    "shape", [(1,), (77,), (33, 101), (2, 3, 17, 50), (0, 9), (9, 0), (0, 2, 5)], ids=str
)
def test_partial_blocks_at_any_rank(shape, block_shape, format):
    assert_conversions_match_reference(randn(*shape), format=format, block_shape=block_shape)


@pytest.mark.parametrize("shape", [(32,), (2, 3, 5, 96), (0, 32), (3, 0)], ids=str)
def test_mxfp4_at_any_rank(shape):
    assert_conversions_match_reference(randn(*shape), format="mxfp4", block_shape=(1, 32), scale_dtype=E8M0)


@pytest.mark.parametrize(
    ("weight_format", "max_error"), [("mxfp4", 0.13), ("fp8 128x128", 0.03), ("int8 1x32", 0.006)]
)
def test_round_trip_error_is_that_of_the_element_precision(library, weight_format, max_error):
    x = randn(64, 256)
    restored = library.dequantize_tensor(library.quantize_tensor(x, **QUANTIZED_FORMATS[weight_format]))
    assert (restored - x).norm() < max_error * x.norm()


def test_conversions_record_no_gradient():
    quantized = treadle.quantize_tensor(randn(2, 32).requires_grad_(), "fp8")
    assert not (quantized.data.requires_grad or quantized.scales.requires_grad)
    quantized.scales.requires_grad_()
    assert not treadle.dequantize_tensor(quantized).requires_grad
