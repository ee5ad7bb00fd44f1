"""The accuracy rule that every operator must meet. `exact` is an fp64 evaluation of the same inputs.

The 16-bit bounds compare two error norms, so they need a few hundred elements to be stable.
"""

import torch

import backend

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HALF_DTYPES = DTYPES[1:]

FP32_TOLERANCE = 1e-5
LSE_TOLERANCE = 2e-3
TOP_K_TOLERANCE = 1e-3
GRADIENT_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def compute_rms(x):
    return x.detach().double().square().mean().sqrt().item() if x.numel() else 0.0


def assert_output_accurate(actual, exact, description="output", *, unfused=None):
    """Bounds the error of the output `actual`, according to its dtype.

    In fp32, the rms error and the maximum error are within `FP32_TOLERANCE`, relative to `exact`. In 16 bits,
    the rms error is at most twice that of rounding `exact`. On CUDA it may instead be twice that of
    `unfused()`, the result of unfused PyTorch in the same dtype.
    """
    finite_actual, finite_exact = _select_finite(actual, exact, description)
    error = compute_rms(finite_actual - finite_exact)
    if actual.dtype == torch.float32:
        _assert_within(error, FP32_TOLERANCE * compute_rms(finite_exact), f"{description}: rms error")
        max_error = FP32_TOLERANCE * max(1, _compute_max_abs(finite_exact))
        return _assert_within(
            _compute_max_abs(finite_actual - finite_exact), max_error, f"{description}: max error"
        )
    max_error = 2 * compute_rms(finite_exact.to(actual.dtype).double() - finite_exact)
    if error > max_error and unfused and backend.name != "cpu":
        max_error = max(max_error, 2 * compute_rms((unfused().double() - exact)[exact.isfinite()]))
    _assert_within(error, max_error, f"{description}: rms error")


def assert_lse_accurate(actual, exact, description="lse"):
    assert actual.dtype == torch.float32, f"{description} is {actual.dtype}"
    actual, exact = _select_finite(actual, exact, description)
    _assert_within(_compute_max_abs(actual - exact), LSE_TOLERANCE, f"{description}: max error")


def assert_gradient_accurate(actual, exact, unfused, description="gradient", *, dtype=None, scale=None):
    """Bounds the rms error by `GRADIENT_TOLERANCES[dtype] * scale`, or by twice the error of `unfused`.

    `unfused` is unfused PyTorch's gradient in the same dtype, or a function that computes it on demand.
    `dtype` is the operator's dtype, by default that of `actual`. `scale` defaults to the rms of `exact`.
    """
    tolerance = GRADIENT_TOLERANCES[dtype or actual.dtype]
    finite_actual, finite_exact = _select_finite(actual, exact, description)
    error = compute_rms(finite_actual - finite_exact)
    max_error = tolerance * (compute_rms(finite_exact) if scale is None else scale)
    if error > max_error:
        unfused = unfused() if callable(unfused) else unfused
        max_error = max(max_error, 2 * compute_rms((unfused.double() - exact)[exact.isfinite()]))
    _assert_within(error, max_error, f"{description}: rms error")


def assert_same_bits(actual, expected, description="result"):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{description}: dtype or shape differs"
    )
    integer_dtype = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    is_different = actual.detach().view(integer_dtype) != expected.detach().view(integer_dtype)
    assert not is_different.any(), (
        f"{description}: {int(is_different.sum())} of {actual.numel()} elements differ"
    )


def _select_finite(actual, exact, description):
    """Returns the finite elements of `actual` and `exact` in fp64, and asserts that the others are equal."""
    assert actual.shape == exact.shape, (
        f"{description} has shape {tuple(actual.shape)}, not {tuple(exact.shape)}"
    )
    actual, exact = actual.detach().double(), exact.detach().double()
    if (actual - exact).sum().isfinite():
        return actual, exact
    is_finite = actual.isfinite() & exact.isfinite()
    is_mismatch = ~(is_finite | (actual == exact) | (actual.isnan() & exact.isnan()))
    assert not is_mismatch.any(), (
        f"{description}{is_mismatch.nonzero()[0].tolist()} is {actual[is_mismatch][0]}, "
        f"not {exact[is_mismatch][0]} ({int(is_mismatch.sum())} such elements)"
    )
    return actual[is_finite], exact[is_finite]


def _compute_max_abs(x):
    return x.abs().max().item() if x.numel() else 0.0


def _assert_within(error, max_error, description):
    assert error <= max_error, f"{description} is {error:.3g}, but at most {max_error:.3g} is allowed"
