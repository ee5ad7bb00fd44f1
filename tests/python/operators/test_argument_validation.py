"""Invalid arguments are rejected before any write, by an error that names the operator and the argument."""

import math
import re

import pytest
import torch

import treadle
from operators.catalog import CATALOG, make_example
from operators.harness import Call, make_int32, randn
from support import assert_same_bits


def assert_rejected(call, name_pattern):
    """Expects an error that names an argument matching `name_pattern`, and no change to any tensor."""
    originals = {label: x.clone() for label, x in call.tensors.items() if not x.is_meta}
    operator = call.name.removeprefix("nsa.")
    with pytest.raises((ValueError, TypeError), match=rf"^(nsa\.)?{operator}: .*\b({name_pattern})\b"):
        call.get_function()(**call.arguments)
    for label, original in originals.items():
        assert_same_bits(call.tensors[label], original, label)


def set_element(index, value):
    def transform(x):
        x = x.clone() if abs(value) < 2**31 else x.long()
        x[index] = value
        return x

    transform.__name__ = f"{index}={value}"
    return transform


def shorten_axis(axis):
    def transform(x):
        return x.narrow(axis, 0, x.shape[axis] - 1)

    transform.__name__ = f"short axis {axis}"
    return transform


def add_axis(x):
    return torch.stack([x, x])


def make_self_overlapping(x):
    return x[:, :1].expand_as(x)


TO_FLOAT = torch.Tensor.float
TO_INT = torch.Tensor.int
TO_HALF = torch.Tensor.half
TO_DOUBLE = torch.Tensor.double

