"""Time Treadle and its baselines, and print Markdown tables. Exits with 1 if an accuracy check fails."""

import argparse
import os
import re
import shlex
import sys
from pathlib import Path

from bench import report
from bench.results import Results
from bench.suites import DEFAULT_SUITES, SUITES

#: Treadle, ATen and each library that ATen calls select their ISA from a separate variable.
AVX2_ENVIRONMENT = {
    "TREADLE_CPU_PATH": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
}


def validate_filter(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{pattern!r} is not a regular expression: {error}") from error


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all but summary)")
    add(
        "--filter",
        action="append",
        default=[],
        type=validate_filter,
        metavar="REGEX",
        help="only rows that match every REGEX",
    )
    add("--list", action="store_true", help="print the names of the selected rows and exit")
    add("--quick", action="store_true", help="skip the slow baselines and the largest shapes")
    add("--only-treadle", action="store_true", help="skip all baselines")
    add("--all-baselines", action="store_true", help="print every baseline's time, not only the best")
    add("--threads", type=int, metavar="N", help="threads of every implementation (default: PyTorch's)")
    add(
        "--seconds",
        type=float,
        default=0.5,
        metavar="S",
        help="minimum sampling time per row (default: 0.5)",
    )
    add("--rounds", type=int, metavar="N", help="minimum rounds per row (default: 7, or 3 for long calls)")
    add("--seed", type=int, default=0, metavar="N", help="seed of the sweep's shapes (default: 0)")
    add("--avx2", action="store_true", help="restrict Treadle and PyTorch to AVX2, and skip other runtimes")
    add("--json", type=Path, metavar="FILE", help="save the results, after every row")
    add("--chart", type=Path, metavar="FILE.svg", help="plot the speed-ups (needs matplotlib)")
    add("--load", type=Path, nargs="+", metavar="FILE", help="report results saved by --json; runs nothing")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]}; the suites are {', '.join(SUITES)}")
    for name in ("threads", "rounds"):
        if (count := getattr(arguments, name)) is not None and count < 1:
            parser.error(f"--{name} must be at least 1, but is {count}")
    if arguments.load and (arguments.filter or arguments.json):
        parser.error("--load takes suite names, but neither --filter nor --json")
    if missing := [path for path in arguments.load or [] if not path.is_file()]:
        parser.error(f"--load: {missing[0]} is not a file (suite names go before --load)")
    return arguments


def load_results(arguments: argparse.Namespace) -> list[Results]:
    """Prints and returns one run per file: throughput is relative to the limits measured in that run."""
    runs = [Results.load(path) for path in arguments.load]
    if arguments.suites:
        for results in runs:
            results.suites = [suite for suite in results.suites if suite.name in arguments.suites]
    runs = [results for results in runs if results.suites]
    if not runs:
        sys.exit("The files passed to --load contain none of the selected suites.")
    print(
        *("\n".join(report.format_document(results, arguments.all_baselines)) for results in runs), sep="\n\n"
    )
    return runs


def run_suites(arguments: argparse.Namespace) -> Results:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Compile workers would compete for the cores.
    if arguments.avx2:
        os.environ.update(AVX2_ENVIRONMENT)
    # These modules read the environment at import.
    import torch

    from bench.driver import Driver, select_rows
    from bench.runner import Settings

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    suites = {
        name: rows
        for name in arguments.suites or DEFAULT_SUITES
        if (rows := select_rows(name, arguments.filter, arguments.quick, arguments.seed))
    }
    if not suites:
        sys.exit("No row matches. `python -m bench --list` prints every row name.")
    if arguments.list:
        print(*(f"{name} {row.name}" for name, rows in suites.items() for row in rows), sep="\n")
        sys.exit()
    settings = Settings(arguments.quick, arguments.only_treadle, arguments.seconds, arguments.rounds)
    command = shlex.join(["python", "-m", "bench", *sys.argv[1:]])
    return Driver(settings, arguments.all_baselines, arguments.json).run_suites(command, suites)


def main() -> int:
    arguments = parse_arguments()
    runs = load_results(arguments) if arguments.load else [run_suites(arguments)]
    if arguments.chart:
        from bench.chart import draw_chart

        draw_chart(runs, arguments.chart)
    return int(
        any(timing.failures for results in runs for suite in results.suites for timing in suite.timings)
    )


if __name__ == "__main__":
    sys.exit(main())
