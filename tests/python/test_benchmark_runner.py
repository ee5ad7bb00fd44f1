"""The benchmark harness's groups of cases, targets and peers. No test depends on a measured time."""

import sys

import pytest
import torch

import treadle
from bench import machine, targets
from bench.case import Case, Implementation, Row, release_shared_inputs
from bench.experts import ExpertShape
from bench.peers.libllama import LlamaSettings
from bench.peers.llama_cpp import ALTERNATIVES, search_settings
from bench.results import Machine
from bench.runner import Settings, run_row
from bench.suites import moe

pytestmark = pytest.mark.cpu_only

MACHINE = Machine("processor", 1, treadle.cpu_path(), torch.__version__, "AVX2", 1e11, 1e10)
SETTINGS = Settings(seconds=0, rounds=1)


def test_group_prepares_a_shared_baseline_once_and_checks_each_case():
    prepared = []

    def prepare_baseline():
        prepared.append("baseline")
        return lambda: torch.ones(4)

    baselines = [Implementation("baseline", prepare_baseline)]
    group = {
        "correct": Case(Implementation.from_callable(targets.TREADLE, lambda: torch.ones(4)), baselines),
        "wrong": Case(Implementation.from_callable(targets.TREADLE, lambda: torch.zeros(4)), baselines),
    }
    correct, wrong = run_row(Row("row", lambda: group), SETTINGS, MACHINE)
    assert prepared == ["baseline"]
    assert correct.baselines == wrong.baselines
    assert (correct.name, correct.failures) == ("row, correct", [])
    assert (wrong.name, wrong.failures) == ("row, wrong", ["differs from baseline by 1.0e+00"])


@pytest.mark.parametrize(
    ("seconds", "expected_over_first", "expected_over_fastest"),
    [({"peer a": 3, "peer b": 1}, True, False), ({"peer b": 3}, True, True), ({"other": 3}, None, None)],
)
def test_targets_select_among_the_peers_that_ran(seconds, expected_over_first, expected_over_fastest):
    metrics = targets.Metrics({targets.TREADLE: 1, **seconds}, 0, 0)
    assert targets.require_speedup_over_first(2, ["peer a", "peer b"]).is_met(metrics) is expected_over_first
    assert targets.require_speedup_over_fastest(2, "peer").is_met(metrics) is expected_over_fastest


def test_llama_cpp_settings_are_selected_per_phase():
    def measure(settings):
        prefill = 1 / settings.micro_batch + (settings.float_type == "F16")
        return {"prefill": prefill, "decode": settings.micro_batch + settings.flash_attention}

    assert search_settings(measure, list(ALTERNATIVES)) == {
        "prefill": LlamaSettings("BF16", True, 2048),
        "decode": LlamaSettings("F16", False, 128),
    }


@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_moe_row_validates_pytorch_and_reports_missing_llama_cpp(monkeypatch, tmp_path, activation):
    monkeypatch.setenv("TREADLE_BENCH_CACHE", str(tmp_path))
    monkeypatch.setitem(sys.modules, "zentorch", None)
    monkeypatch.setattr(machine, "get_cold_working_set_bytes", lambda: 1)
    row = Row("row", lambda: moe.make_cases(ExpertShape(4, 2, 64, 32, activation), "mxfp4", 3))
    timings = run_row(row, SETTINGS, MACHINE)
    release_shared_inputs()
    assert len(timings) == 2
    for timing in timings:
        assert timing.failures == []
        assert set(timing.baselines) == {"grouped_mm", "mm per expert in fp32"}
        assert any("is missing; run tools/build-llama-cpp" in note for note in timing.notes)