# Per catalog entry: (argument, replacement value or function of the valid value, [other argument names that
# the error may report, since a mismatch has two sides]).
INVALID_ARGUMENTS = {
    "attention": [
        ("q", add_axis), ("q", shorten_axis(0), "k"), ("q", shorten_axis(2), "k|sinks"),
        ("q", shorten_axis(3), "k"), ("q", TO_INT), ("q", TO_DOUBLE), ("k", TO_HALF), ("v", TO_HALF),
        ("k", shorten_axis(1), "v"), ("v", shorten_axis(0)), ("v", shorten_axis(2)),
        ("sinks", shorten_axis(0)), ("sinks", TO_INT), ("sinks", add_axis), ("window", (-1, 0)),
        ("window", (None, -1)), ("softcap", -1.0), ("softcap", math.nan), ("dropout_p", -0.1),
        ("dropout_p", 1.5), ("dropout_p", math.nan), ("seqused_k", make_int32([3, 76])),
        ("seqused_k", make_int32([-1, 3])), ("seqused_q", make_int32([71, 3])),
        ("seqused_q", make_int32([3])), ("cu_seqlens_q", make_int32([0, 1, 2]), "q"), ("scale", "a"),
        ("window", 128), ("window", (1, 2, 3)), ("sinks", [0.0] * 4), ("seqused_k", [3, 3]),
    ],
    "attention_masked": [
        ("bias", shorten_axis(1)), ("bias", shorten_axis(3)), ("bias", add_axis), ("bias", TO_INT),
        ("key_mask", shorten_axis(1)), ("key_mask", TO_FLOAT), ("key_range", shorten_axis(1)),
        ("key_range", shorten_axis(2)), ("key_range", TO_FLOAT), ("alibi_slopes", shorten_axis(0)),
        ("alibi_slopes", randn(3, 4)),
    ],
    "attention_packed": [
        ("cu_seqlens_q", set_element(0, 1)), ("cu_seqlens_q", set_element(2, 5)),
        ("cu_seqlens_q", set_element(3, 999)), ("cu_seqlens_k", set_element(1, -1)),
        ("cu_seqlens_k", set_element(3, 2**32 + 111)), ("cu_seqlens_k", TO_FLOAT),
        ("cu_seqlens_k", shorten_axis(0)), ("cu_seqlens_q", make_int32([])), ("cu_seqlens_q", None, "q"),
        ("cu_seqlens_k", None, "k"), ("seqused_q", set_element(1, 3)), ("seqused_k", set_element(0, 82)),
        ("bias", randn(1, 1)), ("key_mask", torch.ones(5, dtype=torch.bool)),
    ],
    "attention_paged": [
        ("block_table", set_element((0, 21), 44)), ("block_table", set_element((1, 0), -1)),
        ("block_table", set_element((1, 4), 2**32)), ("block_table", shorten_axis(1), "seqused_k"),
        ("block_table", shorten_axis(0)), ("block_table", TO_FLOAT), ("seqused_k", None),
        ("seqused_k", set_element(0, 353)), ("v", shorten_axis(0)), ("v", shorten_axis(1)),
    ],
    "merge_attention": [
        ("outs", [], "lses"), ("lses", lambda x: x[:2]), ("outs", lambda x: [*x[:2], x[2][:, 1:]]),
        ("outs", lambda x: [*x[:2], x[2].half()]), ("lses", lambda x: [lse.mT for lse in x]),
    ],
    "append_kv": [
        ("start", set_element(1, 10)), ("start", set_element(1, -1)), ("start", set_element(1, 2**63 - 1)),
        ("start", shorten_axis(0)), ("start", TO_FLOAT), ("k", TO_HALF), ("v", shorten_axis(1)),
        ("v", shorten_axis(3), "v_cache"), ("k", shorten_axis(2), "k_cache|v"), ("v_cache", shorten_axis(1)),
        ("v_cache", make_self_overlapping),
    ],
    "append_kv_paged": [
        ("block_table", set_element((1, 4), 10)), ("block_table", set_element((1, 4), -1)),
        ("start", set_element(1, 11)), ("cu_seqlens", set_element(2, 141)),
        ("cu_seqlens", set_element(2, 69)),
    ],
    "sparse_attention": [
        ("block_indices", set_element((1, 69, 1, 4), -2)), ("block_indices", TO_FLOAT),
        ("block_indices", shorten_axis(1)), ("block_indices", torch.zeros(2, 70, 3, 5, dtype=torch.int32)),
        ("block_size", 0), ("block_size", -8), ("v", shorten_axis(1)), ("sinks", shorten_axis(0)),
    ],
    "sparse_attention_paged": [("block_table", set_element(0, 44)), ("seqused_k", None)],
    "compress": [("weight", shorten_axis(0)), ("weight", shorten_axis(1)), ("x", add_axis), ("x", TO_INT)],
    "compress_packed": [
        ("cu_seqlens", set_element(3, 141)), ("cu_seqlens", set_element(2, 3)), ("cu_seqlens", None, "x"),
    ],
    "append_compressed": [
        ("seqlens", set_element(1, 71)), ("seqlens", set_element(1, 34), "start"),
        ("start", set_element(1, -1)), ("cache_cmp", lambda x: x[:, :15], "seqlens"),
        ("cache_cmp", shorten_axis(3), "cache"), ("cache_cmp", TO_HALF, "cache"),
        ("cache_cmp", make_self_overlapping), ("weight", shorten_axis(0)),
        ("block_table", make_int32([[0], [2]])), ("block_table_cmp", make_int32([[0], [2]])),
    ],
    "compressed_attention": [
        ("seqlens", set_element(0, 144), "k_cmp|max_seqlen"), ("seqlens", set_element(1, -1)),
        ("seqlens", shorten_axis(0)), ("k_cmp", shorten_axis(3)), ("v_cmp", shorten_axis(1)),
        ("v_cmp", TO_HALF), ("max_seqlen", 100),
    ],
    "compressed_attention_paged": [
        ("block_table", set_element((0, 9), 20)), ("seqlens", set_element(0, 900), "block_table"),
    ],
    "nsa_attention": [
        ("gates", shorten_axis(3)), ("gates", shorten_axis(2)), ("gates", TO_INT),
        ("seqlens", make_int32([70, 71])), ("compressed", lambda pair: [x[:, 1:] for x in pair]),
        ("local", lambda pair: [x[:, 1:] for x in pair]),
        ("selected", lambda pair: (pair[0], pair[1].half())),
    ],
    "nsa_attention_paged": [
        ("block_tables", lambda tables: tables[:2]), ("seqlens", None),
        ("block_tables", lambda tables: (*tables[:2], tables[2] + 999)),
    ],
    "bmm": [
        ("batch1", lambda x: x[0]), ("batch2", shorten_axis(0)), ("batch2", shorten_axis(1)),
        ("batch2", TO_HALF),
    ],
    "baddbmm_out": [
        ("input", shorten_axis(1)), ("input", lambda x: x.expand(2, 3, -1, -1)), ("input", TO_HALF),
        ("batch2", shorten_axis(1)), ("out", shorten_axis(2)), ("out", TO_HALF),
        ("out", make_self_overlapping), ("out_dtype", torch.int32, "out"),
    ],
    "rotary": [
        ("offset", 10), ("offset", -1), ("offset", 2**63 - 1), ("offset", set_element(1, 10)),
        ("offset", make_int32([1, 2, 3])), ("sin", shorten_axis(0)), ("sin", shorten_axis(1)),
        ("x", lambda x: x[..., :23], "cos"), ("x", TO_INT),
    ],
    "rotary_in_place": [
        ("positions", set_element((1, 69), 79)), ("positions", set_element((1, 69), -1)),
        ("positions", shorten_axis(1)), ("positions", TO_FLOAT), ("x", make_self_overlapping),
    ],
    "grouped_matmul": [
        ("sizes", set_element(1, 1)), ("sizes", set_element(0, 16)), ("sizes", make_int32([40, -10, 40])),
        ("sizes", TO_FLOAT), ("sizes", torch.tensor([2**63 - 1, 2**63 - 1, 72])),
        ("sizes", make_int32([30, 40]), "weight"), ("sizes", None), ("ends", make_int32([17, 17, 70])),
        ("weight", shorten_axis(1)), ("weight", TO_HALF), ("bias", shorten_axis(0)),
        ("bias", shorten_axis(1)), ("x", add_axis),
    ],
    "grouped_bias_add": [
        ("ends", set_element(1, 16)), ("ends", set_element(0, -1)), ("ends", set_element(2, 69)),
        ("ends", set_element(2, 71)), ("ends", None), ("bias", shorten_axis(0), "ends"),
        ("bias", shorten_axis(1)),
    ],
    "grouped_bias_add_grad": [
        ("sizes", set_element(1, 1)), ("sizes", make_int32([80, -10])), ("sizes", make_int32([])),
        ("sizes", None, "grad"), ("grad", add_axis), ("grad", TO_INT), ("out_dtype", torch.int32),
    ],
    "quantize_tensor": [
        ("x", TO_INT), ("x", TO_DOUBLE), ("x", lambda x: x[None, None]), ("x", torch.ones(())), ("x", [1.0]),
        ("format", "int4"), ("format", "mxfp4", "width"), ("block_shape", (0, 32)), ("block_shape", 32),
        ("block_shape", (1, 2, 3)), ("block_shape", (1, 32.0)), ("block_shape", (1, 2**63)),
        ("scale_dtype", torch.bfloat16), ("scale_dtype", torch.uint8),
    ],
    "dequantize_tensor": [("x", randn(2, 32)), ("dtype", torch.int32), ("dtype", "float32")],
    "linear": [
        ("x", shorten_axis(1), "weight"), ("x", TO_INT), ("x", TO_DOUBLE), ("x", torch.ones(())), ("x", None),
        ("weight", TO_HALF), ("weight", add_axis), ("weight", None), ("weight", lambda x: x.to(torch.int8)),
        ("bias", shorten_axis(0)), ("bias", add_axis), ("bias", TO_INT), ("bias", 1.0),
        ("activation_format", "fp8"), ("out_dtype", torch.float16),
    ],
    "linear_quantized": [("x", shorten_axis(2), "weight"), ("x", TO_INT), ("bias", shorten_axis(0))],
    "apply_moe": [
        ("x", add_axis), ("x", TO_INT), ("x", shorten_axis(0), "expert_indices"),
        ("x", shorten_axis(1), "gate_up_weight"), ("expert_indices", set_element((69, 1), 5)),
        ("expert_indices", set_element((0, 0), -2)), ("expert_indices", set_element((3, 1), 2**32)),
        ("expert_indices", TO_FLOAT), ("expert_indices", None), ("expert_weights", shorten_axis(1)),
        ("expert_weights", TO_INT), ("gate_up_weight", shorten_axis(1)), ("gate_up_weight", TO_HALF),
        ("gate_up_weight", lambda x: x[0]), ("down_weight", shorten_axis(0)), ("down_weight", lambda x: x.mT),
        ("down_weight", None), ("gate_up_bias", shorten_axis(1)), ("down_bias", shorten_axis(0)),
        ("activation", "relu"), ("limit", 0.0), ("limit", math.nan), ("limit", "7"), ("limit", True),
        ("alpha", math.inf), ("interleaved", 1), ("activation_format", "mxfp4"),
    ],
    "apply_moe_quantized": [("x", lambda x: x[:, :64], "gate_up_weight"), ("down_bias", shorten_axis(1))],
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "argument", "replacement", "name_pattern"),
    [
        (name, argument, transform, "|".join([argument, *other_names]))
        for name, cases in INVALID_ARGUMENTS.items()
        for argument, transform, *other_names in cases
    ],
)
def test_invalid_argument_is_rejected(name, argument, replacement, name_pattern):
    call = make_example(name)
    assert_rejected(
        call.replace(**{argument: replacement(call[argument]) if callable(replacement) else replacement}),
        name_pattern,
    )


