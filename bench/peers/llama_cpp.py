"""Starts llama.cpp's workers, and searches for its fastest settings on this processor."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from bench.case import UnsupportedError
from bench.experts import RandomExperts
from bench.machine import get_processor_name
from bench.peers.ggml_weights import convert_projections
from bench.peers.libggml import GgmlExperts
from bench.peers.libllama import LlamaRunner, LlamaSettings
from bench.peers.worker import Worker, get_cache_directory, get_library_path

if TYPE_CHECKING:  # The expert layer does not need transformers.
    from bench.models.weights import RandomModel

LLAMA_CPP = "llama.cpp"
#: The values that are tried in place of each default of `LlamaSettings`.
ALTERNATIVES = {"float_type": ["BF16"], "flash_attention": [False], "micro_batch": [128, 2048]}
PHASES = ("prefill", "decode")


def check_library() -> None:
    if not get_library_path().exists():
        raise UnsupportedError(f"{get_library_path()} is missing; run tools/build-llama-cpp")


def start_experts_worker(experts: RandomExperts) -> Worker:
    check_library()
    type_name = "BF16" if isinstance(experts.first_weights[0], torch.Tensor) else "MXFP4"
    shape = experts.shape
    return Worker(
        GgmlExperts,
        convert_projections(experts),
        type_name,
        shape.expert_count,
        shape.activation,
        torch.get_num_threads(),
    )


def start_model_worker(model: "RandomModel", quantized_type: str | None, settings: LlamaSettings) -> Worker:
    """`quantized_type` is the GGUF type of the dense matrices, or None for `settings.float_type`."""
    if not find_spec("gguf"):
        raise UnsupportedError("the gguf package is missing")
    from bench.peers.gguf_export import export_model

    path = export_model(model, quantized_type or settings.float_type)
    return Worker(
        LlamaRunner, path, settings, torch.get_num_threads(), model.prompt.numpy(), model.continuation.numpy()
    )


def measure_phases(worker: Worker) -> dict[str, float]:
    def measure_decode() -> float:
        worker.call_method("rewind_cache")
        return worker.measure_method("run_decode", 1)

    return {
        "prefill": worker.measure_method("run_prefill", 1),
        "decode": min(measure_decode() for _ in range(3)),
    }


def search_settings(
    measure: Callable[[LlamaSettings], dict[str, float]], names: list[str]
) -> dict[str, LlamaSettings]:
    """Returns the settings by phase. Each field in `names` is varied alone, and takes its fastest value."""
    measure, default = functools.cache(measure), LlamaSettings()

    def find_fastest(name: str, phase: str) -> object:
        values = [getattr(default, name), *ALTERNATIVES[name]]
        return min(values, key=lambda value: measure(replace(default, **{name: value}))[phase])

    return {phase: LlamaSettings(**{name: find_fastest(name, phase) for name in names}) for phase in PHASES}


def get_tuned_settings(
    name: str, make_model: Callable[[], "RandomModel"], quantized_type: str | None
) -> dict[str, LlamaSettings]:
    """Returns the settings by phase. They are cached by `name`, processor and thread count."""
    check_library()
    path = get_cache_directory() / "llama-settings.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    key = f"{name}, {quantized_type or 'float'}, {get_processor_name()}, {torch.get_num_threads()} threads"
    if key not in saved:
        model = make_model()
        settings = search_settings(
            lambda settings: measure_phases(start_model_worker(model, quantized_type, settings)),
            [field for field in ALTERNATIVES if not (quantized_type and field == "float_type")],
        )
        saved[key] = {phase: asdict(settings[phase]) for phase in PHASES}
        path.write_text(json.dumps(saved, indent=1) + "\n")
    return {phase: LlamaSettings(**fields) for phase, fields in saved[key].items()}
