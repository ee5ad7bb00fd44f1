"""Rotary embeddings and ALiBi slopes."""

import math

import pytest
import torch

import treadle
from operators.harness import Call, make_int32, randn
from support import DTYPES, assert_same_bits
from treadle import reference

POSITION_CASES = {
    "from zero": lambda: ((2, 37), {}),
    "one offset": lambda: ((2, 37), {"offset": 263}),
    "per-sequence offsets": lambda: ((3, 5), {"offset": make_int32([295, 0, 17])}),
    "positions": lambda: ((2, 37), {"positions": torch.randint(300, (2, 37))}),
    "packed": lambda: ((60,), {"cu_seqlens": make_int32([0, 20, 20, 53])}),
    "packed with offsets": lambda: (
        (60,),
        {"cu_seqlens": make_int32([0, 20, 20, 60]), "offset": make_int32([7, 0, 260])},
    ),
    "packed with positions": lambda: (
        (60,),
        {"cu_seqlens": make_int32([0, 60]), "positions": torch.randint(300, (60,))},
    ),
}


def make_rotary_call(token_shape, dim=64, rotary_dim=64, dtype=torch.float32, **options):
    cos, sin = reference.rotary_tables(300, rotary_dim)
    return Call("rotary", x=randn(*token_shape, 3, dim, dtype=dtype), cos=cos, sin=sin, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
class TestRotary:
    @pytest.mark.parametrize("position_case", POSITION_CASES)
    def test_accuracy_across_position_arguments(self, check_accuracy, position_case, interleaved, dtype):
        token_shape, options = POSITION_CASES[position_case]()
        check_accuracy(make_rotary_call(token_shape, dtype=dtype, interleaved=interleaved, **options))

    @pytest.mark.parametrize(
        ("dim", "rotary_dim"), [(2, 2), (7, 6), (72, 72), (128, 64), (80, 34), (1024, 1024)]
    )
    def test_accuracy_across_head_and_rotary_dims(self, check_accuracy, dim, rotary_dim, interleaved, dtype):
        call = make_rotary_call((2, 37), dim, rotary_dim, dtype, interleaved=interleaved, offset=3)
        check_accuracy(call)
        check_accuracy(call.replace(inplace=True))
        assert_same_bits(call.run()[0][..., rotary_dim:], call["x"][..., rotary_dim:])

    @pytest.mark.usefixtures("isa")
    def test_in_place_on_a_slice_of_a_fused_projection(self, interleaved, dtype):
        qkv, tables = randn(2, 9, 3, 4, 40, dtype=dtype), treadle.rotary_tables(9, 36)
        expected, keys = qkv.clone(), qkv[:, :, 1]
        expected[:, :, 1] = treadle.rotary(keys, *tables, interleaved=interleaved)
        assert treadle.rotary(keys, *tables, interleaved=interleaved, inplace=True) is keys
        assert_same_bits(qkv, expected)


def test_in_place_is_differentiable():
    def rotate_in_place(x, **arguments):
        hidden = x.clone()
        treadle.rotary(hidden, **arguments, inplace=True)
        return hidden

    call = make_rotary_call((2, 9), offset=5)
    call.evaluate(rotate_in_place).assert_same_bits(call.evaluate())


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, -4, 1, 2, 5]), (True, [-2, 1, -4, 3, 5])])
def test_rotation_by_90_degrees(library, interleaved, expected):
    x = torch.arange(1.0, 6).view(1, 1, 1, 5)
    out = library.rotary(x, torch.zeros(1, 2), torch.ones(1, 2), interleaved=interleaved)
    assert out.flatten().tolist() == expected


def test_large_adjacent_positions_differ_in_bf16(library):
    x = torch.tensor([1, 0], dtype=torch.bfloat16).expand(1, 2, 1, 2)
    out = library.rotary(x, *library.rotary_tables(258, 2), offset=256)
    expected = [[math.cos(position), math.sin(position)] for position in (256, 257)]
    assert torch.equal(out.view(2, 2), torch.tensor(expected).bfloat16())


@pytest.mark.parametrize("base", [10_000.0, 1e6])
def test_tables_are_accurate_at_large_positions(base):
    cos, sin = treadle.rotary_tables(131_073, 12, base=base)
    assert (cos.shape, sin.shape, cos.dtype, sin.dtype) == ((131_073, 6),) * 2 + (torch.float32,) * 2
    for position in (0, 1, 4097, 131_071, 131_072):
        angles = [position * base ** (-2 * pair / 12) for pair in range(6)]
        assert cos[position].tolist() == pytest.approx(list(map(math.cos, angles)), abs=1e-7)
        assert sin[position].tolist() == pytest.approx(list(map(math.sin, angles)), abs=1e-7)


def test_tables_are_created_on_the_device_argument():
    assert all(table.is_meta for table in treadle.rotary_tables(4, 8, device="meta"))


def test_slopes_of_six_heads_match_known_values(library):
    assert library.alibi_slopes(6).tolist() == [2.0**exponent for exponent in (-2, -4, -6, -8, -1, -3)]


@pytest.mark.parametrize("heads", [1, 2, 3, 8, 12, 71, 112])
def test_slopes_match_the_reference(heads):
    torch.testing.assert_close(treadle.alibi_slopes(heads), reference.alibi_slopes(heads), rtol=2e-7, atol=0)
