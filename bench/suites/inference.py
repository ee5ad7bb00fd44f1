"""Prefill and decode of whole models: `optimize_model` against stock transformers and llama.cpp."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

import treadle.transformers
from bench.case import Case, CaseGroup, Implementation, Row, Run, get_shared_inputs
from bench.models.runner import ModelRunner
from bench.models.weights import GPT_OSS, SMOLLM2, ModelShape, RandomModel
from bench.peers.libllama import LlamaSettings
from bench.peers.llama_cpp import LLAMA_CPP, PHASES, get_tuned_settings, start_model_worker
from bench.peers.worker import RemoteRun, Worker
from bench.report import format_mebibytes
from bench.shapes import DTYPE_NAMES
from bench.targets import TREADLE, require_speedup, require_speedup_over_fastest

STOCK = "transformers"
STOCK_SPEEDUP = 2.5
#: The speed-ups over llama.cpp that are required, by model name and phase.
LLAMA_CPP_SPEEDUPS = {
    GPT_OSS.name: {"prefill": 4, "decode": 1.3},
    SMOLLM2.name: {"prefill": 2.5, "decode": 1},
}
#: llama.cpp's settings are searched on a model of at most this depth.
TUNING_LAYER_COUNT = 6
#: Half the relative L2 distance allowed between two implementations' logits, by `linear_format`.
#: Each implementation rounds its own int8 weights, which over 30 layers changes the logits by about 4e-2.
TOLERANCES = {None: 2.5e-2, "int8": 5e-2}


@dataclass(frozen=True)
class Variant:
    label: str
    expert_format: str | None = None
    linear_format: str | None = None
    activation_format: str | None = None


VARIANTS = {
    GPT_OSS.name: (
        Variant("MXFP4 experts, exact activations", expert_format="mxfp4"),
        Variant("MXFP4 experts, int8 activations", expert_format="mxfp4", activation_format="int8"),
    ),
    SMOLLM2.name: (
        Variant("bf16"),
        Variant("int8 weights, exact activations", linear_format="int8"),
        Variant("int8 weights, int8 activations", linear_format="int8", activation_format="int8"),
    ),
}
#: llama.cpp's counterpart of each `linear_format`.
GGUF_TYPES = {None: None, "int8": "Q8_0"}


class Runners:
    """The runners of one model, created on first use. The decode row reuses the prefill row's KV caches."""

    def __init__(self, shape: ModelShape) -> None:
        self.shape, self._source = shape, RandomModel(shape)
        self.get_stock = functools.cache(self._make_stock)
        self.get_treadle = functools.cache(self._make_treadle)
        self._get_model = functools.cache(self._make_optimized_model)
        self._get_worker = functools.cache(partial(start_model_worker, self._source))

    @functools.cached_property
    def _tuning_model(self) -> RandomModel:
        if self.shape.layer_count <= TUNING_LAYER_COUNT:
            return self._source
        return RandomModel(replace(self.shape, layer_count=TUNING_LAYER_COUNT))

    def _make_stock(self, dtype: torch.dtype) -> ModelRunner:
        cache_source = None if dtype == torch.float32 else self.get_stock(torch.float32)
        return ModelRunner(self._source.make_stock_model(dtype), self._source, cache_source)

    def _make_optimized_model(self, expert_format: str | None, linear_format: str | None) -> torch.nn.Module:
        model = self._source.make_stock_model(torch.bfloat16)
        return treadle.transformers.optimize_model(
            model, expert_format=expert_format, linear_format=linear_format
        )

    def activate_variant(self, variant: Variant) -> torch.nn.Module:
        """Variants with the same weights share a model, whose `activation_format` this sets."""
        model = self._get_model(variant.expert_format, variant.linear_format)
        return treadle.transformers.optimize_model(model, activation_format=variant.activation_format)

    def _make_treadle(self, variant: Variant) -> ModelRunner:
        return ModelRunner(self.activate_variant(variant), self._source)

    def get_llama_settings(self, gguf_type: str | None, phase: str) -> LlamaSettings:
        return get_tuned_settings(self.shape.name, lambda: self._tuning_model, gguf_type)[phase]

    def get_llama(self, gguf_type: str | None, phase: str) -> Worker:
        return self._get_worker(gguf_type, self.get_llama_settings(gguf_type, phase))


def make_local_implementation(
    name: str,
    phase: str,
    get_runner: Callable[[], ModelRunner],
    activate: Callable[[], object] = nullcontext,
    **options: bool,
) -> Implementation:
    @contextmanager
    def enter_phase() -> Iterator[None]:
        activate()
        if phase == "decode":
            get_runner().rewind_cache()
        with get_runner().track_memory() if phase == "prefill" else nullcontext():
            yield

    return Implementation(
        name,
        lambda: getattr(get_runner(), f"run_{phase}"),
        context=enter_phase,
        prewarmed=phase == "prefill",
        **options,
    )


