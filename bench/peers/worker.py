"""An object in a worker process that has loaded llama.cpp, and timed calls of its methods."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import timing

_instance: Any = None
_log: list[bytes] = []
_log_callback = ctypes.CFUNCTYPE(None, ctypes.c_int32, ctypes.c_char_p, ctypes.c_void_p)(
    lambda level, text, user_data: _log.append(text)
)


def get_cache_directory() -> Path:
    """Returns the directory of the llama.cpp build, the generated GGUF files and the tuned settings."""
    return Path(os.environ.get("TREADLE_BENCH_CACHE", Path.home() / ".cache/treadle/bench"))


def get_library_path() -> Path:
    return get_cache_directory() / "llama/bin" / f"libllama.{'dylib' if sys.platform == 'darwin' else 'so'}"


def load_library(signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Returns libllama, which also resolves ggml's symbols. A signature is (result type, *argument types)."""
    library = ctypes.CDLL(str(get_library_path()))
    for name, (result_type, *argument_types) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    library.llama_log_set(_log_callback, None)
    return library


def get_log() -> str:
    """Returns everything that llama.cpp and ggml have logged in this process."""
    return b"".join(_log).decode(errors="replace")


def _create_instance(factory: Callable[..., Any], *arguments: Any) -> None:
    global _instance
    _instance = factory(*arguments)


def _call_method(name: str, *arguments: Any) -> Any:
    return getattr(_instance, name)(*arguments)


def _measure_method(name: str, call_count: int) -> float:
    seconds = timing.measure_call_seconds(getattr(_instance, name), call_count)
    timing.wait_until_idle()
    return seconds


class Worker:
    """Holds `factory(*arguments)` in a new process, which exits when this object is collected."""

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        # The library is loaded before NumPy is imported, so that its C++ runtime is the process's.
        self._executor = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), ctypes.CDLL, (str(get_library_path()),)
        )
        self._executor.submit(_create_instance, factory, *arguments).result()

    def call_method(self, name: str, *arguments: Any) -> Any:
        return self._executor.submit(_call_method, name, *arguments).result()

    def measure_method(self, name: str, call_count: int) -> float:
        return self._executor.submit(_measure_method, name, call_count).result()


@dataclass(frozen=True)
class RemoteRun:
    """A method of a worker's object, as the timed function of an `Implementation`."""

    worker: Worker
    method_name: str

    def __call__(self) -> Any:
        return self.worker.call_method(self.method_name)

    def measure_call_seconds(self, call_count: int) -> float:
        return self.worker.measure_method(self.method_name, call_count)
