"""Runs the selected suites, printing and saving each row as it finishes."""

import gc
import inspect
import pkgutil
import random
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import report
from bench.case import Row, release_shared_inputs
from bench.machine import measure_machine
from bench.results import Footprint, Results, SuiteResults, Timing
from bench.runner import Settings, run_row
from bench.suites import SORTED_BY_RATIO, SUITES


def select_rows(suite: str, filters: Sequence[str], quick: bool, seed: int = 0) -> list[Row]:
    random.seed(seed)  # The sweep suite draws its shapes from `random`.
    return [
        row
        for row in pkgutil.resolve_name(SUITES[suite])()
        if all(re.search(pattern, f"{suite} {row.name}", re.IGNORECASE) for pattern in filters)
        and not (quick and row.large)
    ]


@dataclass
class Driver:
    settings: Settings
    all_baselines: bool
    json_path: Path | None

    def run_suites(self, command: str, suites: dict[str, list[Row]]) -> Results:
        results = Results(command, measure_machine())
        print(report.format_preamble(results), flush=True)
        for name, rows in suites.items():
            description = inspect.getdoc(pkgutil.resolve_name(SUITES[name])) or ""
            results.suites.append(SuiteResults(name, description))
            self._run_suite(rows, results)
            release_shared_inputs()
        return results

    def _run_suite(self, rows: list[Row], results: Results) -> None:
        suite, machine = results.suites[-1], results.machine
        is_sorted = suite.name in SORTED_BY_RATIO
        print(report.format_heading(suite), flush=True)
        # The unsorted rows of a sorted suite are progress output, so they go to stderr.
        for line in report.format_tables(self._measure_rows(rows, results), machine, self.all_baselines):
            print(line, file=sys.stderr if is_sorted else sys.stdout, flush=True)
        if is_sorted:
            suite.timings.sort(
                key=lambda row: (
                    row.ratio or max(row.compute_peak_fraction(machine), row.compute_bandwidth_fraction())
                )
            )
            self._save_results(results)
            print(*report.format_tables(suite.timings, machine, self.all_baselines), sep="\n")
        print(report.format_summary(suite), flush=True)

    def _measure_rows(self, rows: list[Row], results: Results) -> Iterator[Timing | Footprint]:
        suite = results.suites[-1]
        for row in rows:
            row_results = run_row(row, self.settings, results.machine)
            gc.collect()  # Closures in reference cycles can hold gigabytes of inputs.
            for result in row_results:
                (suite.timings if isinstance(result, Timing) else suite.footprints).append(result)
            self._save_results(results)
            yield from row_results

    def _save_results(self, results: Results) -> None:
        if self.json_path:
            results.save(self.json_path)