@pytest.mark.parametrize("name", [name for name in CATALOG if len(make_example(name, n=8).tensors) > 1])
def test_tensor_on_another_device_is_rejected(name):
    call = make_example(name)
    for moved_label in list(call.tensors)[1:]:
        mixed = call.map(
            lambda label, x, moved_label=moved_label: x.to("meta") if label == moved_label else x
        )
        assert_rejected(mixed, r"\w*scales" if "." in moved_label else re.sub(r"\[\d]", "", moved_label))


def test_unequal_k_and_v_lengths_are_rejected():
    assert_rejected(Call("attention", q=randn(1, 1, 1, 4), k=randn(1, 3, 1, 4), v=randn(1, 8, 1, 4)), "k|v")


@pytest.mark.parametrize(("dim", "value_dim"), [(0, 8), (1025, 8), (8, 0), (8, 1025)])
def test_head_dimension_out_of_range_is_rejected(dim, value_dim):
    q, k, v = randn(1, 2, 1, dim), randn(1, 2, 1, dim), randn(1, 2, 1, value_dim)
    assert_rejected(Call("attention", q=q, k=k, v=v), "v" if dim == 8 else "q|k")


@pytest.mark.parametrize("operand", ["batch1", "batch2"])
def test_out_overlapping_an_operand_is_rejected(operand):
    call = Call("bmm", batch1=randn(2, 8, 8), batch2=randn(2, 8, 8))
    assert_rejected(call.replace(out=call[operand]), "out")
    assert_rejected(Call("baddbmm", input=randn(8), **call.arguments, out=call[operand].mT), "out")


