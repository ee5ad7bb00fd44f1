"""The exit status of `python -m bench.isa`, on fixed samples instead of timings."""

import sys

import pytest

import treadle
from bench import isa

pytestmark = pytest.mark.cpu_only


def test_slowdown_ignores_drift_that_all_isas_share():
    samples = {"default": [1.2, 2.4, 6.0], "fast": [1.0, 2.0, 1.0], "slow": [9.0, 9.0, 9.0]}
    assert isa.compute_slowdown(samples, "default") == pytest.approx(1.2)
    assert isa.compute_slowdown(samples, "fast") == 1


@pytest.mark.parametrize(("default_seconds", "expected_status"), [(1.09, 0), (1.11, 1)])
def test_exits_with_1_only_above_max_slowdown(monkeypatch, default_seconds, expected_status):
    samples = {isa_name: [1.0] for isa_name in [*treadle.cpu_paths(), "other"]} | {
        treadle.cpu_path(): [default_seconds]
    }
    monkeypatch.setattr(sys, "argv", ["bench.isa"])
    monkeypatch.setattr(isa, "WORKLOADS", {"prefill": lambda: None})
    monkeypatch.setattr(isa, "time_isas", lambda *_: samples)
    assert isa.main() == expected_status
