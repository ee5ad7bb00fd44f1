"""Times implementations in interleaved rounds with CUDA events."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from bench.case import Run
from bench.timing import measure_call_seconds

#: A shorter call is replayed from a graph, so that Python's launch overhead is not timed.
GRAPH_SECONDS = 4e-3
#: Enough calls that each copy of a cold input is evicted from L2 before the next replay reads it.
MAX_GRAPH_CALLS = 32
HOST_CALLS = 200


def measure_device_seconds(run: Run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def make_timer(run: Run) -> Callable[[], float]:
    """Returns a function that measures seconds per call. The current stream must not be the default."""
    seconds = min(measure_device_seconds(run) for _ in range(2))
    if seconds > GRAPH_SECONDS:
        # The first call keeps the GPU busy while the host queues the second.
        return lambda: (run(), measure_device_seconds(run))[1]
    call_count = min(MAX_GRAPH_CALLS, math.ceil(GRAPH_SECONDS / seconds))
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    # Keeping every output alive during capture gives each a separate buffer, as cold as the inputs.
    outputs = [run() for _ in range(call_count)]
    graph.capture_end()
    del outputs
    return lambda: (graph.replay(), measure_device_seconds(graph.replay))[1] / call_count


def time_interleaved(runs: Mapping[str, Run], device: torch.device, rounds: int = 9) -> dict[str, float]:
    """Returns the median seconds of each run. The CPU smoke test times a single call."""
    if device.type == "cpu":
        return {name: measure_call_seconds(run, 1) for name, run in runs.items()}
    timers = [make_timer(run) for run in runs.values()]
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    return dict(zip(runs, map(statistics.median, zip(*samples, strict=True)), strict=True))


def measure_host_seconds(run: Run) -> float:
    """Returns how long an eager call takes to queue its work, as the median of several batches."""
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            run()
        samples.append((time.perf_counter() - start) / HOST_CALLS)
    return statistics.median(samples)
