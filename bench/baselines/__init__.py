"""Attention baselines: optimized PyTorch formulations, ONNX Runtime and OpenVINO."""

import importlib
import os
from importlib.util import find_spec

from bench.case import Implementation
from bench.shapes import Inputs

#: The module of each optional baseline, and the packages that it requires.
RUNTIMES = {
    "bench.baselines.onnx_gqa": ("onnx", "onnxruntime"),
    "bench.baselines.openvino_sdpa": ("openvino",),
}


def make_runtime_baselines(inputs: Inputs) -> list[Implementation]:
    """Returns the installed runtimes' baselines, or none if PyTorch's ISA is restricted: theirs cannot be."""
    if "ATEN_CPU_CAPABILITY" in os.environ:
        return []
    installed = (module for module, packages in RUNTIMES.items() if all(map(find_spec, packages)))
    return [
        implementation
        for module in installed
        for implementation in importlib.import_module(module).make_baselines(inputs)
    ]
