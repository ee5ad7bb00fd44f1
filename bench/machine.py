"""The processor's identity and measured limits, and cold inputs that exceed its caches."""

import functools
import itertools
import math
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import treadle
from bench.case import Implementation
from bench.results import Machine

MIB = 2**20
LIMIT_REPEATS = 7
READ_BYTES = 64 * MIB


def get_processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    name = fields.get("model name", platform.machine())
    # Virtual machines often report only a brand; the family and model identify the generation.
    return f"{name} (family {fields['cpu family']}, model {fields['model']})" if "model" in fields else name


def describe_threads() -> str:
    return f"Treadle on {get_processor_name()}: {treadle.cpu_path()}, {torch.get_num_threads()} threads"


def get_cold_working_set_bytes() -> int:
    """Returns a working-set size of four times the last-level cache, and at least 512 MiB."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache = max((int(size.read_text().strip().removesuffix("K")) * 1024 for size in sizes), default=0)
    return max(512 * MIB, 4 * cache)


def count_bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def count_copies(*tensors: Tensor, cold: bool = True, min_count: int = 1) -> int:
    """Returns 1, or if `cold`, the number of copies of `tensors` that evict each other from the caches."""
    return max(min_count, math.ceil(get_cold_working_set_bytes() / count_bytes(*tensors))) if cold else 1


def make_copies(*tensors: Tensor, cold: bool = True, min_count: int = 1) -> list[tuple[Tensor, ...]]:
    count = count_copies(*tensors, cold=cold, min_count=min_count)
    return [tensors, *(tuple(tensor.clone() for tensor in tensors) for _ in range(count - 1))]


def cycle_copies(*tensors: Tensor, cold: bool = True, min_count: int = 1) -> Iterator[tuple[Tensor, ...]]:
    """Cycles over the copies. Implementations may share the iterator: `next` is the least recently used."""
    return itertools.cycle(make_copies(*tensors, cold=cold, min_count=min_count))


@functools.cache
def make_bandwidth_probe() -> Implementation:
    """Returns a DRAM read. Each memory-bound row times it too, as bandwidth drifts on a shared machine."""
    buffers = cycle_copies(torch.ones(READ_BYTES // 4))
    return Implementation.from_callable(
        "bandwidth probe", lambda: treadle._core.measure_read_bandwidth(*next(buffers))
    )


def measure_machine() -> Machine:
    read = make_bandwidth_probe().prepare()
    return Machine(
        processor=get_processor_name(),
        threads=torch.get_num_threads(),
        cpu_path=treadle.cpu_path(),
        torch_version=torch.__version__,
        torch_capability=torch.backends.cpu.get_cpu_capability(),
        fma_peak=max(treadle._core.measure_fma_peak() for _ in range(LIMIT_REPEATS)),
        read_bandwidth=statistics.median(read() for _ in range(4 * LIMIT_REPEATS)),
    )
