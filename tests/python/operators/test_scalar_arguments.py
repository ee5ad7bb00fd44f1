"""The types that scalar arguments accept. Tensors that require grad and bools are rejected."""

import numpy
import pytest
import torch

import treadle
from operators.catalog import make_example

SCALAR_ARGUMENTS = [
    ("attention", "scale"),
    ("attention", "softcap"),
    ("attention", "dropout_p"),
    ("sparse_attention", "scale"),
    ("compressed_attention", "scale"),
    ("nsa_attention", "scale"),
    ("baddbmm", "alpha"),
    ("baddbmm", "beta"),
    ("baddbmm_out", "alpha"),
    ("apply_moe", "limit"),
    ("apply_moe", "alpha"),
]


@pytest.mark.parametrize("inputs_require_grad", [False, True])
@pytest.mark.parametrize(("name", "argument"), SCALAR_ARGUMENTS)
def test_learnable_scalar_is_rejected(name, argument, inputs_require_grad):
    call = make_example(name).with_requires_grad() if inputs_require_grad else make_example(name)
    with pytest.raises(TypeError, match=f"{argument} must be a number, but is a tensor that requires a grad"):
        call.replace(**{argument: torch.nn.Parameter(torch.tensor(0.25))}).run()


def test_learnable_rotary_base_is_rejected():
    with pytest.raises(TypeError, match="rotary_tables: base must be a number"):
        treadle.rotary_tables(4, 8, base=torch.nn.Parameter(torch.tensor(100.0)))


def test_learnable_scale_is_rejected_under_compilation():
    call = make_example("attention").replace(scale=torch.nn.Parameter(torch.tensor(0.25)))
    with pytest.raises(TypeError, match="scale must be a number"):
        call.run(torch.compile(treadle.attention, backend="aot_eager"))


@pytest.mark.parametrize(("name", "argument"), [pair for pair in SCALAR_ARGUMENTS if pair[1] != "dropout_p"])
def test_scalar_without_gradient_is_converted_to_its_value(name, argument):
    call = make_example(name)
    expected = call.replace(**{argument: 0.25}).evaluate(gradients=False)
    for scalar in (torch.tensor(0.25), numpy.float32(0.25)):
        call.replace(**{argument: scalar}).evaluate(gradients=False).assert_same_bits(expected)
    learnable = call.replace(**{argument: torch.nn.Parameter(torch.tensor(0.25))})
    with torch.no_grad():
        learnable.evaluate(gradients=False).assert_same_bits(expected)


@pytest.mark.parametrize("flag", [True, numpy.True_, torch.tensor(True)], ids=["Python", "NumPy", "PyTorch"])
@pytest.mark.parametrize(
    ("name", "argument"), [pair for pair in SCALAR_ARGUMENTS if "baddbmm" not in pair[0]]
)
def test_bool_is_rejected(name, argument, flag):
    with pytest.raises(TypeError, match=f"{argument} must be a number, but is a bool"):
        make_example(name).replace(**{argument: flag}).run()


def test_dropout_of_false_is_no_dropout():
    """`dropout_p=self.training and p` is a common idiom."""
    call = make_example("attention")
    call.replace(dropout_p=False).evaluate().assert_same_bits(call.evaluate())


def test_numpy_integers_are_accepted():
    call = make_example("rotary")
    call.replace(offset=numpy.int64(3)).evaluate().assert_same_bits(call.replace(offset=3).evaluate())
    cfg = treadle.nsa.Config(window=numpy.int32(64))
    layer = treadle.nsa.NativeSparseAttention(*numpy.array([8, 2, 1, 4]), cfg)
    assert type(cfg.window) is int
    assert layer.new_cache(*numpy.array([2, 9])).lengths.shape == (2,)
