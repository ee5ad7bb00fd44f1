"""Runs one row: checks the outputs of its implementations, times them and evaluates the target."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.accuracy import AccuracyChecker
from bench.case import Case, Implementation, MemoryCase, Row, UnsupportedError
from bench.machine import READ_BYTES, make_bandwidth_probe
from bench.memory import measure_peak_bytes
from bench.results import Footprint, Machine, Timing
from bench.targets import BEST, TREADLE, Metrics, Target
from bench.timing import BenchmarkRun, Candidate, select_candidates


@dataclass(frozen=True)
class Settings:
    quick: bool = False
    only_treadle: bool = False
    #: The minimum duration of a row's interleaved sampling.
    seconds: float = 0.5
    #: The minimum number of rounds. If None, it depends on the duration of a round.
    rounds: int | None = None

    def select_implementations(self, implementations: Sequence[Implementation]) -> list[Implementation]:
        return [
            implementation
            for implementation in implementations
            if not (implementation.slow and (self.quick or self.only_treadle))
        ]


class SharedCandidates:
    """Prepares each implementation once, however many cases list it."""

    def __init__(self, benchmark: BenchmarkRun) -> None:
        self._benchmark = benchmark
        self._results: dict[Implementation, tuple[Candidate, Any] | UnsupportedError] = {}

    def prepare(self, implementation: Implementation) -> tuple[Candidate, Any]:
        if implementation not in self._results:
            try:
                self._results[implementation] = self._benchmark.prepare_candidate(implementation)
            except UnsupportedError as reason:
                self._results[implementation] = reason
        if isinstance(result := self._results[implementation], UnsupportedError):
            raise result
        return result


class PreparedCase:
    """The candidates of a case, each called once and checked."""

    def __init__(self, case: Case, candidates: SharedCandidates, settings: Settings) -> None:
        self._case = case
        self.treadle, output = candidates.prepare(case.treadle)
        self._checker = AccuracyChecker(case, output)
        implementations = [] if settings.only_treadle else settings.select_implementations(case.baselines)
        self.baselines = list(self._prepare_baselines(implementations, candidates))
        self.controls = [
            candidates.prepare(control)[0] for control in settings.select_implementations(case.controls)
        ]
        self.probes = [candidates.prepare(make_bandwidth_probe())[0]] if case.traffic else []

    def _prepare_baselines(
        self, implementations: Sequence[Implementation], candidates: SharedCandidates
    ) -> Iterator[Candidate]:
        """Yields the baselines that support the problem and pass the accuracy check."""
        for implementation in implementations:
            try:
                baseline, output = candidates.prepare(implementation)
            except UnsupportedError as reason:
                self._checker.notes.append(f"{implementation.name} excluded: {reason}")
                continue
            if self._checker.validate_baseline(implementation, output):
                yield baseline

    def find_unsampled_best(self) -> list[Candidate]:
        """Returns the best baseline if it has only an estimate, which as a minimum can be below a median."""
        best = sorted(self.baselines, key=lambda baseline: baseline.seconds)[:1]
        return [
            baseline for baseline in best if not (baseline.samples or baseline.implementation.single_call)
        ]

    def make_timing(self, name: str) -> Timing:
        case, checker = self._case, self._checker
        timing = Timing(
            name=name,
            seconds=self.treadle.seconds,
            baselines={baseline.implementation.name: baseline.seconds for baseline in self.baselines},
            controls={control.implementation.name: control.seconds for control in self.controls},
            flops=case.flops,
            traffic=case.traffic,
            read_bandwidth=READ_BYTES / self.probes[0].seconds if self.probes else 0,
            error=checker.error,
            failures=checker.failures,
            notes=checker.notes,
            mean_ratio_target=case.mean_ratio_target,
        )
        if case.note and (note := case.note(get_seconds_by_name(timing))):
            timing.notes.append(note)
        return timing


def time_cases(cases: Mapping[str, Case], settings: Settings) -> list[Timing]:
    """Times `cases`, which are keyed by row name, in the same rounds."""
    benchmark = BenchmarkRun()
    candidates = SharedCandidates(benchmark)
    prepared = {name: PreparedCase(case, candidates, settings) for name, case in cases.items()}

    def list_candidates(select_baselines: Callable[[PreparedCase], list[Candidate]]) -> list[Candidate]:
        groups = (
            [case.treadle, *select_baselines(case), *case.controls, *case.probes]
            for case in prepared.values()
        )
        return list(dict.fromkeys(itertools.chain.from_iterable(groups)))

    for candidate in list_candidates(lambda case: case.baselines):
        benchmark.refine_estimate(candidate)
    fastest = list_candidates(lambda case: select_candidates(case.baselines))
    benchmark.collect_samples(fastest, settings.seconds, settings.rounds)
    while any(case.find_unsampled_best() for case in prepared.values()):
        benchmark.collect_samples(list_candidates(PreparedCase.find_unsampled_best), 0, settings.rounds)
    return [case.make_timing(name) for name, case in prepared.items()]


def time_case(name: str, case: Case, settings: Settings) -> Timing:
    return time_cases({name: case}, settings)[0]


def get_seconds_by_name(timing: Timing) -> dict[str, float]:
    best = {BEST: timing.baselines[timing.best]} if timing.best else {}
    return {TREADLE: timing.seconds, **timing.baselines, **timing.controls, **best}


def evaluate_target(timing: Timing, target: Target, machine: Machine) -> None:
    metrics = Metrics(
        get_seconds_by_name(timing),
        timing.compute_peak_fraction(machine),
        timing.compute_bandwidth_fraction(),
    )
    timing.target = target.text
    timing.met = False if timing.failures else target.is_met(metrics)


def measure_footprint(name: str, case: MemoryCase, settings: Settings) -> Footprint:
    baselines = {} if settings.only_treadle else case.baselines
    baseline_bytes = {baseline: measure_peak_bytes(prepare) for baseline, prepare in baselines.items()}
    return Footprint(name, measure_peak_bytes(case.treadle), baseline_bytes, case.tokens, case.limit_bytes)


def run_row(row: Row, settings: Settings, machine: Machine) -> Sequence[Timing | Footprint]:
    built = row.make_case()
    if isinstance(built, MemoryCase):
        return [measure_footprint(row.name, built, settings)]
    group = {"": built} if isinstance(built, Case) else built
    cases = {f"{row.name}, {label}" if label else row.name: case for label, case in group.items()}
    timings = time_cases(cases, settings)
    for timing, case in zip(timings, cases.values(), strict=True):
        if case.target:
            evaluate_target(timing, case.target, machine)
    return timings
