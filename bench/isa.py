"""Time every ISA. Exits with 1 if the default is over 10% slower than the fastest on a workload."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch

import treadle
from bench.attention import prepare_dense
from bench.case import Implementation, Run
from bench.machine import get_processor_name
from bench.shapes import Inputs, make_decode_shape, make_prefill_shape, make_random_tensor
from bench.suites.training import Step
from bench.timing import BenchmarkRun

MAX_SLOWDOWN = 1.1


def prepare_matmul(batch: int, rows: int, columns: int, k: int) -> Run:
    return partial(treadle.bmm, make_random_tensor(batch, rows, k), make_random_tensor(batch, k, columns))


#: All are bf16, the one dtype whose compute type differs between the ISAs of one family.
WORKLOADS: dict[str, Callable[[], Run]] = {
    "prefill: 16/4 heads, 1024 tokens, dim 128": lambda: prepare_dense(
        Inputs(make_prefill_shape(16, 4, 1024, 128))
    ),
    "training: 8/2 heads, 1024 tokens, dim 128": lambda: Step(
        make_prefill_shape(8, 2, 1024, 128)
    ).prepare_treadle(),
    "decoding: 32/8 heads, 8192 keys, dim 128": lambda: prepare_dense(
        Inputs(make_decode_shape(32, 8, 8192, 128), cold=True)
    ),
    "matmul: 4x512x1024x1024": partial(prepare_matmul, 4, 512, 1024, 1024),
}


@contextmanager
def use_isa(isa_name: str) -> Iterator[None]:
    previous_isa = treadle.cpu_path()
    treadle.set_cpu_path(isa_name)
    try:
        yield
    finally:
        treadle.set_cpu_path(previous_isa)


def time_isas(run: Run, budget_seconds: float) -> dict[str, list[float]]:
    """Returns the seconds per call of each ISA, with one sample per interleaved round."""
    benchmark = BenchmarkRun()
    implementations = [
        Implementation.from_callable(isa_name, run, context=partial(use_isa, isa_name))
        for isa_name in treadle.cpu_paths()
    ]
    candidates = [benchmark.prepare_candidate(implementation)[0] for implementation in implementations]
    for candidate in candidates:
        benchmark.refine_estimate(candidate)
    benchmark.collect_samples(candidates, budget_seconds)
    return {candidate.implementation.name: candidate.samples for candidate in candidates}


def compute_slowdown(samples: Mapping[str, Sequence[float]], default_isa: str) -> float:
    """Returns the default ISA's time over the fastest ISA's. Ratios within a round cancel clock drift."""
    return max(
        statistics.median(
            default / other for default, other in zip(samples[default_isa], seconds, strict=True)
        )
        for seconds in samples.values()
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.isa", description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="minimum time per workload (default: 10)"
    )
    arguments = parser.parse_args()
    isa_names, default_isa = treadle.cpu_paths(), treadle.cpu_path()
    print(f"{get_processor_name()}, {torch.get_num_threads()} threads; default ISA: {default_isa}\n")
    print(f"| workload | {' | '.join(isa_names)} | default over fastest |")
    print("| --- " * (len(isa_names) + 2) + "|")
    slow_workloads = []
    for name, prepare in WORKLOADS.items():
        samples = time_isas(prepare(), arguments.seconds)
        slowdown = compute_slowdown(samples, default_isa)
        times = " | ".join(f"{1e3 * statistics.median(samples[isa_name]):.2f} ms" for isa_name in isa_names)
        print(f"| {name} | {times} | {slowdown:.2f}x |", flush=True)
        if slowdown > MAX_SLOWDOWN:
            slow_workloads.append(name)
    for name in slow_workloads:
        print(f"{default_isa} takes over {MAX_SLOWDOWN}x the fastest ISA's time on {name}", file=sys.stderr)
    return int(bool(slow_workloads))


if __name__ == "__main__":
    sys.exit(main())
