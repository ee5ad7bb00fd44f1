"""Accuracy and error assertions for the compatibility layers."""

import contextlib

import pytest
import torch

from support import assert_gradient_accurate, assert_output_accurate


def assert_matches_reference(compat_function, reference_function, inputs, gradients=True):
    """Checks the output and input gradients of `compat_function(*inputs)` against the fp64 reference."""

    def evaluate(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_(gradients) for x in inputs]
        return function(*leaves), leaves

    dtype = inputs[0].dtype
    out, leaves = evaluate(compat_function, dtype)
    exact, exact_leaves = evaluate(reference_function, torch.float64)
    assert out.dtype == dtype
    assert_output_accurate(out, exact)
    if not gradients:
        return
    grad_out = torch.randn_like(out)
    grads = torch.autograd.grad(out, leaves, grad_out)
    exact_grads = torch.autograd.grad(exact, exact_leaves, grad_out.double())
    unfused_grads = torch.autograd.grad(*evaluate(reference_function, dtype), grad_out)
    for index, gradient_triple in enumerate(zip(grads, exact_grads, unfused_grads, strict=True)):
        # A gradient that is exactly zero, like dQ with one key, is compared on a scale of 1.
        scale = None if gradient_triple[1].abs().max() > 1e-12 else 1.0
        assert_gradient_accurate(*gradient_triple, f"gradient of input {index}", scale=scale)


@contextlib.contextmanager
def assert_rejects(function, error_message):
    """Expects an error that is both a `RuntimeError` and a `ValueError`.

    Its message must start with the name of `function` and match the regular expression `error_message`.
    """
    with pytest.raises(RuntimeError, match=f"^{function.__name__}: .*{error_message}") as error_info:
        yield
    assert isinstance(error_info.value, ValueError)
