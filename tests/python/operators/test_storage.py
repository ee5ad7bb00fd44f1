"""Tensors whose storage was freed, and outputs that exceed the address space."""

import re

import pytest
import torch

import treadle
from operators.catalog import CATALOG, DIFFERENTIABLE, make_example
from operators.harness import make_int32
from treadle import cann, flash_attn

pytestmark = pytest.mark.cpu_only


def copy_with_offset(x):
    return x.new_empty(x.numel() + 4096)[4096:].view(x.shape).copy_(x)


def make_freed(x):
    """Returns a view like `x` whose storage has been resized to zero, as FSDP leaves a parameter."""
    view = copy_with_offset(x)
    view.untyped_storage().resize_(0)
    return view


def raises_no_data_error(function, *args, **kwargs):
    """Returns whether `function` raises the error for a tensor without data.

    `pytest.raises` is avoided because a failure report would print the arguments, and so read freed storage.
    """
    try:
        function(*args, **kwargs)
    except Exception as error:
        return isinstance(error, ValueError) and bool(re.search("has elements but no data", str(error)))
    return False


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CATALOG)
def test_freed_input_is_rejected(name, autocast):
    call = make_example(name, n=24)
    for freed_label in call.tensors:
        invalid_call = call.map(
            lambda label, x, freed_label=freed_label: make_freed(x) if label == freed_label else x
        )
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            is_rejected = raises_no_data_error(call.get_function(), **invalid_call.arguments)
        assert is_rejected, freed_label


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "rotary"])
def test_input_freed_before_the_backward_pass_is_rejected(name):
    call = make_example(name, n=24).map(lambda _, x: copy_with_offset(x)).with_requires_grad()
    loss = call.run()[0].sum()
    for x in call.tensors.values():
        x.untyped_storage().resize_(0)
    is_rejected = raises_no_data_error(loss.backward)
    assert is_rejected


def test_truncated_storage_of_a_large_tensor_is_rejected():
    grad = torch.ones(2, 1024, 1024)
    grad.untyped_storage().resize_(grad.nbytes - 1)
    is_rejected = raises_no_data_error(treadle.grouped_bias_add_grad, grad)
    assert is_rejected


def test_compatibility_layers_reject_freed_storage_before_they_copy():
    x, pool, table = torch.ones(2, 4, 2, 16), torch.ones(9, 2, 1, 4, 16), make_int32([[0], [1]])
    lengths, mask = make_int32([1, 1]), torch.ones(2, 4)
    calls = [
        lambda: treadle.scaled_dot_product_attention(x, make_freed(x), x),
        lambda: treadle.scaled_dot_product_attention(x[None], make_freed(x), x),
        lambda: cann.flash_attn(x, make_freed(pool), pool, table, seqused_kv=lengths, layout_kv="PA_NZ"),
        lambda: flash_attn.flash_attn_with_kvcache(
            x, x, x, x[:, :1], x[:, :1], None, None, make_freed(lengths)
        ),
        lambda: flash_attn.unpad_input(make_freed(x), mask),
        lambda: flash_attn.pad_input(make_freed(x), lengths, 2, 4),
    ]
    assert [raises_no_data_error(call) for call in calls] == [True] * len(calls)


HUGE_Q = torch.ones(1, 1, 1, 1024).expand(2**20, 2**20, 1, 1024)
HUGE_KV = HUGE_Q[:, :1]
HUGE_MATRIX = torch.ones(1, 1, 1).expand(1, 2**25, 1)
OVERSIZED_CALLS = {
    "attention": lambda: treadle.attention(HUGE_Q, HUGE_KV, HUGE_KV),
    "training": lambda: treadle.attention(HUGE_Q.detach().requires_grad_(), HUGE_KV, HUGE_KV),
    "autocast": torch.autocast("cpu", torch.bfloat16)(lambda: treadle.attention(HUGE_Q, HUGE_KV, HUGE_KV)),
    "rotary": lambda: treadle.rotary(HUGE_Q, *treadle.rotary_tables(1, 2)),
    "rotary_tables": lambda: treadle.rotary_tables(2**48, 8),
    "bmm": lambda: treadle.bmm(HUGE_MATRIX, HUGE_MATRIX.mT),
    "size overflow": lambda: treadle.bmm(
        HUGE_MATRIX.expand(2**20, -1, -1), HUGE_MATRIX.mT.expand(2**20, -1, -1)
    ),
    "flash_attn": lambda: flash_attn.flash_attn_func(HUGE_Q, HUGE_KV, HUGE_KV),
    "nsa cache": lambda: treadle.nsa.NativeSparseAttention(2, 1, 1, 2, treadle.nsa.Config()).new_cache(
        1, 2**48
    ),
}


@pytest.mark.parametrize("name", OVERSIZED_CALLS)
def test_output_beyond_the_address_space_is_a_memory_error(name):
    with pytest.raises(MemoryError, match="out of memory"):
        OVERSIZED_CALLS[name]()
