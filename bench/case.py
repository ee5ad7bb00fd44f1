"""The interface between the suites and the harness. A `Row` allocates its inputs only if it is selected."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from bench.targets import Target

Run = Callable[[], Any]
SharedInputs = TypeVar("SharedInputs")


class UnsupportedError(Exception):
    """Raised by a baseline's `prepare` for a problem that the baseline does not support."""


def pass_through(output: Any) -> Any:
    return output


@dataclass(frozen=True)
class Implementation:
    """One implementation of a case. Only the function that `prepare` returns is timed."""

    name: str
    prepare: Callable[[], Run]
    #: Converts an output to the tensor, or tuple of tensors, that is compared.
    unpack: Callable[[Any], Any] = pass_through
    #: Slow to run or to compile, so skipped by --quick.
    slow: bool = False
    #: Timed by its first call alone, because repeats would take too long.
    single_call: bool = False
    #: `prepare` includes the warm-up, so the first call counts as a sample. For calls that take seconds.
    prewarmed: bool = False
    #: Sampled in every round even if far slower than the best baseline: a target or note uses its time.
    always_repeat: bool = False
    #: False if the output is not comparable with Treadle's, such as dense attention against NSA.
    same_result: bool = True
    #: The name of its thread pool. The previous pool's threads must stop spinning before another is timed.
    pool: str = "OpenMP"
    #: Entered around the calls, untimed. For global state that must not affect other implementations.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext

    @classmethod
    def from_callable(cls, name: str, run: Run, **options: Any) -> "Implementation":
        """Returns an implementation that times `run` and needs no preparation."""
        return cls(name, lambda: run, **options)


@dataclass(frozen=True)
class Case:
    """One timed problem."""

    treadle: Implementation
    #: The fastest of these is "best". Each one's full output is compared with Treadle's.
    baselines: Sequence[Implementation]
    #: Returns `sample(output)` in fp64. If None, the error is the distance from the first baseline.
    compute_expected: Callable[[], Any] | None = None
    sample: Callable[[Any], Any] = pass_through
    #: The maximum relative L2 error. If None, that of `compute_forward_tolerance`.
    tolerance: float | None = None
    flops: float = 0
    #: Bytes read and written. Set it only for cold inputs (`cycle_copies`), which are read from DRAM.
    traffic: float = 0
    target: Target | None = None
    #: The target for the geometric mean of the suite's speed-ups.
    mean_ratio_target: float | None = None
    #: Timed in the same rounds for `target` or `note`, but neither checked nor eligible as "best".
    controls: Sequence[Implementation] = ()
    #: Formats a table note from the seconds per call, keyed by implementation name.
    note: Callable[[Mapping[str, float]], str] | None = None
    #: The same problem as arguments of bench/native/workloads.cpp, for `python -m bench.native`.
    native_arguments: Mapping[str, Any] | None = None


#: Variants of one problem by label, such as exact and int8 activations. They are timed in the same rounds,
#: and each gets its own table row. An `Implementation` that several list is prepared and timed once.
CaseGroup = Mapping[str, Case]


@dataclass(frozen=True)
class MemoryCase:
    """One problem whose peak memory is measured, each implementation in a separate process.

    Each implementation is a picklable function that allocates the inputs and returns the call to measure.
    """

    treadle: Callable[[], Run]
    baselines: Mapping[str, Callable[[], Run]] = field(default_factory=dict)
    tokens: int = 0
    limit_bytes: int | None = None


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[], Case | CaseGroup | MemoryCase]
    #: Skipped by --quick.
    large: bool = False

    def make_case(self) -> Case | CaseGroup | MemoryCase:
        """Builds the case from a fixed seed, so that its inputs do not depend on the preceding rows."""
        torch.manual_seed(0)
        return self.build()


_shared_inputs: dict[Hashable, Any] = {}


def get_shared_inputs(factory: Callable[..., SharedInputs], *arguments: Hashable) -> SharedInputs:
    """Returns `factory(*arguments)`, which consecutive rows reuse. Only the latest result is kept."""
    key = (factory, *arguments)
    if key not in _shared_inputs:
        release_shared_inputs()
        with torch.random.fork_rng(devices=[]):  # A row draws the same values whether or not it builds these.
            torch.manual_seed(1)
            _shared_inputs[key] = factory(*arguments)
    return _shared_inputs[key]


def release_shared_inputs() -> None:
    _shared_inputs.clear()
    gc.collect()
