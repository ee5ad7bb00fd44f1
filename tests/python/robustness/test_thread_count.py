"""`torch.set_num_threads` applies in new threads and in forked children."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SCENARIO_SCRIPT = Path(__file__).with_name("thread_scenarios.py")


@pytest.mark.parametrize("scenario", ["call_from_new_threads", "import_after_fork", "import_before_fork"])
def test_set_num_threads_is_respected(scenario):
    environment = os.environ | {"OMP_NUM_THREADS": "4", "MKL_DYNAMIC": "FALSE"}
    command = [sys.executable, SCENARIO_SCRIPT, scenario]
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            _, error_output = process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # includes its forked children
            raise
    assert process.returncode == 0, error_output
