"""`treadle.scaled_dot_product_attention` against PyTorch's implementation in fp64."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

from compat.assertions import assert_matches_reference, assert_rejects
from support import DTYPES
from treadle import scaled_dot_product_attention as sdpa


def make_random_inputs(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def assert_matches_pytorch(inputs, **options):
    fallback_error = AssertionError("the call fell back to PyTorch")
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=fallback_error):
        assert_matches_reference(
            functools.partial(sdpa, **options), functools.partial(pytorch_sdpa, **options), inputs
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("query_count", "key_count"), [(70, 70), (1, 128), (5, 150), (150, 5)])
def test_causal_mask_aligns_top_left_at_any_lengths(query_count, key_count, is_causal, dtype):
    inputs = make_random_inputs(
        (2, 4, query_count, 32), (2, 2, key_count, 32), (2, 2, key_count, 24), dtype=dtype
    )
    assert_matches_pytorch(inputs, is_causal=is_causal, enable_gqa=True)


def test_causal_single_query_attends_only_to_the_first_key():
    query, key, value = make_random_inputs((1, 2, 1, 8), (1, 2, 9, 8), (1, 2, 9, 8))
    torch.testing.assert_close(sdpa(query, key, value, is_causal=True), value[:, :, :1])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("query_shape", "key_shape", "value_shape", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), False),
        ((2, 1, 3, 2), (1, 2, 3, 2), (3, 1), False),
        ((2, 4), (2, 1), (2, 1), False),
        ((2, 1), (2, 4), (2, 4), False),
        ((2, 4), (1, 4), (1, 4), False),
        ((1, 4), (1, 4), (2, 4), False),
        ((2, 4), (2, 1), (2, 4), False),
        ((2, 4), (), (), False),
        ((), (2, 4), (4,), False),
        ((6,), (2,), (2,), True),
        ((2, 12), (2, 2), (2, 3), True),
        ((3, 2, 6), (2, 3), (1, 1), True),
    ],
    ids=str,
)
def test_leading_axes_broadcast(query_shape, key_shape, value_shape, enable_gqa, is_causal):
    inputs = make_random_inputs((*query_shape, 5, 8), (*key_shape, 7, 8), (*value_shape, 7, 6))
    assert_matches_pytorch(inputs, is_causal=is_causal, enable_gqa=enable_gqa, scale=0.4)


@pytest.mark.parametrize(
    ("batch_shape", "mask_shape"),
    [
        ((2, 3), (5, 7)),
        ((2, 3), (3, 5, 7)),
        ((2, 3), (2, 1, 1, 7)),
        ((2, 3), (2, 3, 5, 1)),
        ((), (7,)),
        ((), ()),
        ((3,), (3, 1, 7)),
        ((2, 4, 3), (2, 1, 1, 5, 7)),
        ((2, 4, 3), (4, 3, 5, 7)),
    ],
    ids=str,
)
def test_masks_broadcast_and_float_ones_get_gradients(batch_shape, mask_shape):
    inputs = make_random_inputs((*batch_shape, 5, 8), (*batch_shape, 7, 8), (*batch_shape, 7, 8))
    assert_matches_pytorch(inputs, attn_mask=torch.rand(mask_shape) < 0.7)
    if mask_shape[-1:] == (7,):  # A bias that is constant along a row has a zero gradient.
        assert_matches_pytorch([*inputs, torch.randn(mask_shape)])


@pytest.mark.parametrize(("query_count", "key_count"), [(6, 6), (4, 9), (9, 4)])
def test_attn_mask_and_is_causal_intersect(query_count, key_count):
    inputs = make_random_inputs((2, 2, query_count, 8), (2, 2, key_count, 8), (2, 2, key_count, 8))
    mask = torch.rand(2, 1, query_count, key_count) < 0.7
    assert_matches_reference(
        functools.partial(sdpa, attn_mask=mask, is_causal=True),
        functools.partial(pytorch_sdpa, attn_mask=mask.tril()),
        inputs,
    )


def test_fp32_mask_is_accepted_with_16_bit_inputs():
    inputs, mask = make_random_inputs(*[(1, 2, 20, 16)] * 3, dtype=torch.bfloat16), torch.randn(20, 20)
    assert_matches_reference(
        lambda *qkv: sdpa(*qkv, mask), lambda *qkv: pytorch_sdpa(*qkv, mask.to(qkv[0])), inputs
    )


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_nonpositive_scales_match_pytorch(scale):
    inputs = make_random_inputs(*[(1, 2, 6, 8)] * 3)
    assert_matches_reference(
        functools.partial(sdpa, is_causal=True, scale=scale),
        functools.partial(pytorch_sdpa, attn_mask=torch.ones(6, 6).tril().bool(), scale=scale),
        inputs,
    )


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=str)
def test_output_strides_match_pytorch(order):
    query = torch.empty_permuted((2, 3, 5, 8), order).normal_()
    assert sdpa(query, query, query).stride() == pytorch_sdpa(query, query, query).stride()


def test_dropout_follows_the_seed_and_keeps_the_mean():
    query, value = torch.zeros(1, 4, 200, 8), torch.ones(1, 4, 200, 8)
    outs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(sdpa(query, query, value, dropout_p=0.5))
    assert torch.equal(outs[0], outs[1])
    assert not torch.equal(outs[0], outs[2])
    assert outs[0].mean().item() == pytest.approx(1, abs=0.02)
    assert not sdpa(query, query, value, dropout_p=1.0).any()


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32, torch.float16], ids=str)
def test_autocast_casts_as_pytorch_does(mask_dtype):
    query, key, value, mask = make_random_inputs(*[(1, 2, 9, 9)] * 4)
    mask = mask > -1 if mask_dtype == torch.bool else mask.to(mask_dtype)
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(query, key.half(), value.bfloat16(), mask)
    cast = [x.bfloat16() if x.is_floating_point() else x for x in (query, key.half(), value, mask)]
    assert torch.equal(out, sdpa(*cast))


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([(1, 2, 4, 8)] * 3, torch.float64),
        ([(1, 1, 3, 1030)] * 3, torch.float32),
        ([(1, 2, 3, 0), (1, 2, 4, 0), (1, 2, 4, 8)], torch.float32),
        ([(1, 2, 3, 8), (1, 2, 0, 8), (1, 2, 0, 8)], torch.float32),
        ([(0, 2, 3, 8)] * 3, torch.float32),
    ],
    ids=["fp64", "large head_dim", "no channels", "no keys", "no batch"],
)
def test_unsupported_inputs_fall_back_to_pytorch(shapes, dtype):
    inputs = make_random_inputs(*shapes, dtype=dtype)
    assert torch.equal(sdpa(*inputs), pytorch_sdpa(*inputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_other_devices_and_tensor_subclasses_fall_back_to_pytorch():
    query, key, value = make_random_inputs((1, 2, 3, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    mask = causal_lower_right(3, 7)
    assert torch.equal(sdpa(query, key, value, mask), pytorch_sdpa(query, key, value, mask))
    assert sdpa(query.to("meta"), key.to("meta"), value.to("meta")).is_meta

    tokens = torch.randn(8, 2, 8)
    jagged = torch.nested.nested_tensor_from_jagged(tokens, torch.tensor([0, 3, 8])).transpose(1, 2)
    assert torch.equal(sdpa(jagged, jagged, jagged).values(), pytorch_sdpa(jagged, jagged, jagged).values())


def test_nan_query_affects_only_its_row():
    query, key, value = make_random_inputs(*[(1, 1, 4, 8)] * 3)
    query[0, 0, 2] = math.nan
    assert sdpa(query, key, value).isnan().all(-1).flatten().tolist() == [False, False, True, False]


def test_compiles_into_one_graph():
    inputs = make_random_inputs((3, 2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    options = {"is_causal": True, "enable_gqa": True}
    compiled = torch.compile(functools.partial(sdpa, **options), fullgraph=True, backend="aot_eager")
    assert_matches_reference(compiled, functools.partial(pytorch_sdpa, **options), inputs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients_by_function_transforms():
    query, key, value = make_random_inputs(*[(3, 2, 5, 8)] * 3)
    grads = torch.vmap(torch.func.grad(lambda *qkv: sdpa(*qkv).sum()))(query, key, value)
    query.requires_grad_()
    torch.testing.assert_close(grads, torch.autograd.grad(sdpa(query, key, value).sum(), query)[0])


@pytest.mark.parametrize(
    ("shapes", "options", "error_message"),
    [
        ([(1, 1, 2, 4), (1, 1, 3, 4), (1, 1, 8, 4)], {}, "value"),
        ([(1, 1, 2, 4), (1, 1, 3, 5), (1, 1, 3, 4)], {}, "key"),
        ([(1, 4, 2, 4), (1, 2, 3, 4), (1, 2, 3, 4)], {}, "enable_gqa"),
        ([(4, 2, 4), (3, 3, 4), (3, 3, 4)], {"enable_gqa": True}, "key has 3 heads"),
        ([(2, 4), (4,), (3, 4)], {}, "key must end in"),
        ([(1, 1, 2, 4)] * 3, {"attn_mask": torch.zeros(2, 3)}, "attn_mask"),
        ([(2, 4)] * 3, {"attn_mask": torch.zeros(3, 2, 2)}, "attn_mask must broadcast"),
        ([(2, 4)] * 3, {"attn_mask": torch.zeros(2, 2, dtype=torch.int64)}, "attn_mask must be bool"),
        ([(2, 4)] * 3, {"dropout_p": -0.1}, "dropout_p"),
    ],
)
def test_invalid_argument_raises_runtime_error_with_pytorch_names(shapes, options, error_message):
    with assert_rejects(sdpa, error_message):
        sdpa(*make_random_inputs(*shapes), **options)
