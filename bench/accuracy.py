"""Checks Treadle against the fp64 reference, and every baseline against Treadle."""

import math
from typing import Any

import torch
from torch import Tensor

from bench.case import Case, Implementation

FP32_TOLERANCE = 1e-5
#: The maximum relative L2 distance between two correct outputs. Baselines round their intermediate values.
AGREEMENT_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def convert_to_tuple(output: Any) -> tuple[Tensor, ...]:
    return (output,) if isinstance(output, Tensor) else tuple(output)


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the relative L2 error, or infinity if it is NaN or the shapes differ."""
    if actual.shape != expected.shape:
        return math.inf
    compute_dtype = torch.promote_types(expected.dtype, torch.float32)
    expected = expected.detach().to(compute_dtype)
    distance = float((actual.detach().to(compute_dtype) - expected).norm())
    return math.inf if math.isnan(distance) else distance / max(float(expected.norm()), 1e-30)


def compute_max_error(actual: Any, expected: Any) -> float:
    return max(
        compute_relative_error(*pair)
        for pair in zip(convert_to_tuple(actual), convert_to_tuple(expected), strict=True)
    )


def compute_forward_tolerance(expected: Tensor, dtype: torch.dtype) -> float:
    """Returns the relative L2 tolerance: for a 16-bit `dtype`, twice the error of rounding `expected`."""
    return (
        FP32_TOLERANCE if dtype == torch.float32 else 2 * compute_relative_error(expected.to(dtype), expected)
    )


class AccuracyChecker:
    """Checks Treadle's `output` for one case, and records Treadle's `failures` and `notes` on baselines."""

    def __init__(self, case: Case, output: Any) -> None:
        self._case = case
        self._output = output
        self._expected = case.compute_expected() if case.compute_expected else None
        self._agreement_tolerance = max(
            AGREEMENT_TOLERANCE[convert_to_tuple(output)[0].dtype], 2 * (case.tolerance or 0)
        )
        self.error: float | None = None
        self.failures: list[str] = []
        self.notes: list[str] = []
        if self._expected is not None:
            self._check_against_reference()

    def _check_against_reference(self) -> None:
        sample = self._case.sample(self._output)
        self.error = compute_max_error(sample, self._expected)
        for actual, expected in zip(convert_to_tuple(sample), convert_to_tuple(self._expected), strict=True):
            error = compute_relative_error(actual, expected)
            tolerance = self._case.tolerance or compute_forward_tolerance(expected, actual.dtype)
            if error > tolerance:
                self.failures.append(f"error {error:.1e} against fp64 exceeds {tolerance:.1e}")

    def validate_baseline(self, baseline: Implementation, output: Any) -> bool:
        """Returns False if `output` differs from the fp64 reference, which excludes the baseline.

        Any other difference from Treadle's output is recorded as a failure of Treadle.
        """
        if not baseline.same_result:
            return True
        if self._expected is not None:
            error = compute_max_error(self._case.sample(output), self._expected)
            if error > self._agreement_tolerance:
                self.notes.append(f"{baseline.name} excluded: error {error:.1e}")
                return False
        distance = compute_max_error(self._output, output)
        if self.error is None:
            self.error = distance
        if distance > self._agreement_tolerance:
            self.failures.append(f"differs from {baseline.name} by {distance:.1e}")
        return True
