"""The GPU benchmark shares code with the CPU benchmark. Its smoke test covers it without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cpu_only
def test_every_row_runs_and_passes_its_accuracy_check():
    result = subprocess.run(
        [sys.executable, "-m", "bench.gpu", "--smoke-test"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "| NSA forward" in result.stdout
    assert "excluded" not in result.stdout
