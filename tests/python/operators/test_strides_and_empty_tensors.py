"""Every operator accepts any strides, int32 or int64 indices, and empty tensors."""

import math
import mmap

import pytest
import torch

from operators.catalog import CATALOG, DIFFERENTIABLE, make_example
from operators.harness import AccuracyChecker, Call, make_int32, randn
from operators.layouts import make_attention_call
from support import DTYPES, assert_same_bits


def make_garbage(x, *shape):
    if x.is_floating_point():
        return x.new_full(shape, math.nan)
    return x.new_full(shape, True if x.dtype == torch.bool else min(99_999, torch.iinfo(x.dtype).max))


def add_element_gaps(x):
    return make_garbage(x, *x.shape, 5)[..., 2].copy_(x)


def reverse_axis_order(x):
    order = tuple(reversed(range(x.ndim)))
    return x.permute(order).contiguous().permute(order)


def misalign_rows(x):
    return make_garbage(x, *x.shape[:-1], x.shape[-1] + 3)[..., 1:-2].copy_(x)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("restride", [add_element_gaps, reverse_axis_order, misalign_rows])
@pytest.mark.parametrize("name", CATALOG)
def test_accuracy_with_any_strides(check_accuracy, name, restride, dtype):
    check_accuracy(make_example(name, dtype).map(lambda _, x: restride(x)))


@pytest.mark.parametrize("name", CATALOG)
def test_accuracy_with_zero_strides(check_accuracy, name):
    call = make_example(name, n=24)
    input_labels = [
        label
        for label, x in call.tensors.items()
        if x.is_floating_point() and label not in call.written_labels
    ]
    for axis in range(4):
        # Broadcast every other tensor: if all were constant along `axis`, a wrong stride would go undetected.
        for parity in range(2):

            def broadcast(label, x, axis=axis, selected_labels=input_labels[parity::2]):
                return x.narrow(axis, 0, 1).expand_as(x) if label in selected_labels and axis < x.ndim else x

            check_accuracy(call.map(broadcast))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("restride", ["broadcast", add_element_gaps, reverse_axis_order])
def test_upstream_gradients_with_any_strides(name, restride):
    call = make_example(name)
    roots = call.run()[: 2 if call.has_lse else 1]
    if restride == "broadcast":  # as `out.sum().backward()` produces
        upstream = [torch.ones(()).expand_as(x) for x in roots]
    else:
        upstream = [restride(randn(*x.shape)) for x in roots]
    expected = call.evaluate(upstream=[x.contiguous() for x in upstream]).gradients
    torch.testing.assert_close(call.evaluate(upstream=upstream).gradients, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CATALOG)
def test_int64_indices_match_int32(name):
    call = make_example(name)
    int32_evaluation = call.evaluate()
    int64_evaluation = call.map(lambda _, x: x.long() if x.dtype == torch.int32 else x).evaluate()
    int64_evaluation.results = [
        x.to(like.dtype) for x, like in zip(int64_evaluation.results, int32_evaluation.results, strict=True)
    ]
    int64_evaluation.assert_same_bits(int32_evaluation)


@pytest.mark.parametrize("name", CATALOG)
def test_inputs_are_not_modified(name):
    call = make_example(name, torch.bfloat16)
    original_call = call.map(lambda _, x: x.clone())
    call.evaluate()
    for label, x in call.tensors.items():
        assert_same_bits(x, original_call.tensors[label], label)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", CATALOG)
def test_zero_tokens_are_supported(check_accuracy, name, dtype):
    check_accuracy(make_example(name, dtype, n=0))


@pytest.mark.parametrize(
    "name",
    ["attention", "attention_paged", "merge_attention", "append_kv", "sparse_attention", "compress",
     "append_compressed", "compressed_attention", "nsa_attention", "bmm", "baddbmm", "rotary",
     "grouped_bias_add_grad_3d"],
)  # fmt: skip
def test_zero_sequences_are_supported(check_accuracy, name):
    unbatched = {"sinks", "weight", "input", "cos", "sin"}
    check_accuracy(make_example(name).map(lambda label, x: x if label in unbatched else x[:0]))


@pytest.mark.parametrize("name", ["grouped_matmul", "grouped_bias_add", "grouped_bias_add_grad"])
def test_zero_groups_are_supported(check_accuracy, name):
    check_accuracy(make_example(name).map(lambda _, x: x[:0]))


def test_zero_keys_packed_sequences_and_columns_are_supported(check_accuracy):
    check_accuracy(make_attention_call([(5, 0)] * 2, sinks=randn(4)))
    tokens, empty_cu_seqlens = randn(4, 2, 8), make_int32([0])
    check_accuracy(
        Call(
            "attention",
            q=tokens,
            k=tokens,
            v=tokens,
            cu_seqlens_q=empty_cu_seqlens,
            cu_seqlens_k=empty_cu_seqlens,
            return_lse=True,
        )
    )
    check_accuracy(Call("bmm", batch1=randn(2, 3, 4), batch2=randn(2, 4, 0)))
    check_accuracy(Call("grouped_matmul", x=randn(3, 4), weight=randn(2, 4, 0), sizes=make_int32([1, 2])))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", CATALOG)
def test_offsets_beyond_32_bits_do_not_overflow(name, axis, tmp_path):
    def copy_to_sparse_file(label, x):
        """Returns a copy of `x` in a sparse file, with its last slice along `axis` past element 2**32."""
        if not x.is_floating_point() or x.ndim <= axis or x.shape[axis] < 2:
            return x
        strides = list(x.contiguous().stride())
        strides[axis] = 2**32 // (x.shape[axis] - 1) + x.numel()
        with (tmp_path / label).open("w+b") as file:
            file.truncate(strides[axis] * x.shape[axis] * x.element_size())
            storage = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=x.dtype)
        (tmp_path / label).unlink()
        return storage.as_strided(x.shape, strides).copy_(x)

    call = make_example(name, torch.bfloat16, n=24)
    AccuracyChecker(call).assert_accurate(call.map(copy_to_sparse_file).evaluate(), name)
