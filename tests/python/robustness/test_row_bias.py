"""A bias that is constant along a row cancels in the softmax, and so affects only the lse and the sinks."""

import pytest
import torch

from operators.harness import randn
from operators.layouts import make_attention_call
from support import DTYPES

LENGTHS = [(40, 300), (9, 0), (40, 7)]


@pytest.mark.cpu_only
@pytest.mark.usefixtures("isa")
def test_row_bias_gradient_is_exactly_zero():
    call = make_attention_call(LENGTHS, dtype=torch.bfloat16, bias=randn(4, 1, 1), return_lse=False)
    assert (call.evaluate().gradients["bias"] == 0).all()


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_row_bias_gradient_through_lse_and_sinks(check_accuracy, with_sinks, dtype):
    sinks = randn(4) + 4 if with_sinks else None
    check_accuracy(make_attention_call(LENGTHS, dtype=dtype, bias=randn(4, 40, 1), sinks=sinks, causal=True))
