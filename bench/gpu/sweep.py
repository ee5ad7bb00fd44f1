"""Times a row under other values of the kernels' tuning parameters, and lists its kernels' times.

The parameters are environment variables, which only a build with TREADLE_CUDA_SWEEP reads.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from bench.accuracy import AGREEMENT_TOLERANCE, compute_max_error
from bench.case import Case, Run
from bench.gpu.timing import time_interleaved
from bench.report import format_duration

Setting = Mapping[str, int]

SCHEDULES: list[Setting] = [{"DYNAMIC": 1}, {"SECTION_MIB": 12}]
DECODING: list[Setting] = [
    {"DECODE_WARPS": warps, "DECODE_STAGES": stages, "DECODE_BLOCKS": blocks}
    for warps, stages, blocks in ((4, 2, 2), (4, 2, 4), (4, 4, 1), (8, 2, 1), (8, 3, 1), (2, 3, 4), (4, 3, 8))
]
#: By the first word of a row's name.
SETTINGS: dict[str, list[Setting]] = {
    "forward": [*({"FORWARD_VARIANT": index} for index in range(1, 5)), *SCHEDULES],
    "backward": [*({"BACKWARD_VARIANT": index} for index in range(1, 4)), *SCHEDULES],
    "decode": [*DECODING, {"DECODE_MERGE": 2}],
    "compressed": DECODING,
    "grouped_matmul": [{"GEMM_VARIANT": index} for index in range(4)],
}


def run_with_setting(run: Run, setting: Setting) -> Any:
    with mock.patch.dict(os.environ, {f"TREADLE_{name}": str(value) for name, value in setting.items()}):
        return run()


def sweep_case(name: str, case: Case, device: torch.device) -> str:
    """Returns a line with each setting's speed relative to the default's."""
    with device:
        default = case.treadle.prepare()
        baselines = {
            implementation.name: implementation.prepare()
            for implementation in case.baselines[:1]
            if not implementation.slow
        }
    expected = case.treadle.unpack(default())
    variants = {}
    for setting in SETTINGS.get(name.split()[0].rstrip(","), []):
        run = partial(run_with_setting, default, setting)
        is_correct = (
            compute_max_error(case.treadle.unpack(run()), expected) <= AGREEMENT_TOLERANCE[torch.bfloat16]
        )
        label = " ".join(f"{key.split('_')[-1].lower()}={value}" for key, value in setting.items())
        variants[label if is_correct else f"{label} FAILED"] = run
    seconds = time_interleaved({"default": default, **baselines, **variants}, device, rounds=3)
    default_seconds = seconds.pop("default")
    ratios = ", ".join(f"{label} {default_seconds / other:.2f}" for label, other in seconds.items())
    teraflops = case.flops / default_seconds / 1e12
    return f"{name}: {format_duration(default_seconds)}, {teraflops:.0f} TFLOP/s; {ratios}"


def profile_case(name: str, case: Case, device: torch.device) -> str:
    """Returns a line with each kernel's time from the end of the one before it."""
    with device:
        run = case.treadle.prepare()
    run()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    kernels = sorted(
        (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA),
        key=lambda event: event.time_range.start,
    )
    times: Counter[str] = Counter()
    previous_end = 0.0
    for event in kernels:
        label = re.sub(r"\w+::|\(anonymous namespace\)::|void |\w+_kernel<|PersistentKernel<", "", event.name)
        times[label[:38]] += event.time_range.end - max(event.time_range.start, previous_end)
        previous_end = event.time_range.end
    return f"{name}: " + "; ".join(f"{label} {format_duration(time / 1e6)}" for label, time in times.items())
