"""Scenarios that each need a new process, to count its threads or to control when it imports Treadle."""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

X = torch.randn(1, 256, 4, 32)


def list_thread_ids():
    return set(os.listdir("/proc/self/task"))


def count_started_threads(function):
    original_ids = list_thread_ids()
    function()
    return len(list_thread_ids() - original_ids)


def run_attention(x=X):
    return importlib.import_module("treadle").attention(x, x, x, causal=True).tolist()


def run_in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def call_from_new_threads():
    """Covers calls that require grad, which go through PyTorch's dispatcher, and calls that bypass it."""
    treadle = importlib.import_module("treadle")
    leaf = X.clone().requires_grad_()
    calls = [partial(run_attention, x) for x in (X, leaf)]
    calls += [partial(treadle.bmm, x, x.mT) for x in (X.view(2, 128, 128), leaf.view(2, 128, 128))]
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        for index, call in enumerate(calls):
            with ThreadPoolExecutor(1) as pool:
                started_count = pool.submit(count_started_threads, call).result()
            assert started_count == thread_count - 1, f"call {index} started {started_count} threads"


def check_forked_child(depth):
    """Checks that the child starts its own worker threads and matches one thread, `depth` forks deep."""
    importlib.import_module("treadle")
    parallel_result = run_attention()
    torch.set_num_threads(1)
    assert run_attention() == parallel_result
    torch.set_num_threads(4)
    assert count_started_threads(run_attention) == 2
    assert run_attention() == parallel_result
    torch.set_num_threads(2)
    if depth > 1:
        run_in_forked_child(partial(check_forked_child, depth - 1))


def import_after_fork():
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()  # starts PyTorch's OpenMP workers
    run_in_forked_child(partial(check_forked_child, depth=2))


def import_before_fork():
    torch.set_num_threads(2)
    run_attention()
    run_in_forked_child(partial(check_forked_child, depth=2))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
