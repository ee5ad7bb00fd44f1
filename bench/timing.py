"""Times implementations in interleaved rounds, so that drift in the machine's speed affects all equally.

On a shared virtual machine the FMA peak and the bandwidth vary by a factor of two or more with the host's
load. Only times from the same rounds are comparable.
"""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Worker processes import this module, and must not load PyTorch.
    from bench.case import Implementation, Run

SAMPLE_SECONDS = 0.01  # Short calls are repeated until a sample is this long.
LONG_CALL_SECONDS = 0.25  # A longer call is estimated from one warm call.
CANDIDATE_MARGIN = 1.5  # A baseline estimated at more than this multiple of the fastest is not sampled.
MAX_CANDIDATES = 3


def wait_until_idle() -> None:
    """Sleeps until no thread of this process is spin-waiting, with a timeout of half a second."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def count_calls_per_sample(call_seconds: float) -> int:
    return math.ceil(SAMPLE_SECONDS / call_seconds)


def measure_call_seconds(run: Run, call_count: int) -> float:
    if hasattr(run, "measure_call_seconds"):  # A call in another process, which times it without the IPC.
        return run.measure_call_seconds(call_count)
    if call_count > 1:
        run()  # Wakes the thread pool and warms the instruction cache.
    gc.disable()
    start = time.perf_counter()
    for _ in range(call_count):
        run()
    seconds = time.perf_counter() - start
    gc.enable()
    return seconds / call_count


@dataclass(eq=False)
class Candidate:
    implementation: Implementation
    run: Run
    estimated_seconds: float = math.inf
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples) if self.samples else self.estimated_seconds


class BenchmarkRun:
    def __init__(self) -> None:
        self._active_pool = "OpenMP"

    def prepare_candidate(self, implementation: Implementation) -> tuple[Candidate, Any]:
        """Prepares and calls `implementation` once. Returns the candidate and the unpacked output."""
        candidate = Candidate(implementation, implementation.prepare())
        self._switch_pool(implementation.pool)
        with implementation.context():
            start = time.perf_counter()
            output = candidate.run()
            candidate.estimated_seconds = time.perf_counter() - start
        if implementation.prewarmed:
            candidate.samples.append(candidate.estimated_seconds)
        return candidate, implementation.unpack(output)

    def refine_estimate(self, candidate: Candidate) -> None:
        """Lowers the estimate to the fastest of up to three samples: the first call includes warm-up."""
        for _ in range(0 if candidate.implementation.single_call or candidate.samples else 3):
            candidate.estimated_seconds = min(candidate.estimated_seconds, self.measure_sample(candidate))
            if candidate.estimated_seconds > LONG_CALL_SECONDS:
                return

    def collect_samples(
        self, candidates: Sequence[Candidate], budget_seconds: float, min_rounds: int | None = None
    ) -> None:
        repeated = [candidate for candidate in candidates if not candidate.implementation.single_call]
        deadline = time.perf_counter() + budget_seconds
        if min_rounds is None:
            min_rounds = 3 if sum(candidate.estimated_seconds for candidate in repeated) > 0.5 else 7
        # The first calls of prewarmed implementations are a round.
        round_count = int(all(candidate.implementation.prewarmed for candidate in repeated))
        while round_count < min_rounds or time.perf_counter() < deadline:
            for candidate in repeated:
                candidate.samples.append(self.measure_sample(candidate))
            round_count += 1

    def _switch_pool(self, pool: str) -> None:
        if pool != self._active_pool:
            wait_until_idle()
            self._active_pool = pool

    def measure_sample(self, candidate: Candidate) -> float:
        self._switch_pool(candidate.implementation.pool)
        with candidate.implementation.context():
            return measure_call_seconds(candidate.run, count_calls_per_sample(candidate.estimated_seconds))


def select_candidates(baselines: Sequence[Candidate]) -> list[Candidate]:
    """Returns the baselines that may be the fastest, and those with `always_repeat`."""
    fastest = sorted(baseline.estimated_seconds for baseline in baselines)[:MAX_CANDIDATES]
    cutoff = min(fastest[-1], CANDIDATE_MARGIN * fastest[0]) if baselines else 0
    return [
        baseline
        for baseline in baselines
        if baseline.estimated_seconds <= cutoff or baseline.implementation.always_repeat
    ]
