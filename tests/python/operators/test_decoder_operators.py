"""The internal operators of the fused decoder."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_output_accurate, assert_same_bits
from treadle import _core

pytestmark = pytest.mark.cpu_only  # tests/cuda/decoder_test.cpp compares the CUDA kernels with these
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "stride"), [(1, 1), (37, 1), (576, 1), (64, 2)])
def test_rms_norm_adds_the_residual_in_place(isa, dtype, width, stride):
    torch.set_num_threads(2)
    x, addend = torch.randn(2, 50, 3, width * stride).to(dtype)[..., ::stride]
    weight, out, total = torch.randn(width), torch.empty_like(x), x + addend
    _core.apply_rms_norm(out, x, x, addend, weight, 0.25)
    assert_same_bits(x, total)
    assert_output_accurate(out, F.rms_norm(total.double(), (width,), weight.double(), 0.25))
    _core.apply_rms_norm(x, None, x, None, weight, 0.25)
    assert_same_bits(x, out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("activation", "function"), [(0, F.silu), (1, lambda x: F.gelu(x, approximate="tanh"))]
)
def test_gated_activation_in_place(isa, dtype, activation, function):
    gate, up = (3 * torch.randn(2, 70, 533)).to(dtype)
    expected = function(gate.double()) * up.double()
    _core.apply_gated_activation(gate, gate, up, activation)
    assert_output_accurate(gate, expected)


def select_experts(logits, slot_count, normalizes):
    shape = (len(logits), slot_count)
    indices, weights = torch.empty(shape, dtype=torch.int32), torch.empty(shape)
    _core.select_experts(indices, weights, logits, normalizes)
    return indices, weights


@pytest.mark.parametrize("slot_count", [1, 4, 19])
@pytest.mark.parametrize("normalizes", [False, True])
def test_selects_the_largest_logits_with_ties_to_the_lower_index(isa, slot_count, normalizes):
    logits = 1000 + torch.randint(8, (200, 19)).float()
    indices, weights = select_experts(logits, slot_count, normalizes)
    expected = logits.argsort(descending=True, stable=True)[:, :slot_count]
    assert torch.equal(indices, expected.int())
    probabilities = logits.double().softmax(-1).gather(1, expected)
    assert_output_accurate(weights, F.normalize(probabilities, p=1) if normalizes else probabilities)


def test_nan_logits_give_valid_indices_and_nan_weights():
    indices, weights = select_experts(torch.tensor([[1, torch.nan, 2, torch.nan]]), 3, True)
    assert indices.tolist() == [[1, 3, 2]]
    assert weights.isnan().all()


def test_rejects_bad_arguments_before_writing():
    x, out = torch.ones(1, 2, 8), torch.zeros(1, 2, 8)
    with pytest.raises(ValueError, match=r"apply_rms_norm: weight must have shape \(8"):
        _core.apply_rms_norm(out, None, x, None, torch.ones(7), 0.0)
    with pytest.raises(ValueError, match="sum is required"):
        _core.apply_rms_norm(out, None, x, x, torch.ones(8), 0.0)
    with pytest.raises(ValueError, match="must not overlap up"):
        _core.apply_gated_activation(out[0], x[0], out[0], 0)
    with pytest.raises(ValueError, match="from 1 to 8 slots per token, but has 9"):
        select_experts(x[0], 9, True)
    assert not out.any()