def make_stock_implementation(runners: Runners, phase: str, dtype: torch.dtype) -> Implementation:
    """Without bf16 instructions, a bf16 prefill takes minutes, and fp32 is faster."""
    is_prefill = phase == "prefill"
    return make_local_implementation(
        f"{STOCK} in {DTYPE_NAMES[dtype]}",
        phase,
        partial(runners.get_stock, dtype),
        single_call=is_prefill,
        slow=is_prefill and dtype == torch.bfloat16,
        always_repeat=True,
    )


def make_llama_implementation(runners: Runners, phase: str, gguf_type: str | None) -> Implementation:
    get_worker = functools.cache(partial(runners.get_llama, gguf_type, phase))

    def prepare() -> Run:
        return RemoteRun(get_worker(), f"run_{phase}")

    @contextmanager
    def enter_phase() -> Iterator[None]:
        if phase == "decode":
            get_worker().call_method("rewind_cache")
        yield

    return Implementation(
        LLAMA_CPP,
        prepare,
        torch.from_numpy,
        prewarmed=phase == "prefill",
        always_repeat=True,
        pool=LLAMA_CPP,
        context=enter_phase,
    )


def format_note(runners: Runners, phase: str, variant: Variant, seconds: Mapping[str, float]) -> str:
    """Returns each implementation's tokens per second and, for prefill, its peak memory."""
    gguf_type = GGUF_TYPES[variant.linear_format]
    token_count = runners.shape.prompt_length if phase == "prefill" else runners.shape.step_count
    peak_getters = {
        TREADLE: lambda: runners.get_treadle(variant).get_peak_bytes(),
        LLAMA_CPP: lambda: runners.get_llama(gguf_type, phase).call_method("get_peak_bytes"),
        f"{STOCK} in fp32": lambda: runners.get_stock(torch.float32).get_peak_bytes(),
        f"{STOCK} in bf16": lambda: runners.get_stock(torch.bfloat16).get_peak_bytes(),
    }
    parts = [
        f"{name} {token_count / seconds[name]:.4g} tokens/s"
        + (f", {format_mebibytes(get_peak())}" if phase == "prefill" else "")
        for name, get_peak in peak_getters.items()
        if name in seconds
    ]
    if LLAMA_CPP in seconds:
        settings = runners.get_llama_settings(gguf_type, phase)
        repacked = runners.get_llama(gguf_type, phase).call_method("get_repacked_mebibytes")
        flash_attention = "on" if settings.flash_attention else "off"
        parts.append(
            f"{LLAMA_CPP} with {gguf_type or settings.float_type}, flash attention {flash_attention}, "
            f"micro-batch {settings.micro_batch}, {repacked:.0f} MiB repacked"
        )
    return "; ".join(parts)


def make_cases(shape: ModelShape, phase: str) -> CaseGroup:
    runners = get_shared_inputs(Runners, shape)
    stock = [make_stock_implementation(runners, phase, dtype) for dtype in (torch.float32, torch.bfloat16)]
    llama = {
        format_name: make_llama_implementation(runners, phase, gguf_type)
        for format_name, gguf_type in GGUF_TYPES.items()
    }
    return {
        variant.label: Case(
            treadle=make_local_implementation(
                TREADLE,
                phase,
                partial(runners.get_treadle, variant),
                partial(runners.activate_variant, variant),
            ),
            baselines=[*stock, llama[variant.linear_format]],
            tolerance=TOLERANCES[variant.linear_format],
            target=require_speedup(LLAMA_CPP_SPEEDUPS[shape.name][phase], LLAMA_CPP)
            & require_speedup_over_fastest(STOCK_SPEEDUP, STOCK),
            note=partial(format_note, runners, phase, variant),
        )
        for variant in VARIANTS[shape.name]
    }


def make_rows() -> Iterator[Row]:
    """`optimize_model` at batch 1, with random weights at the published widths. A decode call is 16 steps
    after the prompt. gpt-oss-20b is cut to 2 layers and a vocabulary of 4096, and only its experts are
    quantized. Memory is the weights plus the peak of a prefill. The error is against transformers in fp32."""
    for shape in (GPT_OSS, SMOLLM2):
        for phase in PHASES:
            name = f"{shape.name} {phase}, {shape.layer_count} layers, {shape.prompt_length} tokens"
            yield Row(name, partial(make_cases, shape, phase))
