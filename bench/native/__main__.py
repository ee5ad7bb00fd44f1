"""Time the suites' workloads through the C++ interface and through Python, interleaved.

The C++ program reuses its output tensors, whereas each Python call allocates them.
"""

import argparse
import os
import statistics
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from bench import report
from bench.case import Case
from bench.driver import select_rows
from bench.machine import describe_threads
from bench.timing import BenchmarkRun, count_calls_per_sample, wait_until_idle

SUITES = (
    "prefill",
    "short",
    "gpt-oss",
    "decode",
    "small-decode",
    "training",
    "nsa",
    "grouped-matmul",
    "sweep",
)
COLUMNS = ("suite", "workload", "Python", "C++")
ROUNDS = 5
SPIN_SECONDS = 0.02  # OpenMP's threads spin for less than this before they sleep.


def make_command(program: Path, arguments: Mapping[str, object]) -> list[str]:
    def format_value(value: object) -> str:
        if isinstance(value, list):
            return ",".join(map(str, value))
        return value if isinstance(value, str) else str(int(value or 0))

    return [str(program), *(f"{name}={format_value(value)}" for name, value in arguments.items())]


def time_case(case: Case, program_directory: Path) -> list[str]:
    benchmark = BenchmarkRun()
    python, _ = benchmark.prepare_candidate(case.treadle)
    benchmark.refine_estimate(python)
    call_count, native_samples = count_calls_per_sample(python.estimated_seconds), []
    with subprocess.Popen(
        make_command(program_directory / "time_calls", case.native_arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())},
    ) as program:
        for _ in range(ROUNDS):
            wait_until_idle()
            print(call_count, file=program.stdin, flush=True)
            native_samples.append(float(program.stdout.readline()))
            time.sleep(SPIN_SECONDS)
            python.samples.append(benchmark.measure_sample(python))
    return [report.format_duration(python.seconds), report.format_duration(statistics.median(native_samples))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.native", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    add("--filter", action="append", default=[], metavar="TEXT", help="only rows with TEXT; may be repeated")
    add("--large", action="store_true", help="include the largest shapes, which take minutes")
    add("--build", type=Path, default=Path("build/cpp"), help="CMake's build directory (default: build/cpp)")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"{unknown[0]} has no C++ workloads; choose from {', '.join(SUITES)}")
    arguments.program_directory = arguments.build / "bench/native"
    if not (arguments.program_directory / "time_calls").exists():
        parser.error(
            f"{arguments.program_directory} has no time_calls; `make bench-native` builds and runs it"
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(f"{describe_threads()}\n\n{report.format_table_header(COLUMNS)}")
    for suite in arguments.suites or SUITES:
        for row in select_rows(suite, arguments.filter, quick=not arguments.large):
            case = row.make_case()
            cells = time_case(case, arguments.program_directory)
            print(report.format_table_row([suite, row.name, *cells]), flush=True)


if __name__ == "__main__":
    main()
