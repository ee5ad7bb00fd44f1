"""Peak resident memory of one call, measured in a new process (Linux)."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from bench.case import Run
from bench.resident_set import get_peak_rss, reset_peak_rss


def _measure_in_process(prepare: Callable[[], Run], threads: int) -> int:
    torch.set_num_threads(threads)
    run = prepare()
    before = reset_peak_rss()
    run()
    return get_peak_rss() - before


def measure_peak_bytes(prepare: Callable[[], Run]) -> int:
    """Returns the peak RSS of `prepare()()` minus the RSS after `prepare()`. `prepare` must be picklable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure_in_process, prepare, torch.get_num_threads()).result()
