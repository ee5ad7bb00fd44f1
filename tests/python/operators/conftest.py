import pytest
import torch

import backend
import treadle
from operators.harness import AccuracyChecker
from treadle import reference


@pytest.fixture(autouse=True)
def poisoned_allocations():
    """Enables deterministic mode, in which `torch.empty` fills with NaN and so exposes unwritten elements."""
    torch.set_deterministic_debug_mode("error")
    yield
    torch.set_deterministic_debug_mode("default")


@pytest.fixture
def check_accuracy():
    """Returns a function that checks a `Call` against the fp64 reference, computed once, on every ISA."""

    def check_on_every_isa(call, *, gradients=True):
        checker = AccuracyChecker(call, gradients=gradients)
        for isa in backend.iterate_isas():
            checker.assert_accurate(call.evaluate(gradients=gradients), f"{call.name} on {isa}")

    return check_on_every_isa


@pytest.fixture
def library(request):
    """Returns `treadle` on each ISA, and `treadle.reference`, so that known values test the reference too."""
    if request.param == "reference":
        return reference
    backend.select_isa(request.param)
    return treadle
