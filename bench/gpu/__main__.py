"""Print a Markdown table. Exits with 1 if an accuracy check fails, but not if a target is missed."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import treadle
from bench.accuracy import AccuracyChecker
from bench.case import Case, Implementation, Row, Run
from bench.gpu.rows import make_rows
from bench.gpu.sweep import profile_case, sweep_case
from bench.gpu.timing import measure_host_seconds, time_interleaved
from bench.report import TIMING_COLUMNS, format_duration, format_table_header, format_timing
from bench.results import Machine, Timing
from bench.runner import evaluate_target
from bench.shapes import make_random_tensor
from bench.targets import TREADLE

SMOKE_TEST_DIVISOR = 64


def measure_limits(device: torch.device, size_divisor: int) -> Machine:
    """Measures a bf16 GEMM, and a copy in bytes read plus written. Inputs are random: zeros run faster."""
    size = 8192 // size_divisor
    with device:
        matrix, source = make_random_tensor(size, size), make_random_tensor(8 * size, size)
    target = torch.empty_like(source)
    seconds = time_interleaved(
        {"gemm": lambda: matrix @ matrix, "copy": lambda: target.copy_(source)}, device
    )
    return Machine(
        processor=torch.cuda.get_device_name(device) if device.type == "cuda" else "Smoke test on the CPU",
        threads=torch.get_num_threads(),
        cpu_path="",
        torch_version=torch.__version__,
        torch_capability="",
        fma_peak=2 * size**3 / seconds["gemm"],
        read_bandwidth=2 * source.nbytes / seconds["copy"],
    )


def prepare_and_call(implementation: Implementation, device: torch.device) -> tuple[Run, Any]:
    with device:
        run = implementation.prepare()
    return run, implementation.unpack(run())


def prepare_supported(
    implementations: Sequence[Implementation], device: torch.device, notes: list[str]
) -> Iterator[tuple[Implementation, Run, Any]]:
    """Yields (implementation, call, output). Skips, with a note, a backend that rejects the problem."""
    for implementation in implementations:
        try:
            yield implementation, *prepare_and_call(implementation, device)
        except RuntimeError as error:
            notes.append(f"{implementation.name} did not run: {str(error).strip().splitlines()[0][:80]}")


def time_case(name: str, case: Case, device: torch.device, machine: Machine) -> Timing:
    treadle_call, output = prepare_and_call(case.treadle, device)
    with device:
        checker = AccuracyChecker(case, output)
    baselines = {
        implementation.name: run
        for implementation, run, baseline_output in prepare_supported(case.baselines, device, checker.notes)
        if checker.validate_baseline(implementation, baseline_output)
    }
    controls = {
        implementation.name: run
        for implementation, run, _ in prepare_supported(case.controls, device, checker.notes)
    }
    seconds = time_interleaved({TREADLE: treadle_call, **baselines, **controls}, device)
    return Timing(
        name=name,
        seconds=seconds[TREADLE],
        baselines={baseline: seconds[baseline] for baseline in baselines},
        controls={control: seconds[control] for control in controls},
        flops=case.flops,
        traffic=case.traffic,
        read_bandwidth=machine.read_bandwidth,
        error=checker.error,
        failures=checker.failures,
        notes=checker.notes,
    )


def run_row(row: Row, device: torch.device, machine: Machine) -> Timing:
    with device:
        case = row.make_case()
    timing = time_case(row.name, case, device, machine)
    if case.target:
        evaluate_target(timing, case.target, machine)
    return timing


def describe_host_time(device: torch.device) -> str:
    with device:
        q, k, v = (
            make_random_tensor(1, 1, 32, 128),
            make_random_tensor(1, 1024, 8, 128),
            make_random_tensor(1, 1024, 8, 128),
        )
    transposed = [x.transpose(1, 2) for x in (q, k, v)]
    treadle_seconds = measure_host_seconds(lambda: treadle.attention(q, k, v, causal=True))
    sdpa_seconds = measure_host_seconds(lambda: F.scaled_dot_product_attention(*transposed, enable_gqa=True))
    return (
        f"Host time of an eager decode call: Treadle {format_duration(treadle_seconds)}, "
        f"SDPA {format_duration(sdpa_seconds)}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the rows' names")
    for flag, describe, text in (
        ("--sweep", sweep_case, "time other values of the tuning parameters"),
        ("--kernels", profile_case, "list the time of each kernel"),
    ):
        parser.add_argument(flag, dest="describe", action="store_const", const=describe, help=text)
    parser.add_argument(
        "--smoke-test", action="store_true", help="test the benchmark code with small shapes on the CPU"
    )
    arguments = parser.parse_args()
    if not arguments.smoke_test and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    device, size_divisor = (
        (torch.device("cpu"), SMOKE_TEST_DIVISOR) if arguments.smoke_test else (torch.device("cuda"), 1)
    )
    selected_rows = [row for row in make_rows(size_divisor) if re.search(arguments.pattern, row.name)]
    if not selected_rows:
        parser.error(f"no row's name matches {arguments.pattern}")
    if not arguments.smoke_test:
        torch.cuda.set_stream(torch.cuda.Stream())  # A graph cannot capture the default stream.
        print(describe_host_time(device))
    if arguments.describe:
        for row in selected_rows:
            with device:
                case = row.make_case()
            print(arguments.describe(row.name, case, device), flush=True)
            torch.cuda.empty_cache()
        return 0

    machine = measure_limits(device, size_divisor)
    print(
        f"{machine.processor}, PyTorch {machine.torch_version}.\n"
        f"Limits measured in this run: {machine.fma_peak / 1e12:.0f} TFLOP/s in a bf16 GEMM, "
        f"{machine.read_bandwidth / 1e9:.0f} GB/s in a copy.\n"
        "Times are medians of interleaved repeats; short calls are replayed from a graph.\n"
        "Errors are relative L2 errors against fp64, on a sample. Tensors are bf16.\n"
    )
    print(format_table_header(TIMING_COLUMNS))
    has_failed = False
    for row in selected_rows:
        timing = run_row(row, device, machine)
        print(format_timing(timing, machine, all_baselines=True), flush=True)
        torch.cuda.empty_cache()
        has_failed |= bool(timing.failures)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
