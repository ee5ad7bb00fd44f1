"""The scripts in `examples/` run unmodified."""

import os
import re
import subprocess
import sys
from pathlib import Path

from matplotlib.image import imread

from layers.process_groups import LOOPBACK_ENVIRONMENT

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


def run_python(*args):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK_ENVIRONMENT,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_megatron_scores_outputs_agree():
    output = run_python(EXAMPLES_DIRECTORY / "megatron_scores.py", "--cached", 20, "--new", 9)
    assert "ALiBi: the outputs agree" in output
    assert "partial rotary: the outputs agree" in output


def test_context_parallel_matches_one_process():
    torchrun = "-m torch.distributed.run --nproc-per-node 2"
    loopback_options = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    output = run_python(
        *torchrun.split(),
        *loopback_options.split(),
        EXAMPLES_DIRECTORY / "context_parallel.py",
        "--length",
        64,
    )
    assert "2 ranks of 32 tokens: output and gradients match" in output


def test_nsa_retrieval_converges_and_saves_a_plot(tmp_path):
    image_path = tmp_path / "blocks.png"
    output = run_python(
        EXAMPLES_DIRECTORY / "nsa_retrieval.py", "--steps", 300, "--length", 96, "--plot", image_path
    )
    accuracy_percent = int(re.findall(r"accuracy +(\d+)%", output)[-1])
    assert accuracy_percent > 80  # chance is 3%
    assert imread(image_path).std() > 0