def test_out_partially_overlapping_input_is_rejected():
    buffer = randn(3, 8, 8)
    call = Call("baddbmm", input=buffer[:2], batch1=randn(2, 8, 8), batch2=randn(2, 8, 8))
    assert_rejected(call.replace(out=buffer[1:]), "out")
    assert_rejected(call.replace(out=buffer[:2].mT), "out")
    assert_rejected(call.replace(input=buffer[0], out=buffer[:2]), "out")


def test_overlapping_caches_are_rejected():
    call = make_example("append_kv")
    assert_rejected(call.replace(k=call["k_cache"][:, :70]), "k_cache")
    assert_rejected(call.replace(v_cache=call["k_cache"][..., :24]), "k_cache|v_cache")
    call = make_example("append_compressed")
    assert_rejected(call.replace(cache_cmp=call["cache"][:, :17]), "cache_cmp")


@pytest.mark.parametrize(
    "fields",
    [{"compress_block": 40}, {"select_block": 72}, {"compress_stride": 0}, {"compress_block": 0},
     {"select_block": -64}, {"select_count": 2}, {"first_blocks": 15}, {"first_blocks": -1},
     {"local_blocks": -1}, {"window": 0}, {"alignment": "paper"}],
    ids=str,
)  # fmt: skip
def test_invalid_nsa_config_is_rejected(fields):
    with pytest.raises(ValueError, match=rf"Config: .*\b{next(iter(fields))}\b"):
        treadle.nsa.Config(**fields)


@pytest.mark.parametrize(("argument", "value"), [("length", -1), ("dim", 7), ("dim", -2), ("base", 0.0)])
def test_invalid_rotary_table_argument_is_rejected(argument, value):
    assert_rejected(Call("rotary_tables", **{"length": 4, "dim": 8, argument: value}), argument)


def test_negative_head_count_is_rejected():
    assert_rejected(Call("alibi_slopes", heads=-1), "heads")
