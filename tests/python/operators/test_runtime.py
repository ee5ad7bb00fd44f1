"""ISA selection, and calls from concurrent threads and forked processes."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import treadle
from operators.catalog import CATALOG, make_example


def run_module(isa):
    environment = os.environ | {"TREADLE_CPU_PATH": isa}
    return subprocess.run(
        [sys.executable, "-m", "treadle"], env=environment, capture_output=True, text=True, check=False
    )


def test_portable_isa_is_always_available():
    assert "portable" in treadle.cpu_paths()


@pytest.mark.cpu_only
def test_set_cpu_path_selects_the_isa(isa):
    assert treadle.cpu_path() == isa


def test_unknown_isa_is_rejected():
    original_isa = treadle.cpu_path()
    with pytest.raises(ValueError, match="mmx"):
        treadle.set_cpu_path("mmx")
    assert treadle.cpu_path() == original_isa


@pytest.mark.cpu_only
def test_environment_selects_the_isa_and_the_module_reports_it():
    process = run_module("portable")
    assert process.returncode == 0, process.stderr
    assert treadle.__version__ in process.stdout
    assert "CPU path: portable" in process.stdout
    assert "backends: cpu" in process.stdout


@pytest.mark.cpu_only
def test_unknown_isa_in_the_environment_is_rejected():
    process = run_module("mmx")
    assert process.returncode != 0
    assert "mmx" in process.stderr


def test_concurrent_calls_match_serial_calls():
    calls = [make_example(name, torch.bfloat16, n=150) for name in CATALOG]
    expected = [call.evaluate() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for evaluation, serial in zip(pool.map(lambda call: call.evaluate(), calls), expected, strict=True):
            evaluation.assert_same_bits(serial)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["attention", "sparse_attention", "bmm", "grouped_matmul", "rotary"])
def test_forked_child_does_not_deadlock(name):
    def run_child():
        # PyTorch's parallel loops deadlock after a fork, and deterministic mode's NaN fill is one.
        torch.set_deterministic_debug_mode("default")
        sys.exit(call.run()[0].tolist() != expected)

    torch.set_num_threads(2)
    call = make_example(name, n=300)
    expected = call.run()[0].tolist()
    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == 0
