"""A model in llama.cpp, through its C API, with the calls and defaults of llama-bench. Runs in a `Worker`."""

import ctypes
import re
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.peers.worker import get_log, load_library
from bench.resident_set import get_peak_rss, reset_peak_rss

GGML_TYPE_F16 = 1
WARMUP_TOKENS = 32
#: Larger than ggml_threadpool_params, which only ggml reads and writes.
THREADPOOL_PARAMS_BYTES = 4096


def declare_fields(*groups: tuple[type, str]) -> list[tuple[str, type]]:
    return [(name, field_type) for field_type, names in groups for name in names.split()]


class ModelParams(ctypes.Structure):
    _fields_ = declare_fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams(ctypes.Structure):
    _fields_ = declare_fields(
        (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch"),
        (c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor"),
        (c_float, "yarn_beta_fast yarn_beta_slow"),
        (c_int32, "yarn_orig_ctx"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_float, "moe_cache_cpu_share"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers n_samplers ctx_other"),
    )


class Batch(ctypes.Structure):
    _fields_ = declare_fields((c_int32, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"))


SIGNATURES = {
    "llama_model_default_params": (ModelParams,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_context_default_params": (ContextParams,),
    "llama_init_from_model": (c_void_p, c_void_p, ContextParams),
    "ggml_threadpool_params_init": (None, c_void_p, c_int32),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "llama_attach_threadpool": (None, c_void_p, c_void_p, c_void_p),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_memory_seq_rm": (c_bool, c_void_p, c_int32, c_int32, c_int32),
    "llama_batch_get_one": (Batch, c_void_p, c_int32),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
}


@dataclass(frozen=True)
class LlamaSettings:
    #: The GGUF type of the weights that are not quantized: F16 or BF16.
    float_type: str = "F16"
    flash_attention: bool = True
    micro_batch: int = 512


class LlamaRunner:
    """The counterpart of `bench.models.runner.ModelRunner`, with the same methods."""

    def __init__(
        self,
        path: Path,
        settings: LlamaSettings,
        thread_count: int,
        prompt: np.ndarray,
        continuation: np.ndarray,
    ) -> None:
        self._prompt, self._continuation = prompt.astype(np.int32), continuation.astype(np.int32)
        self._has_prompt = False
        self._initial_rss = reset_peak_rss()
        self._library = library = load_library(SIGNATURES)
        library.llama_backend_init()

        model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
        self._check_status(model, f"load {path}")
        self._vocab_size = library.llama_vocab_n_tokens(library.llama_model_get_vocab(model))
        self._context = library.llama_init_from_model(model, self._make_params(settings, thread_count))
        self._check_status(self._context, "create a context")
        self._memory = library.llama_get_memory(self._context)
        threadpool_params = ctypes.create_string_buffer(THREADPOOL_PARAMS_BYTES)
        library.ggml_threadpool_params_init(threadpool_params, thread_count)
        library.llama_attach_threadpool(self._context, library.ggml_threadpool_new(threadpool_params), None)
        self._run_forward(self._prompt[:WARMUP_TOKENS])
        reset_peak_rss()

    def _make_params(self, settings: LlamaSettings, thread_count: int) -> ContextParams:
        params = self._library.llama_context_default_params()
        has_expected_defaults = params.type_v == GGML_TYPE_F16 and params.swa_full and not params.kv_unified
        self._check_status(has_expected_defaults, "match the release that tools/build-llama-cpp builds")
        params.n_ctx = len(self._prompt) + len(self._continuation)
        params.n_batch, params.n_ubatch = len(self._prompt), settings.micro_batch
        params.n_threads = params.n_threads_batch = thread_count
        params.flash_attn_type = settings.flash_attention
        params.swa_full = False
        return params

    def _check_status(self, succeeded: object, action: str) -> None:
        if not succeeded:
            raise RuntimeError(f"llama.cpp failed to {action}. Its log ends with:\n{get_log()[-1000:]}")

    def _run_forward(self, tokens: np.ndarray) -> np.ndarray:
        """Appends `tokens` to the KV cache, and returns a view of the last one's logits."""
        batch = self._library.llama_batch_get_one(tokens.ctypes.data, len(tokens))
        self._check_status(self._library.llama_decode(self._context, batch) == 0, "decode a batch")
        logits = self._library.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocab_size,))

    def run_prefill(self) -> np.ndarray:
        self._library.llama_memory_clear(self._memory, False)
        self._has_prompt = True
        return self._run_forward(self._prompt).copy()

    def rewind_cache(self) -> None:
        if not self._has_prompt:
            self.run_prefill()
        is_removed = self._library.llama_memory_seq_rm(self._memory, 0, len(self._prompt), -1)
        self._check_status(is_removed, "remove the decoded tokens")
        self._run_forward(self._continuation[:1])

    def run_decode(self) -> np.ndarray:
        for token in self._continuation[1:, None]:
            logits = self._run_forward(token)
        return logits.copy()

    def get_peak_bytes(self) -> int:
        """Returns the peak RSS since the model was loaded, less the RSS before it was.

        The file's mapped copy of the repacked weights is not counted, since it is never read again.
        """
        return get_peak_rss() - self._initial_rss - int(self.get_repacked_mebibytes() * 2**20)

    def get_repacked_mebibytes(self) -> float:
        """Returns the size of the weights that llama.cpp converted to the layout of its fastest kernels."""
        return sum(map(float, re.findall(r"(?:REPACK|AMX) model buffer size = +([\d.]+)", get_log())))
